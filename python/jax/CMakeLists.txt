# The library through which XLA's CPU collectives reach Wigwag. wigwag.jax loads it. It needs
# neither JAX nor Python to build.

# Each name in unused_names.txt becomes a line for unused_names.cc. Constants are in capitals.
file(STRINGS unused_names.txt lines REGEX "^[^#]")
string(REGEX MATCHALL "[A-Za-z0-9_]+" names "${lines}")
list(TRANSFORM names REPLACE "^(.*[a-z].*)$" "WIGWAG_UNUSED_FUNCTION(\\1)")
list(TRANSFORM names REPLACE "^([A-Z0-9_]+)$" "WIGWAG_UNUSED_CONSTANT(\\1)")
list(JOIN names "\n" names)
file(CONFIGURE OUTPUT unused_names.inc CONTENT "${names}\n")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS unused_names.txt)

add_library(wigwag_jax MODULE job.cc mpi_abi.cc python_api.cc status.cc unused_names.cc)
target_include_directories(wigwag_jax PRIVATE ${PROJECT_SOURCE_DIR} ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(wigwag_jax PRIVATE wigwag::wigwag)
target_link_options(wigwag_jax PRIVATE
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map LINKER:--as-needed LINKER:--no-undefined)
