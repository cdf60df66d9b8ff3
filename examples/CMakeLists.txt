# In a project of your own, start with find_package(wigwag REQUIRED).
function(wigwag_add_example name)
  add_executable(example_${name} ${name}.cc)
  set_target_properties(example_${name} PROPERTIES OUTPUT_NAME ${name})
  target_link_libraries(example_${name} PRIVATE wigwag::wigwag ${ARGN})
endfunction()

wigwag_add_example(allreduce)
wigwag_add_example(survive)
wigwag_add_example(threads)
if(TARGET wigwag::cuda)
  wigwag_add_example(gpu_graph wigwag::cuda)
endif()

set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  wigwag_add_example(from_mpi MPI::MPI_CXX)
endif()
