if(NOT TARGET wigwag-bench)
  return()
endif()

wigwag_add_test(benchmarks SOURCES trial_test.cc program_test.cc USES bench)
wigwag_add_peer(faulty faulty_peer.cc)
add_dependencies(benchmarks_test wigwag-bench wigwag_peer_faulty example_allreduce example_threads)

set(default_run "")
if(TARGET example_from_mpi AND MPIEXEC_EXECUTABLE)
  set(default_run ${MPIEXEC_EXECUTABLE})
  add_dependencies(benchmarks_test example_from_mpi)
endif()

target_compile_definitions(benchmarks_test PRIVATE
  WIGWAG_BENCH="$<TARGET_FILE:wigwag-bench>"
  WIGWAG_FAULTY_PEER="$<TARGET_FILE:wigwag_peer_faulty>"
  WIGWAG_EXAMPLES="$<TARGET_FILE_DIR:example_allreduce>"
  WIGWAG_OPENMPI_RUN="$<$<BOOL:${openmpi_LAUNCHER}>:${openmpi_LAUNCHER}>"
  WIGWAG_MPICH_RUN="$<$<BOOL:${mpich_LAUNCHER}>:${mpich_LAUNCHER}>"
  WIGWAG_DEFAULT_MPI_RUN="${default_run}"
  WIGWAG_HAS_GLOO_PEER=$<TARGET_EXISTS:wigwag_peer_gloo>)

find_package(Python3 3.10 QUIET COMPONENTS Interpreter)
if(Python3_FOUND AND NOT WIGWAG_SANITIZE)
  add_test(NAME scoreboard COMMAND Python3::Interpreter
    ${CMAKE_CURRENT_SOURCE_DIR}/scoreboard_test.py $<TARGET_FILE:wigwag-bench>)
  set_tests_properties(scoreboard PROPERTIES
    TIMEOUT 600 ENVIRONMENT PYTHONPATH=${PROJECT_SOURCE_DIR}/benchmarks)
endif()

# These exit with a failure if a result is wrong.
if(TARGET wigwag::cuda)
  foreach(flags "--threads" "--threads;--graph" "--out-of-place" "--graph")
    string(REGEX REPLACE "[-;]+" "_" suffix "${flags}")
    add_test(NAME bench_cuda${suffix} COMMAND wigwag-bench all --device cuda --spawn 2 ${flags}
      --sizes 8,100K,9M -n 2 --rounds 1)
    set_tests_properties(bench_cuda${suffix} PROPERTIES
      LABELS gpu TIMEOUT 120 SKIP_REGULAR_EXPRESSION "there is no GPU")
  endforeach()
endif()
