find_package(GTest REQUIRED)
include(${PROJECT_SOURCE_DIR}/cmake/Fuzz.cmake)

# Parsing GoogleTest takes most of the time that a test file takes to compile, so it is done once.
# ccache handles precompiled headers only when told to.
if(CMAKE_CXX_COMPILER_LAUNCHER MATCHES "ccache$")
  list(PREPEND CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros)
endif()
add_executable(precompiled_gtest EXCLUDE_FROM_ALL precompiled_gtest.cc)
target_compile_options(precompiled_gtest PRIVATE -O0)
target_link_libraries(precompiled_gtest PRIVATE GTest::gmock fmt::fmt)
target_precompile_headers(precompiled_gtest PRIVATE
  <gmock/gmock.h> <gtest/gtest.h> <fmt/core.h> <chrono> <complex> <future> <random> <span> <thread>)

# Unoptimised test code takes seconds to link with the default linker.
include(CheckLinkerFlag)
check_linker_flag(CXX -fuse-ld=mold WIGWAG_HAS_MOLD)

set(sanitized 0)
if(WIGWAG_SANITIZE)
  set(sanitized 1)
endif()

# wigwag_add_test(NAME SOURCES file... USES part... [LABELS label...] [TIMEOUT seconds])
#
# One GoogleTest program, and one CTest test. Test code is not optimised, which keeps builds short.
# It can read WIGWAG_SANITIZED, 0 or 1, to do less under a sanitizer.
function(wigwag_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "TIMEOUT" "SOURCES;USES;LABELS")
  if(NOT test_TIMEOUT)
    set(test_TIMEOUT 600)
  endif()
  list(TRANSFORM test_USES PREPEND wigwag_)
  add_executable(${name}_test ${test_SOURCES})
  target_compile_options(${name}_test PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-O0>)
  target_compile_definitions(${name}_test PRIVATE WIGWAG_SANITIZED=${sanitized})
  target_link_libraries(${name}_test PRIVATE ${test_USES} GTest::gmock GTest::gtest_main)
  target_precompile_headers(${name}_test REUSE_FROM precompiled_gtest)
  target_link_options(${name}_test PRIVATE $<$<BOOL:${WIGWAG_HAS_MOLD}>:-fuse-ld=mold>)
  add_test(NAME ${name} COMMAND ${name}_test --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES TIMEOUT ${test_TIMEOUT} LABELS "${test_LABELS}")
  if(gpu IN_LIST test_LABELS)
    set_tests_properties(${name} PROPERTIES RESOURCE_LOCK gpu)
  endif()
endfunction()

add_subdirectory(support)
add_subdirectory(core)
add_subdirectory(rendezvous)
add_subdirectory(transport)
add_subdirectory(verbs)
add_subdirectory(algorithms)
add_subdirectory(communicator)
add_subdirectory(network)
add_subdirectory(collectives)
if(TARGET wigwag::cuda)
  add_subdirectory(gloo_cuda)
endif()
if(WIGWAG_TOOLS)
  add_subdirectory(benchmarks)
endif()
add_subdirectory(launch)
add_subdirectory(layout)
add_subdirectory(install)
