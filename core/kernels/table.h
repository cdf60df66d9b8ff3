#pragma once

#include <wigwag/types.h>

#include <cstddef>

namespace wigwag::detail {

// Folds `bytes` bytes of each source into `output`, and into `twin` unless that is null. `scalar`
// is the factor or the divisor, for a kernel that has one.
using Kernel = void (*)(void* output, void* twin, const void* const* sources,
                        std::size_t sourceCount, std::size_t bytes, double scalar);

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

struct KernelTable {
  TypeKernels types[static_cast<std::size_t>(DataType::kOpaque) + 1];  // by DataType
  void (*shift)(std::byte* output, std::byte* middle, const std::byte* input,
                std::size_t bytes) = nullptr;
};

extern const KernelTable kPortableKernels;
#if defined(__x86_64__)
extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;
#endif

}  // namespace wigwag::detail
