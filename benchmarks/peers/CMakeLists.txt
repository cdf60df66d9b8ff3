# The libraries that wigwag-bench compares Wigwag with, each as a plug-in. This folder also builds
# by itself, against other versions of them:
#
#   cmake -S benchmarks/peers -B DIR -DCMAKE_PREFIX_PATH=PREFIX && cmake --build DIR
#   wigwag-bench ... --peer mpi --peer-dir DIR
if(CMAKE_SOURCE_DIR STREQUAL CMAKE_CURRENT_SOURCE_DIR)
  cmake_minimum_required(VERSION 3.25)
  project(wigwag_peers LANGUAGES CXX)
  set(CMAKE_BUILD_TYPE Release)
  find_package(CUDAToolkit QUIET)
endif()
include(${CMAKE_CURRENT_LIST_DIR}/../../cmake/Optional.cmake)

function(wigwag_add_peer name source)
  cmake_path(SET root NORMALIZE ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../..)
  add_library(wigwag_peer_${name} MODULE ${source})
  set_target_properties(wigwag_peer_${name} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} CXX_VISIBILITY_PRESET hidden INSTALL_RPATH_USE_LINK_PATH ON)
  target_compile_features(wigwag_peer_${name} PRIVATE cxx_std_20)
  target_include_directories(wigwag_peer_${name} PRIVATE ${root} ${root}/include)
  target_link_libraries(wigwag_peer_${name} PRIVATE ${ARGN})
endfunction()

wigwag_add_peer(bare bare.cc rt)
target_compile_options(wigwag_peer_bare PRIVATE -fopenmp-simd)
set(peers bare)

# FindMPI finds only one MPI, so pkg-config is asked first for one of each family.
wigwag_find_mpi_family(openmpi ompi-c)
wigwag_find_mpi_family(mpich mpich)
if(NOT openmpi_FOUND AND NOT mpich_FOUND)
  wigwag_find_mpi()
  set(mpi_FOUND ${MPI_CXX_FOUND})
  set(mpi_LINK_LIBRARIES MPI::MPI_CXX)
endif()
# Intel's packages on PyPI have no file for pkg-config. Its shared heap tells it from other MPIs.
find_library(INTELMPI_HEAP_LIBRARY mpi_shm_heap_proxy HINTS ENV I_MPI_ROOT PATH_SUFFIXES lib)
cmake_path(GET INTELMPI_HEAP_LIBRARY PARENT_PATH intelmpi_libraries)
cmake_path(GET intelmpi_libraries PARENT_PATH intelmpi_PREFIX)
if(INTELMPI_HEAP_LIBRARY AND EXISTS ${intelmpi_PREFIX}/include/mpi.h AND EXISTS ${intelmpi_libraries}/libmpi.so)
  set(intelmpi_FOUND TRUE)
  set(intelmpi_INCLUDE_DIRS ${intelmpi_PREFIX}/include)
  set(intelmpi_LINK_LIBRARIES ${intelmpi_libraries}/libmpi.so)
endif()
foreach(family openmpi mpich intelmpi mpi)
  if(${family}_FOUND)
    wigwag_add_peer(${family} mpi.cc ${${family}_LINK_LIBRARIES})
    target_include_directories(wigwag_peer_${family} SYSTEM PRIVATE ${${family}_INCLUDE_DIRS})
    target_compile_definitions(wigwag_peer_${family} PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
    list(APPEND peers ${family})

    # The scoreboard and the tests need the launcher that goes with the plug-in. Debian gives each
    # a suffix, so that both can be installed.
    find_program(${family}_LAUNCHER NAMES mpiexec.${family} mpiexec
      PATHS ${${family}_PREFIX}/bin NO_DEFAULT_PATH)
    if(${family}_LAUNCHER)
      file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/${family}.launcher ${${family}_LAUNCHER})
    endif()
  endif()
endforeach()

wigwag_find_header(GLOO_INCLUDE_DIR gloo/allreduce.h)
find_library(GLOO_LIBRARY gloo)
set(gloo_works FALSE)
if(GLOO_INCLUDE_DIR AND GLOO_LIBRARY)
  wigwag_try_link(gloo_works [[
    #include <gloo/transport/tcp/device.h>
    int main() { return !gloo::transport::tcp::CreateDevice("127.0.0.1"); }]]
    INCLUDES ${GLOO_INCLUDE_DIR} LIBRARIES ${GLOO_LIBRARY})
endif()
if(gloo_works)
  wigwag_add_peer(gloo gloo.cc ${GLOO_LIBRARY})
  target_include_directories(wigwag_peer_gloo SYSTEM PRIVATE ${GLOO_INCLUDE_DIR})
  list(APPEND peers gloo)
endif()

if(TARGET CUDA::toolkit)
  wigwag_find_header(NCCL_INCLUDE_DIR nccl.h HINTS ${CUDAToolkit_INCLUDE_DIRS} ENV NCCL_ROOT PATH_SUFFIXES include)
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2 HINTS ${CUDAToolkit_LIBRARY_DIR} ENV NCCL_ROOT PATH_SUFFIXES lib)
  if(NCCL_INCLUDE_DIR AND NCCL_LIBRARY)
    wigwag_add_peer(nccl nccl.cc ${NCCL_LIBRARY} CUDA::toolkit)
    target_include_directories(wigwag_peer_nccl SYSTEM PRIVATE ${NCCL_INCLUDE_DIR})
    list(APPEND peers nccl)
  endif()
endif()

list(JOIN peers ", " summary)
if(PROJECT_NAME STREQUAL "wigwag_peers")
  message(STATUS "Peers of wigwag-bench: ${summary}")
else()
  wigwag_report("Bench peers" peers "${summary}" "")
  list(TRANSFORM peers PREPEND wigwag_peer_)
  install(TARGETS ${peers} LIBRARY DESTINATION ${WIGWAG_PEERS_DIR})
  add_dependencies(wigwag-bench ${peers})
endif()
