#include "core/reduce/reducer.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <string_view>

#include "core/data_type.h"

namespace wigwag::detail::reduce {
namespace {

const kernels::KernelTable& kernelsFor([[maybe_unused]] InstructionSet instructions) {
#if defined(__x86_64__)
  if (instructions == InstructionSet::kAvx512) return kernels::kAvx512Kernels;
  if (instructions == InstructionSet::kAvx2) return kernels::kAvx2Kernels;
#endif
  return kernels::kPortableKernels;
}

// The kernel that ends a reduction, or null if there is none.
kernels::Kernel kernelOf(const kernels::TypeKernels& kernels, ReduceOp op) {
  switch (op) {
    case ReduceOp::kSum:
      return kernels.sum;
    case ReduceOp::kAverage:
      return kernels.dividedSum;
    case ReduceOp::kProduct:
      return kernels.product;
    case ReduceOp::kMin:
      return kernels.min;
    case ReduceOp::kMax:
      return kernels.max;
    case ReduceOp::kBitAnd:
      return kernels.bitAnd;
    case ReduceOp::kBitOr:
      return kernels.bitOr;
    case ReduceOp::kBitXor:
      return kernels.bitXor;
    case ReduceOp::kPremultipliedSum:
      return kernels.scaledSum != nullptr ? kernels.sum : nullptr;
    case ReduceOp::kCustom:
      break;
  }
  return nullptr;
}

// Out of line, so that making a Reducer does not pay for messages.
template <class... Args>
[[noreturn, gnu::noinline, gnu::cold]] void refuse(fmt::format_string<Args...> format,
                                                   Args... args) {
  throw ArgumentError(fmt::format(format, std::move(args)...));
}

// Why `op` has no kernel for some type.
std::string_view restrictionOf(ReduceOp op) {
  switch (op) {
    case ReduceOp::kSum:
    case ReduceOp::kAverage:
    case ReduceOp::kProduct:
    case ReduceOp::kCustom:
      return "it takes numbers";
    case ReduceOp::kMin:
    case ReduceOp::kMax:
      return "complex numbers have no order";
    case ReduceOp::kBitAnd:
    case ReduceOp::kBitOr:
    case ReduceOp::kBitXor:
      return "it takes integers and bool";
    case ReduceOp::kPremultipliedSum:
      return "it takes floating-point and complex types";
  }
  refuse("{} is not a ReduceOp", static_cast<int>(op));
}

[[noreturn, gnu::noinline, gnu::cold]] void refusePair(DataType type, ReduceOp op) {
  std::string_view reason = restrictionOf(op);
  if (type == DataType::kOpaque) reason = "a type of your own needs Reduction::custom";
  refuse("{} makes no sense for {}: {}", nameOf(op), nameOf(type), reason);
}

void checkCustom(DataType type, std::size_t elementSize, const Reduction& reduction) {
  if (reduction.function() == nullptr || !*reduction.function()) {
    refuse("a custom reduction of {} has no function: pass one to Reduction::custom", nameOf(type));
  }
  if (elementSize == 0 || elementSize > Reduction::kMaxElementSize) {
    refuse("a custom reduction takes elements of 1 to {} bytes, but these {} elements have {}",
           Reduction::kMaxElementSize, nameOf(type), elementSize);
  }
  if (reduction.elementSize() != 0 && reduction.elementSize() != elementSize) {
    refuse("this custom reduction is for elements of {} bytes, but these {} elements have {}",
           reduction.elementSize(), nameOf(type), elementSize);
  }
}

InstructionSet detectInstructionSet() noexcept {
#if defined(__x86_64__)
  __builtin_cpu_init();  // a caller's static initialiser may run before libgcc's
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("f16c")) {
    const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
    return wide ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
  }
#endif
  return InstructionSet::kPortable;
}

}  // namespace

InstructionSet bestInstructionSet() noexcept {
  static const InstructionSet kBest = detectInstructionSet();
  return kBest;
}

void shiftBytes(std::byte* output, std::byte* middle, const std::byte* input, std::size_t bytes,
                InstructionSet instructions) noexcept {
  kernelsFor(instructions).shift(output, middle, input, bytes);
}

