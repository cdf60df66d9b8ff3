# What the manual shows. The other examples run in test/benchmarks, test/communicator and test/python.

# wigwag_run_example(TARGET LINES [gpu])
function(wigwag_run_example target lines)
  if(TARGET ${target})
    add_test(NAME ${target} COMMAND
      ${CMAKE_CURRENT_SOURCE_DIR}/run-example.sh $<TARGET_FILE:${target}> ${lines} ${ARGN})
    set_tests_properties(${target} PROPERTIES
      SKIP_RETURN_CODE 77 TIMEOUT 120 LABELS "${ARGN}" RESOURCE_LOCK "${ARGN}")
  endif()
endfunction()

wigwag_run_example(example_from_c "sums 6 60, last row 4 6 6")
wigwag_run_example(example_from_fortran "first column 6 2 18 4 30 6 42")
set(result "three sums turned 1 into 27")
wigwag_run_example(example_gpu_graph "rank 0: ${result}|rank 1: ${result}|rank 2: ${result}" gpu)

if(WIGWAG_SANITIZE)
  return() # the plain build has the same tests
endif()
if(TARGET wigwag::cuda)
  set(cuda ${CMAKE_CUDA_COMPILER} "$<TARGET_PROPERTY:CUDA::cudart_static,INTERFACE_INCLUDE_DIRECTORIES>")
endif()
add_test(NAME manual_snippets COMMAND
  ${CMAKE_CURRENT_SOURCE_DIR}/snippets.sh ${PROJECT_SOURCE_DIR} ${CMAKE_CXX_COMPILER} ${cuda})
add_test(NAME manual_links COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/links.sh ${PROJECT_SOURCE_DIR})
