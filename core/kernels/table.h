#pragma once

#include <wigwag/types.h>

#include <cstddef>

namespace wigwag::detail {

// Folds `bytes` bytes of each source into `output`. `scalar` is the factor or the divisor, for a
// kernel that has one.
using Kernel = void (*)(void* output, const void* const* sources, std::size_t sourceCount,
                        std::size_t bytes, double scalar);

// The kernels of one element type, null where the operation makes no sense.
struct TypeKernels {
  Kernel sum = nullptr;
  Kernel dividedSum = nullptr;
  Kernel scaledSum = nullptr;
  Kernel product = nullptr;
  Kernel min = nullptr;
  Kernel max = nullptr;
  Kernel bitAnd = nullptr;
  Kernel bitOr = nullptr;
  Kernel bitXor = nullptr;
};

// Indexed by DataType.
struct KernelTable {
  TypeKernels types[static_cast<std::size_t>(DataType::kOpaque) + 1];
};

extern const KernelTable kPortableKernels;
#if defined(__x86_64__)
extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;
#endif

}  // namespace wigwag::detail
