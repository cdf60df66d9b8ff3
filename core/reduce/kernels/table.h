#pragma once

#include <cstddef>

#include "core/data_type.h"

namespace wigwag::detail::kernels {

// Folds `bytes` bytes of each source into `output`, and into `secondOutput` unless that is null.
// `scalar` is the factor or the divisor, for a kernel that has one.
using Kernel = void (*)(void* output, void* secondOutput, const void* const* sources,
                        std::size_t sourceCount, std::size_t bytes, double scalar);

using Conversion = void (*)(void* output, const void* input, std::size_t count);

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
  Conversion toFloat32 = nullptr;  // these two are for narrow floats
  Conversion fromFloat32 = nullptr;
};

inline constexpr int kDataTypeCount = [] {
  int count = 0;
  while (isValid(static_cast<DataType>(count))) ++count;
  return count;
}();

struct KernelTable {
  TypeKernels types[kDataTypeCount];  // by DataType
  void (*shift)(std::byte* output, std::byte* middle, const std::byte* input,
                std::size_t bytes) = nullptr;
};

extern const KernelTable kPortableKernels;
#if defined(__x86_64__)
extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;
#endif

}  // namespace wigwag::detail::kernels
