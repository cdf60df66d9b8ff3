#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "gloo_cuda/nccl/nccl_api.h"

namespace wigwag::detail::gpu::nccl {

// A reduction in NCCL's terms.
struct Arithmetic {
  Type type;
  std::size_t typeBytes;  // a complex number is two values
  Operation operation;    // unless it premultiplies

  // The factor of a premultiplied sum, in the type. Where the type cannot hold it, this is 1, and
  // the input `needsScaling` first.
  std::optional<std::array<std::byte, sizeof(double)>> factor{};
  bool needsScaling = false;
};

// Nothing where NCCL's result would differ by more than its order and its rounding at each hop, or
// in reproducible mode at all. The ranks agree on that, and on all of the result but the factor.
std::optional<Arithmetic> arithmeticOf(const KernelPlan& plan, int ranks, bool isReproducible);

}  // namespace wigwag::detail::gpu::nccl
