# The sanitizers cannot see into CUDA.
if(WIGWAG_SANITIZE)
  return()
endif()

wigwag_add_test(compilers USES gpu test_support SOURCES compilers_test.cc)

add_library(wigwag_runtime_kernels STATIC kernels.cu)
target_include_directories(wigwag_runtime_kernels PUBLIC ${PROJECT_SOURCE_DIR})
set_target_properties(wigwag_runtime_kernels PROPERTIES CUDA_RUNTIME_LIBRARY None)
target_link_libraries(wigwag_runtime_kernels PUBLIC wigwag::cuda)

# Linked as a user's program is, with a CUDA runtime apart from the library's.
wigwag_add_test(platform USES runtime_kernels LABELS gpu SOURCES barrier_test.cc platform_test.cc)
target_link_libraries(platform_test PRIVATE fmt::fmt)
set_tests_properties(platform PROPERTIES SKIP_REGULAR_EXPRESSION "this machine has no GPU")

add_executable(reduction_speed EXCLUDE_FROM_ALL reduction_speed.cc)
target_link_libraries(reduction_speed PRIVATE wigwag::cuda)
