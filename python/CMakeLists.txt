# The compiled parts of the Python package. pip drives this; see pyproject.toml. It installs:
#
#   wigwag/lib/libwigwag-python.so   the library, which every other part links
#   wigwag/_core.*.so                the binding that needs no torch
#   wigwag/libwigwag_jax.so          what XLA calls for its CPU collectives
#   wigwag/bin/                      the tools
#   wigwag/backend_source/           what is needed to build the torch backend for any torch
#   wigwag/backend_prebuilt/         the torch backend, for each of WIGWAG_TORCH_DIRS

set(WIGWAG_TORCH_DIRS AUTO CACHE STRING
  "The folders of the torch packages to build the backend for now; AUTO for the installed one, or OFF")

if(NOT BUILD_SHARED_LIBS)
  message(FATAL_ERROR "The parts of the Python package share one library: set BUILD_SHARED_LIBS=ON")
endif()
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

add_custom_target(wigwag_python)

# wigwag_add_to_package(TARGET FOLDER)
#
# Builds TARGET with the package and installs it in FOLDER, from where it finds the library.
function(wigwag_add_to_package target folder)
  file(RELATIVE_PATH to_library /${folder} /wigwag/lib)
  set_target_properties(${target} PROPERTIES INSTALL_RPATH "$ORIGIN/${to_library}")
  add_dependencies(wigwag_python ${target})
  install(TARGETS ${target} DESTINATION ${folder} COMPONENT python)
endfunction()

# The library. Its name differs from that of an installed libwigwag, which may be another version,
# and has no number, since a wheel holds no symbolic links.
set_target_properties(wigwag PROPERTIES OUTPUT_NAME wigwag-python)
set_property(TARGET wigwag PROPERTY VERSION)
set_property(TARGET wigwag PROPERTY SOVERSION)
add_library(wigwag_python_additions OBJECT library/exit_status.cc library/own_fmt.cc library/text.cc)
target_include_directories(wigwag_python_additions PRIVATE ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(wigwag_python_additions PRIVATE fmt::fmt-header-only)
set(with_cuda False)
if(TARGET wigwag::cuda)
  set(with_cuda True)
  target_sources(wigwag_python_additions PRIVATE library/gpu_group.cc library/stream_capture.cc)
  target_link_libraries(wigwag_python_additions PRIVATE CUDA::toolkit)
else()
  target_sources(wigwag_python_additions PRIVATE library/no_gpu_group.cc)
endif()
target_sources(wigwag PRIVATE $<TARGET_OBJECTS:wigwag_python_additions>)
target_link_options(wigwag PRIVATE LINKER:--as-needed)
wigwag_add_to_package(wigwag wigwag/lib)

# The binding.
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)
nanobind_add_module(wigwag_binding NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN wigwag
  binding/array.cc binding/calls.cc binding/communicator.cc binding/errors.cc binding/gil.cc binding/log.cc
  binding/module.cc binding/open_communicator.cc binding/options.cc binding/request.cc
  binding/shared_memory.cc binding/status.cc binding/stores.cc)
set_target_properties(wigwag_binding PROPERTIES OUTPUT_NAME _core UNITY_BUILD ON)
set_target_properties(nanobind-static PROPERTIES UNITY_BUILD OFF)
target_compile_options(nanobind-static PRIVATE -w)
target_compile_options(wigwag_binding PRIVATE $<$<CONFIG:Release>:-O2>)
target_include_directories(wigwag_binding PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(wigwag_binding PRIVATE wigwag::wigwag)
wigwag_add_to_package(wigwag_binding wigwag)

add_subdirectory(jax)
wigwag_add_to_package(wigwag_jax wigwag)

# The tools, without the examples that WIGWAG_TOOLS would add. Their folders in the build tree are
# the usual ones, so that ccache finds the objects of a plain build.
if(WIGWAG_TOOLS)
  message(FATAL_ERROR "The Python package builds the tools by itself: set WIGWAG_TOOLS=OFF")
endif()
foreach(folder benchmarks tools/doctor tools/status)
  add_subdirectory(${PROJECT_SOURCE_DIR}/${folder} ${PROJECT_BINARY_DIR}/${folder})
endforeach()
set(tools wigwag-bench wigwag-doctor wigwag-status)
foreach(tool ${tools})
  if(TARGET ${tool})
    wigwag_add_to_package(${tool} wigwag/bin)
  endif()
endforeach()
if(TARGET wigwag_peer_bare) # the other peers would make the package depend on MPI and Gloo
  wigwag_add_to_package(wigwag_peer_bare wigwag/bin/peers)
endif()

include(TorchBackend.cmake)

configure_file(build_info.py.in _build_info.py @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/_build_info.py DESTINATION wigwag COMPONENT python)
