#pragma once

#include <span>

#include "communicator/call/call.h"
#include "gloo_cuda/launch/kernel_launcher.h"

namespace wigwag::detail::gpu::launch {

// Several like buffers of one rank, which may lie on several GPUs.
class Replicas {
 public:
  // Throws ArgumentError if there are too many, if they differ, or if one is out of reach.
  Replicas(std::span<const Buffer> buffers, devices::Device& device, KernelLauncher& launcher,
           std::span<std::byte> scratch);

  // Reduces them all, in order, into the output of `plan`. An average divides by `divisor`.
  void fold(const KernelPlan& plan, int divisor) const;

  void spreadFrom(const std::byte* result) const;

 private:
  std::span<const Buffer> buffers_;
  KernelLauncher& launcher_;
  std::span<std::byte> scratch_;
  Word foreign_ = 0;  // one bit for each that only a copy can reach
};

}  // namespace wigwag::detail::gpu::launch
