add_library(wigwag_test_kernels STATIC user_kernels.cu)
target_include_directories(wigwag_test_kernels PRIVATE ${PROJECT_SOURCE_DIR})
set_target_properties(wigwag_test_kernels PROPERTIES CUDA_RUNTIME_LIBRARY None)
target_link_libraries(wigwag_test_kernels PUBLIC CUDA::cudart_static)

add_library(wigwag_test_floats OBJECT floats.cc)
target_link_libraries(wigwag_test_floats PRIVATE wigwag_core)
target_compile_options(wigwag_test_floats PRIVATE -O2 -fno-sanitize=all)

add_library(wigwag_gpu_rig STATIC cuda_rig.cc rig.cc simulated_device.cc simulated_nccl.cc)
target_link_libraries(wigwag_gpu_rig
  PUBLIC wigwag_gpu wigwag_test_support wigwag_test_kernels wigwag_test_floats)
target_compile_options(wigwag_gpu_rig PRIVATE -O0 PUBLIC -Wno-missing-field-initializers)
if(TARGET verbs_model)
  add_dependencies(wigwag_gpu_rig verbs_model)
  set(model $<TARGET_FILE:verbs_model>)
endif()
target_compile_definitions(wigwag_gpu_rig PUBLIC WIGWAG_VERBS_MODEL="${model}")

wigwag_add_test(gpu_protocol USES gpu_rig SHARDS 4 FILTER -Gpu* SOURCES
  collectives_test.cc
  arrays_test.cc
  streams_test.cc
  cuda_test.cc
  chaos_test.cc
  failure_domain_test.cc
  failures_test.cc
  launch_sequencer_test.cc
  nccl_test.cc
  p2p_test.cc
  settings_test.cc
  slot_pool_test.cc
  status_test.cc)
# These fork, so they need a process in which no other test has left threads.
wigwag_add_test(gpu_protocol_deaths USES gpu_rig SOURCES deaths_test.cc)

# The rest is about CUDA itself, which the sanitizers cannot see into.
if(WIGWAG_SANITIZE)
  return()
endif()

add_test(NAME gpu COMMAND gpu_protocol_test --gtest_filter=Gpu*)
set_tests_properties(gpu PROPERTIES LABELS gpu RESOURCE_LOCK gpu TIMEOUT 1800
  SKIP_REGULAR_EXPRESSION "this machine has no GPU")

add_library(nvtx_recorder MODULE nvtx_recorder.cc)
target_include_directories(nvtx_recorder SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
set_target_properties(nvtx_recorder PROPERTIES CXX_VISIBILITY_PRESET default)
wigwag_add_test(gpu_tracing USES gpu test_support SOURCES tracing_test.cc)
add_dependencies(gpu_tracing_test nvtx_recorder)
target_compile_definitions(gpu_tracing_test PRIVATE WIGWAG_NVTX_RECORDER="$<TARGET_FILE:nvtx_recorder>")
