#include "gloo_cuda/runtime/compiled_reduction.h"

#include <fmt/core.h>
#include <wigwag/cuda/platform.h>

#include "gloo_cuda/kernels/kernels.h"
#include "gloo_cuda/runtime/launch.h"
#include "gloo_cuda/runtime/platform.h"

namespace wigwag {
namespace detail::gpu::runtime {

// The text of kernels/fold.cuh and what it includes.
extern const char* const kFoldSource;

const CompiledReduction* CompiledReduction::of(const Reduction& reduction) noexcept {
  const Reduction::Function* const function = reduction.function();
  return function != nullptr ? function->target<CompiledReduction>() : nullptr;
}

// The user's text comes first, so the log has its line numbers. A fused multiply-add would round
// unlike a rank that runs the same function on the host.
CudaSource CompiledReduction::sourceOf(const std::string& combine, std::size_t elementSize) {
  if (elementSize == 0 || elementSize > Reduction::kMaxElementSize) {
    throw ArgumentError(fmt::format("compileReduction: an element has 1 to {} bytes, not {}",
                                    Reduction::kMaxElementSize, elementSize));
  }
  return {.text = combine + "\n#line 1 \"wigwag_fold.cuh\"\n" + kFoldSource,
          .options = {fmt::format("-DWIGWAG_ELEMENT_BYTES={}", elementSize),
                      fmt::format("-DWIGWAG_BLOCK_THREADS={}", kernels::kBlockThreads),
                      "-fmad=false", "-default-device"}};
}

void CompiledReduction::operator()(void* /*accumulator*/, const void* /*next*/,
                                   std::size_t /*count*/) const {
  throw Error("a compiled reduction runs only on the GPU. For host buffers use Reduction::custom.");
}

}  // namespace detail::gpu::runtime

Reduction compileReduction(const std::string& source, std::size_t elementSize) {
  using detail::gpu::runtime::CompiledReduction;
  const CudaSource whole = CompiledReduction::sourceOf(source, elementSize);
  const CudaModule module =
      CudaPlatform::get().compile(detail::gpu::runtime::currentDevice(), whole);
  const CudaKernel kernel = module.kernel("wigwagFold");
  return Reduction::custom(
      CompiledReduction{kernel, elementSize, detail::gpu::runtime::canStartEarly(kernel)});
}

}  // namespace wigwag
