# Finding what is optional. Whatever is absent, half installed or broken is left out, and never
# fails the configure step.
include_guard(GLOBAL)

# wigwag_probe(RESULT NAME CODE)
#
# Sets RESULT to whether the CMake CODE runs without an error, in a C++ project of its own that has
# this one's settings. enable_language and some find modules end the whole run when what they find
# is broken, even with QUIET, so they are tried there first. The output goes to probes/NAME.log.
function(wigwag_probe result name code)
  set(folder ${PROJECT_BINARY_DIR}/probes/${name})
  file(WRITE ${folder}/CMakeLists.txt
    "cmake_minimum_required(VERSION 3.25)\nproject(probe LANGUAGES CXX)\n${code}\n")

  # A project that includes this one, or a toolchain file, may keep settings out of the cache.
  get_cmake_property(cached CACHE_VARIABLES)
  get_cmake_property(uncached VARIABLES)
  list(FILTER uncached INCLUDE REGEX
    "^CMAKE_((PREFIX|MODULE)_PATH|CXX_COMPILER|CUDA_(COMPILER|HOST_COMPILER|ARCHITECTURES))$|_(ROOT|HOME)$")
  list(REMOVE_ITEM uncached CMAKE_ROOT)
  set(settings "")
  foreach(variable IN LISTS cached uncached)
    get_property(type CACHE "${variable}" PROPERTY TYPE)
    if(NOT type MATCHES "^(INTERNAL|STATIC)$")
      string(APPEND settings "set([==[${variable}]==] [==[${${variable}}]==] CACHE STRING \"\" FORCE)\n")
    endif()
  endforeach()
  file(WRITE ${folder}/settings.cmake "${settings}")

  execute_process(
    COMMAND ${CMAKE_COMMAND} -S ${folder} -B ${folder}/build -G ${CMAKE_GENERATOR} -C ${folder}/settings.cmake
    OUTPUT_FILE ${folder}.log ERROR_FILE ${folder}.log RESULT_VARIABLE status)
  if(status EQUAL 0)
    set(${result} TRUE PARENT_SCOPE)
  else()
    message(STATUS "${name} is left out; ${folder}.log says why")
    file(REMOVE_RECURSE ${folder}/build) # so that the next run looks again
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# wigwag_try_link(RESULT CODE [INCLUDES folder...] [LIBRARIES file...])
#
# Sets RESULT to whether the C++ program CODE compiles and links.
function(wigwag_try_link result code)
  cmake_parse_arguments(PARSE_ARGV 2 program "" "" "INCLUDES;LIBRARIES")
  try_compile(links SOURCE_FROM_VAR program.cc code NO_CACHE
    CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${program_INCLUDES}" LINK_LIBRARIES ${program_LIBRARIES})
  set(${result} ${links} PARENT_SCOPE)
endfunction()

# wigwag_find_header(VARIABLE HEADER [option of find_path...])
#
# find_path, which also looks again if the header has gone from the folder in the cache.
function(wigwag_find_header variable header)
  if(${variable} AND NOT EXISTS "${${variable}}/${header}")
    unset(${variable} CACHE)
  endif()
  find_path(${variable} ${header} ${ARGN})
endfunction()

# wigwag_find_mpi()
#
# Sets MPI_CXX_FOUND, and makes MPI::MPI_CXX, if FindMPI gives an MPI that works. Debian's
# openmpi-bin has a compiler wrapper that names the headers of libopenmpi-dev, installed or not.
macro(wigwag_find_mpi)
  set(MPI_CXX_SKIP_MPICXX ON)
  wigwag_probe(MPI_CXX_FOUND MPI "set(MPI_CXX_SKIP_MPICXX ON)\nfind_package(MPI REQUIRED COMPONENTS CXX)")
  if(MPI_CXX_FOUND)
    find_package(MPI QUIET COMPONENTS CXX)
  endif()
endmacro()

# wigwag_find_mpi_family(FAMILY PACKAGE)
#
# Sets FAMILY_FOUND if pkg-config knows the MPI called PACKAGE and a program links against it, and
# then FAMILY_PREFIX, FAMILY_INCLUDE_DIRS and FAMILY_LINK_LIBRARIES.
macro(wigwag_find_mpi_family family package)
  find_package(PkgConfig QUIET)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(${family} QUIET ${package})
  endif()
  if(${family}_FOUND)
    # The rest of the list serves static linking, and may name libraries that are not installed.
    list(FILTER ${family}_LINK_LIBRARIES INCLUDE REGEX "libmpi[^/]*$")
    wigwag_try_link(${family}_FOUND [[
      #define OMPI_SKIP_MPICXX
      #define MPICH_SKIP_MPICXX
      #include <mpi.h>
      int main() { return MPI_Finalize(); }]]
      INCLUDES ${${family}_INCLUDE_DIRS} LIBRARIES ${${family}_LINK_LIBRARIES})
  endif()
endmacro()
