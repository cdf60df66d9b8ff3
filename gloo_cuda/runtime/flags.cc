#include <fmt/core.h>
#include <wigwag/cuda/flags.h>
#include <wigwag/cuda/runtime.h>
#include <wigwag/error.h>

#include "core/clock.h"
#include "gloo_cuda/kernels/kernels.h"
#include "gloo_cuda/runtime/driver.h"
#include "gloo_cuda/runtime/launch.h"
#include "gloo_cuda/runtime/platform.h"

namespace wigwag {
namespace {

namespace runtime = detail::gpu::runtime;
using detail::gpu::kernels::FlagStep;

// The device's address of a flag. A kernel that used a bad one would end the whole context.
std::uint64_t* onDevice(const std::uint64_t* word, std::string_view role) {
  void* const address = runtime::deviceAddressOf(word, sizeof *word);
  if (address == nullptr) {
    throw ArgumentError(
        fmt::format("the {} must be an aligned 64-bit word in pinned or device memory", role));
  }
  return static_cast<std::uint64_t*>(address);
}

void enqueue(const FlagStep& step, cudaStream_t stream) {
  runtime::launchKernel(runtime::findKernel(detail::gpu::kernels::flagKernel()), &step, 1, 1,
                        stream);
}

void enqueueWait(FlagStep step, cudaStream_t stream, const CudaWaitLimits& limits) {
  if (limits.timeout.count() < 0) throw ArgumentError("waitFlag: the timeout is negative");
  step.kind = FlagStep::Kind::kWait;
  step.timeoutNanoseconds =
      detail::deadlineAfter(limits.timeout, {}).time_since_epoch() / std::chrono::nanoseconds(1);
  if (limits.abort != nullptr) step.abort = onDevice(limits.abort, "abort flag");
  if (limits.failed != nullptr) step.failed = onDevice(limits.failed, "failure flag");
  enqueue(step, stream);
}

// With no options, a write follows a fence, and a wait is for at least the value.
void enqueueOnStream(decltype(&cuStreamWaitValue64) operation, const std::uint64_t* flag,
                     std::uint64_t value, cudaStream_t stream) {
  if (stream == kStreamNotSet) throw ArgumentError("kStreamNotSet is not a stream");
  const CudaDeviceGuard withContext(runtime::currentDevice());
  const auto address = reinterpret_cast<CUdeviceptr>(onDevice(flag, "flag"));
  runtime::require(operation(stream, address, value, 0), "make a stream write or await a flag");
}

}  // namespace

void writeFlag(std::uint64_t* flag, std::uint64_t value, cudaStream_t stream) {
  enqueue({.flag = onDevice(flag, "flag"), .value = value}, stream);
}

void writeFlag(std::uint64_t* flag, CudaSequence value, cudaStream_t stream) {
  enqueue({.flag = onDevice(flag, "flag"), .sequence = onDevice(value.address, "sequence")},
          stream);
}

void waitFlag(const std::uint64_t* flag, std::uint64_t value, cudaStream_t stream,
              const CudaWaitLimits& limits) {
  enqueueWait({.flag = onDevice(flag, "flag"), .value = value}, stream, limits);
}

void waitFlag(const std::uint64_t* flag, CudaSequence value, cudaStream_t stream,
              const CudaWaitLimits& limits) {
  enqueueWait({.flag = onDevice(flag, "flag"), .sequence = onDevice(value.address, "sequence")},
              stream, limits);
}

void streamWriteFlag(std::uint64_t* flag, std::uint64_t value, cudaStream_t stream) {
  enqueueOnStream(WIGWAG_DRIVER(cuStreamWriteValue64), flag, value, stream);
}

void streamWaitFlag(const std::uint64_t* flag, std::uint64_t value, cudaStream_t stream) {
  enqueueOnStream(WIGWAG_DRIVER(cuStreamWaitValue64), flag, value, stream);
}

void advanceSequence(CudaSequence sequence, cudaStream_t stream) {
  std::uint64_t* const address = onDevice(sequence.address, "sequence");
  enqueue({.kind = FlagStep::Kind::kAdvance, .flag = address, .sequence = address}, stream);
}

}  // namespace wigwag
