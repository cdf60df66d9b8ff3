if(NOT cuda_works)
  wigwag_report(CUDA cuda_works "" "no (needs a working CUDA Toolkit, 12.0 or later: see probes/CUDA.log)")
  return()
endif()

include(FoldSource.cmake)

wigwag_add_part(gpu USES communicator SOURCES
  ${CMAKE_CURRENT_BINARY_DIR}/fold_source.cc
  api/communicator.cc
  api/device_array.cc
  api/device_pointer.cc
  api/status.cc
  devices/cuda_device.cc
  devices/host_block.cc
  devices/host_device.cc
  devices/host_operands.cc
  group/call_time_reader.cc
  group/cuda_group.cc
  group/cuda_group_calls.cc
  group/device_error.cc
  group/exchange.cc
  group/failure_domain.cc
  group/path_choice.cc
  group/slot_lease.cc
  group/slot_pool.cc
  group/watchdog.cc
  group/workspace.cc
  kernels/kernels.cu
  launch/launch_sequencer.cc
  launch/kernel_launcher.cc
  launch/messages.cc
  launch/planner.cc
  launch/replicas.cc
  nccl/call_comparison.cc
  nccl/call_verifier.cc
  nccl/nccl_api.cc
  nccl/nccl_arithmetic.cc
  nccl/nccl_calls.cc
  nccl/nccl_communicator.cc
  nccl/nccl_path.cc
  nccl/nccl_watch.cc
  p2p/context.cc
  p2p/incoming_message.cc
  p2p/outgoing_message.cc
  p2p/p2p.cc
  p2p/peers.cc
  p2p/staging_memory.cc
  proxy/proxy.cc
  runtime/compiled_reduction.cc
  runtime/compilers.cc
  runtime/cuda_platform.cc
  runtime/descriptors.cc
  runtime/flags.cc
  runtime/image_cache.cc
  runtime/launch.cc
  runtime/memory.cc
  runtime/module.cc
  runtime/platform.cc
  runtime/profiler.cc
  runtime/reclaimer.cc
  runtime/runtime.cc
  tracing.cc)

cmake_path(GET CUDAToolkit_BIN_DIR PARENT_PATH toolkit_root)
target_compile_definitions(wigwag_gpu PRIVATE $<$<COMPILE_LANGUAGE:CXX>:WIGWAG_TOOLKIT_ROOT="${toolkit_root}">)

# A fused multiply-add would round unlike the host.
target_compile_options(wigwag_gpu PRIVATE
  "$<$<COMPILE_LANGUAGE:CUDA>:--expt-relaxed-constexpr;-fmad=false;-Xcompiler=-fvisibility=hidden>"
  "$<$<COMPILE_LANGUAGE:CXX>:-Wno-missing-field-initializers>")

# The static runtime loads the driver when it is first needed, so the library runs without one.
set_target_properties(wigwag_gpu PROPERTIES CUDA_RUNTIME_LIBRARY None)
target_link_libraries(wigwag_gpu PUBLIC CUDA::cudart_static ${CMAKE_DL_LIBS})
target_link_libraries(wigwag PRIVATE CUDA::cudart_static ${CMAKE_DL_LIBS})

add_library(wigwag_cuda INTERFACE)
add_library(wigwag::cuda ALIAS wigwag_cuda)
set_target_properties(wigwag_cuda PROPERTIES EXPORT_NAME cuda)
target_link_libraries(wigwag_cuda INTERFACE wigwag CUDA::cudart_static)
# CMake 3.25.1 ignores CUDA_STANDARD 20.
target_compile_options(wigwag_cuda INTERFACE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)

# The library was declared before CUDA was turned on.
set_property(TARGET wigwag PROPERTY CUDA_ARCHITECTURES ${CMAKE_CUDA_ARCHITECTURES})

list(JOIN CMAKE_CUDA_ARCHITECTURES ", " architectures)
wigwag_report(CUDA CUDAToolkit_FOUND "${CUDAToolkit_VERSION}, for ${architectures}" "")
