# How the folders of this project are compiled, and put together into one library.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_UNITY_BUILD_BATCH_SIZE 20)

add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>" "$<$<COMPILE_LANG_AND_ID:CXX,Clang>:-Wthread-safety>")
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  # GCC 12 sees an overlapping copy in `"text" + std::string` where there is none.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wno-restrict>")
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_UNITY_BUILD)
  # It takes a source that a batch includes for a header.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wno-subobject-linkage>")
endif()
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  # Each rank computes costs to choose an algorithm, and all must choose alike, whatever their
  # processors. A fused multiply-add, which plain x86-64 lacks, would round differently.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off>")
endif()
if(WIGWAG_WERROR)
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Werror>")
endif()
if(WIGWAG_SANITIZE)
  add_compile_options(
    "$<$<COMPILE_LANGUAGE:CXX>:-fsanitize=${WIGWAG_SANITIZE};-fno-sanitize-recover=all;-fno-omit-frame-pointer>")
  # This check opens a pipe, so it cries wolf in the tests that use up all descriptors.
  add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-fno-sanitize=vptr>")
  add_link_options(-fsanitize=${WIGWAG_SANITIZE})
endif()

# wigwag_add_part(NAME SOURCES file... [USES part...])
#
# Compiles one folder, once. Its objects go into libwigwag, and into the static library wigwag_NAME,
# through which tests reach the names that libwigwag hides.
function(wigwag_add_part name)
  cmake_parse_arguments(PARSE_ARGV 1 part "" "" "SOURCES;USES")
  list(TRANSFORM part_USES PREPEND wigwag_)
  add_library(wigwag_${name} STATIC ${part_SOURCES})
  target_include_directories(wigwag_${name} PUBLIC ${PROJECT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(wigwag_${name} PUBLIC ${part_USES} fmt::fmt Threads::Threads)
  target_sources(wigwag PRIVATE $<TARGET_OBJECTS:wigwag_${name}>)
  add_dependencies(wigwag wigwag_${name})
endfunction()
