add_library(wigwag_test_kernels STATIC user_kernels.cu)
target_include_directories(wigwag_test_kernels PRIVATE ${PROJECT_SOURCE_DIR})
set_target_properties(wigwag_test_kernels PROPERTIES CUDA_RUNTIME_LIBRARY None)
target_link_libraries(wigwag_test_kernels PUBLIC CUDA::cudart_static)

# Tests run in the order of these files, and the last one in cuda_test.cc ends a rank.
wigwag_add_test(gpu_protocol USES gpu test_support test_kernels SOURCES
  collectives_test.cc
  arrays_test.cc
  streams_test.cc
  cuda_test.cc
  settings_test.cc
  cuda_rig.cc
  rig.cc
  simulated_device.cc)
target_compile_options(gpu_protocol_test PRIVATE -Wno-missing-field-initializers)
set_tests_properties(gpu_protocol PROPERTIES ENVIRONMENT GTEST_FILTER=-Gpu*)

add_test(NAME gpu COMMAND gpu_protocol_test --gtest_filter=Gpu*)
set_tests_properties(gpu PROPERTIES LABELS gpu RESOURCE_LOCK gpu TIMEOUT 1800
  SKIP_REGULAR_EXPRESSION "this machine has no GPU")
