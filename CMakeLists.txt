cmake_minimum_required(VERSION 3.25)
project(wigwag VERSION 0.1.0 DESCRIPTION "Collective communication for distributed training" LANGUAGES CXX)

option(BUILD_SHARED_LIBS "Build libwigwag as a shared library" ON)
option(BUILD_TESTING "Build the tests" ON)
option(WIGWAG_TOOLS "Build wigwag-bench and the examples" ON)
option(WIGWAG_CUDA "Build the GPU collectives if the CUDA Toolkit is found" ON)
option(WIGWAG_PYTHON "Build the torch.distributed backend (pip turns this on)" OFF)
option(WIGWAG_WERROR "Treat compiler warnings as errors" OFF)
set(WIGWAG_SANITIZE "" CACHE STRING "Sanitizers to build with, as for -fsanitize=")

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
  message(FATAL_ERROR "Wigwag needs GCC 12 or later, not ${CMAKE_CXX_COMPILER_VERSION}. "
    "Configure a new folder with CXX=g++-12.")
endif()

include(GNUInstallDirs)
include(cmake/Parts.cmake)
include(cmake/Summary.cmake)

# Installed tools find the library wherever the prefix is moved to.
file(RELATIVE_PATH bin_to_lib ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
list(APPEND CMAKE_INSTALL_RPATH "$ORIGIN/${bin_to_lib}")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

find_package(Threads REQUIRED)
find_package(fmt REQUIRED)

add_library(wigwag)
add_library(wigwag::wigwag ALIAS wigwag)
set_target_properties(wigwag PROPERTIES
  LINKER_LANGUAGE CXX VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR})
target_compile_features(wigwag PUBLIC cxx_std_20)
target_include_directories(wigwag PUBLIC
  $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(wigwag PUBLIC Threads::Threads PRIVATE fmt::fmt)
if(BUILD_SHARED_LIBS)
  target_link_options(wigwag PRIVATE LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
  set_property(TARGET wigwag APPEND PROPERTY LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)
endif()
wigwag_report(Library BUILD_SHARED_LIBS "shared, with fmt ${fmt_VERSION}" "static, with fmt ${fmt_VERSION}")

add_subdirectory(core)
add_subdirectory(rendezvous)
add_subdirectory(transport)
add_subdirectory(algorithms)
add_subdirectory(communicator)
if(WIGWAG_CUDA)
  include(gloo_cuda/Toolkit.cmake)
  add_subdirectory(gloo_cuda)
else()
  wigwag_report(CUDA WIGWAG_CUDA "" "no (WIGWAG_CUDA is off)")
endif()
if(WIGWAG_PYTHON)
  add_subdirectory(python)
endif()
if(WIGWAG_TOOLS)
  add_subdirectory(benchmarks)
  add_subdirectory(examples)
endif()
if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(test)
endif()

include(cmake/Install.cmake)

wigwag_report(Tools WIGWAG_TOOLS "yes" "no (WIGWAG_TOOLS is off)")
wigwag_report(Tests BUILD_TESTING "yes" "no (BUILD_TESTING is off)")
wigwag_print_summary()
