#include "gloo_cuda/runtime/launch.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "gloo_cuda/kernels/kernels.h"
#include "gloo_cuda/runtime/driver.h"
#include "gloo_cuda/runtime/profiler.h"

namespace wigwag::detail::gpu::runtime {
namespace {

int attributeOf(CudaKernel kernel, CUfunction_attribute which) {
  int value = 0;
  require(WIGWAG_DRIVER(cuFuncGetAttribute)(&value, which, kernel.function), "query a kernel");
  return value;
}

// A kernel must ask for more than 48 KiB, its static shared memory included. It gets all that the
// device has at once, so no thread ever lowers the limit under another's launch.
void allowSharedBytes(CudaKernel kernel, std::size_t bytes) {
  constexpr auto kLimit = CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
  if (bytes == 0 || std::cmp_less_equal(bytes, attributeOf(kernel, kLimit))) return;
  const int most =
      CudaPlatform::get().attribute(kernel.device, cudaDevAttrMaxSharedMemoryPerBlockOptin) -
      attributeOf(kernel, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
  if (std::cmp_greater(bytes, most)) {
    throw ArgumentError(fmt::format(
        "launch: this kernel can have {} bytes of dynamic shared memory, not {}", most, bytes));
  }
  require(WIGWAG_DRIVER(cuFuncSetAttribute)(kernel.function, kLimit, most),
          "raise a kernel's limit on shared memory");
}

void launchNow(CudaKernel kernel, const CudaLaunch& how, void** arguments, Start start) {
  CUlaunchAttribute early{.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
  early.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{.gridDimX = how.blocks.x,
                              .gridDimY = how.blocks.y,
                              .gridDimZ = how.blocks.z,
                              .blockDimX = how.threads.x,
                              .blockDimY = how.threads.y,
                              .blockDimZ = how.threads.z,
                              .sharedMemBytes = static_cast<unsigned>(how.sharedBytes),
                              .hStream = how.stream,
                              .attrs = &early,
                              .numAttrs = start == Start::kEarly ? 1U : 0U};
  const CUresult status =
      WIGWAG_DRIVER(cuLaunchKernelEx)(&config, kernel.function, arguments, nullptr);
  if (status == CUDA_SUCCESS) return;
  require(status,
          fmt::format("launch a kernel in {}x{}x{} blocks of {}x{}x{} threads and {} shared bytes",
                      how.blocks.x, how.blocks.y, how.blocks.z, how.threads.x, how.threads.y,
                      how.threads.z, how.sharedBytes));
}

}  // namespace

bool canStartEarly(CudaKernel kernel) {
  return attributeOf(kernel, CU_FUNC_ATTRIBUTE_PTX_VERSION) >= 90;
}

void launchWithAddresses(CudaKernel kernel, const CudaLaunch& how, void** arguments, Start start) {
  if (how.stream == kStreamNotSet) throw ArgumentError("kStreamNotSet is not a stream");
  const CudaDeviceGuard onDevice(kernel.device);
  allowSharedBytes(kernel, how.sharedBytes);
  if (!Profiler::isOn.load(std::memory_order_relaxed))
    return launchNow(kernel, how, arguments, start);
  Profiler::of(kernel.device).time(kernel.function, how.stream, [&] {
    launchNow(kernel, how, arguments, start);
  });
}

void launchKernel(CudaKernel kernel, const void* argument, int blocks, int threads,
                  cudaStream_t stream, Start start) {
  void* arguments[] = {const_cast<void*>(argument)};
  launchWithAddresses(kernel, {dim3(blocks), dim3(threads), 0, stream}, arguments, start);
}

void uploadWords(std::uint64_t* to, std::span<const std::uint64_t> words, cudaStream_t stream) {
  for (std::size_t done = 0; done < words.size(); done += kernels::Upload::kMaxWords) {
    const std::size_t count = std::min(words.size() - done, kernels::Upload::kMaxWords);
    kernels::Upload part{to + done, {}};
    std::ranges::copy(words.subspan(done, count), part.words);
    launchKernel(findKernel(kernels::uploadKernel()), &part, 1, static_cast<int>(count), stream);
  }
}

}  // namespace wigwag::detail::gpu::runtime
