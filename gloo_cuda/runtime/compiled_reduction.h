#pragma once

#include <wigwag/cuda/module.h>

#include <cstddef>
#include <string>

namespace wigwag::detail::gpu::runtime {

// The function of a Reduction that compileReduction has made.
struct CompiledReduction {
  // Null for any other reduction.
  static const CompiledReduction* of(const Reduction& reduction) noexcept;

  // The user's source, and the kernel around it.
  static CudaSource sourceOf(const std::string& combine, std::size_t elementSize);

  // Throws: it cannot run on the host.
  void operator()(void* accumulator, const void* next, std::size_t count) const;

  CudaKernel kernel;  // takes the address of a ReduceTask, and runs in blocks of kBlockThreads
  std::size_t elementSize = 0;
  bool canStartEarly = false;
};

}  // namespace wigwag::detail::gpu::runtime