Reducer::Reducer(DataType type, std::size_t elementSize, const Reduction& reduction,
                 double contributions, InstructionSet instructions)
    : contributions_(contributions),
      op_(reduction.op()),
      isCostly_(op_ == ReduceOp::kCustom || isNarrowFloat(type)),
      instructions_(instructions),
      elementSize_(elementSize) {
  if (!isValid(type)) refuse("{} is not a DataType", static_cast<int>(type));
  if (type != DataType::kOpaque && elementSize != sizeOf(type)) {
    refuse("an element of {} has {} bytes, not {}", nameOf(type), sizeOf(type), elementSize);
  }
  if (op_ == ReduceOp::kCustom) {
    checkCustom(type, elementSize, reduction);
    function_ = reduction.function();
    return;
  }

  const kernels::TypeKernels& kernels =
      kernelsFor(instructions).types[static_cast<std::size_t>(type)];
  conversions_ = &kernels;
  partial_ = last_ = kernelOf(kernels, op_);
  if (last_ == nullptr) refusePair(type, op_);

  if (op_ == ReduceOp::kAverage) {
    if (contributions <= 0) refuse("an average of {} contributions makes no sense", contributions);
    partial_ = kernels.sum;
    lastScalar_ = contributions;
    // The reciprocal of a power of two is exact, and multiplying is several times faster.
    const bool isPowerOfTwo = std::bit_cast<std::uint64_t>(contributions) << 12 == 0;
    if (kernels.scaledSum != nullptr && isPowerOfTwo) {
      last_ = kernels.scaledSum;
      lastScalar_ = 1 / lastScalar_;
    }
  } else if (op_ == ReduceOp::kPremultipliedSum) {
    scale_ = kernels.scaledSum;
    // BFloat16Format::pack takes no NaN with a payload.
    factor_ = std::isnan(reduction.factor()) ? std::numeric_limits<double>::quiet_NaN()
                                             : reduction.factor();
  }
}

void Reducer::prepare(void* output, const void* input, std::size_t count) const {
  if (scale_ != nullptr) {
    const DefaultFloatMode mode;
    scale_(output, nullptr, &input, 1, count * elementSize_, factor_);
  } else if (output != input && count != 0) {
    std::memcpy(output, input, count * elementSize_);
  }
}

Reducer Reducer::widened() const {
  Reducer wide(DataType::kFloat32, sizeof(float), needsPreparing() ? ReduceOp::kSum : op_,
               contributions_, instructions_);
  wide.conversions_ = conversions_;
  return wide;
}

void Reducer::widen(void* output, const void* input, std::size_t count) const {
  const DefaultFloatMode mode;
  conversions_->toFloat32(output, input, count);
}

void Reducer::narrow(void* output, const void* input, std::size_t count) const {
  const DefaultFloatMode mode;
  conversions_->fromFloat32(output, input, count);
}

// Works in blocks that stay in cache. A block passes through a temporary where it is misaligned, or
// where the output is a source that has yet to be read.
void Reducer::combineWithFunction(void* output, std::span<const void* const> sources,
                                  std::size_t count) const {
  const DefaultLongDoubleMode mode;
  constexpr std::size_t kBlockBytes = 8192;
  alignas(Reduction::kMaxElementSize) std::byte accumulatorBlock[kBlockBytes];
  alignas(Reduction::kMaxElementSize) std::byte nextBlock[kBlockBytes];

  // A type's alignment divides its size.
  const std::uintptr_t alignmentMask = (std::uintptr_t{1} << std::countr_zero(elementSize_)) - 1;
  const auto isAligned = [&](const void* pointer) {
    return (reinterpret_cast<std::uintptr_t>(pointer) & alignmentMask) == 0;
  };
  const auto laterSources = sources.subspan(1);
  const bool inOutput =
      isAligned(output) && std::ranges::find(laterSources, output) == laterSources.end();

  const std::size_t blockCount = kBlockBytes / elementSize_;
  for (std::size_t done = 0; done < count; done += blockCount) {
    const std::size_t elements = std::min(blockCount, count - done);
    const std::size_t bytes = elements * elementSize_;
    const std::size_t offset = done * elementSize_;
    std::byte* const target = static_cast<std::byte*>(output) + offset;
    std::byte* const accumulator = inOutput ? target : accumulatorBlock;
    const std::byte* const first = static_cast<const std::byte*>(sources[0]) + offset;
    if (accumulator != first) std::memcpy(accumulator, first, bytes);
    for (const void* const source : laterSources) {
      const void* next = static_cast<const std::byte*>(source) + offset;
      if (!isAligned(next)) next = std::memcpy(nextBlock, next, bytes);
      (*function_)(accumulator, next, elements);
    }
    if (!inOutput) std::memcpy(target, accumulator, bytes);
  }
}

}  // namespace wigwag::detail::reduce
