#pragma once

// The loop that every reduction runs, and the table of its instances.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/kernels/formats.h"
#include "core/kernels/operations.h"
#include "core/kernels/shift.h"
#include "core/kernels/table.h"
#include "core/kernels/vector.h"

namespace wigwag::detail {
namespace {

// One vector of results, held in registers from the first source to the last.
template <class Format, class Operation>
class Accumulator {
  using Scalar = typename Format::Scalar;
  using Stored = typename Format::Stored;

 public:
  WIGWAG_INLINE explicit Accumulator(Stored first) {
    for (int i = 0; i < Format::kParts; ++i) parts_[i] = Format::unpack(first, i);
  }

  WIGWAG_INLINE void add(Stored next) {
    for (int i = 0; i < Format::kParts; ++i) {
      parts_[i] = Operation::template apply<Scalar>(parts_[i], Format::unpack(next, i));
    }
  }

  WIGWAG_INLINE Stored finish(double scalar) {
    for (auto& part : parts_) part = Operation::template finish<Scalar>(part, scalar);
    return Format::pack(parts_);
  }

 private:
  Vector<Scalar> parts_[Format::kParts];
};

WIGWAG_INLINE const std::byte* at(const void* source, std::size_t offset) {
  return static_cast<const std::byte*>(source) + offset;
}

// Folds what does not fill a vector, in pieces of falling powers of two, which split no element.
// Unlike a masked load or store, this touches no neighbouring cache line.
template <class Format, class Operation>
[[gnu::noinline]] void foldPieces(std::byte* output, std::byte* twin, const void* const* sources,
                                  std::size_t sourceCount, std::size_t offset, std::size_t end,
                                  double scalar) {
  using Stored = typename Format::Stored;
  while (offset < end) {
    const std::size_t left = end - offset;
    const std::size_t piece =
        left >= kLargestPiece ? kLargestPiece : std::size_t{1} << (63 - __builtin_clzll(left));
    Accumulator<Format, Operation> result(loadPiece<Stored>(at(sources[0], offset), piece));
    for (std::size_t i = 1; i < sourceCount; ++i) {
      result.add(loadPiece<Stored>(at(sources[i], offset), piece));
    }
    const Stored folded = result.finish(scalar);
    storePiece(output + offset, piece, folded);
    if (twin != nullptr) storePiece(twin + offset, piece, folded);
    offset += piece;
  }
}

template <class Format, class Operation>
[[gnu::noinline]] void foldVectors(std::byte* output, std::byte* twin, const void* const* sources,
                                   std::size_t sourceCount, std::size_t bytes, double scalar) {
  using Stored = typename Format::Stored;
  std::size_t offset = 0;
  if (bytes >= 32 * kVectorBytes) {  // long enough to gain from stores that split no cache line
    offset = -reinterpret_cast<std::uintptr_t>(output) & (sizeof(Stored) - kLargestPiece);
    foldPieces<Format, Operation>(output, twin, sources, sourceCount, 0, offset, scalar);
  }
  const auto store = [&](Stored folded) {
    storeWhole(output + offset, folded);
    if (twin != nullptr) storeWhole(twin + offset, folded);
  };
  const std::size_t last = bytes - sizeof(Stored);
  const void* const first = sources[0];
  if (sourceCount == 2) {
    const void* const second = sources[1];
    const auto foldNext = [&]() __attribute__((always_inline)) {
      Accumulator<Format, Operation> result(loadWhole<Stored>(at(first, offset)));
      result.add(loadWhole<Stored>(at(second, offset)));
      store(result.finish(scalar));
      offset += sizeof(Stored);
    };
    // Converting takes so many instructions that the processor would not look ahead by itself.
    constexpr std::size_t kAhead = 1024;
    while (Format::kParts > 1 && offset + kAhead <= last) {
      __builtin_prefetch(at(first, offset + kAhead));
      __builtin_prefetch(at(second, offset + kAhead));
      foldNext();
      if constexpr (sizeof(Stored) < 64) foldNext();  // the rest of the cache line
    }
    while (offset <= last) foldNext();
  } else {
    for (; offset <= last; offset += sizeof(Stored)) {
      Accumulator<Format, Operation> result(loadWhole<Stored>(at(first, offset)));
      for (std::size_t i = 1; i < sourceCount; ++i) {
        result.add(loadWhole<Stored>(at(sources[i], offset)));
      }
      store(result.finish(scalar));
    }
  }
  foldPieces<Format, Operation>(output, twin, sources, sourceCount, offset, bytes, scalar);
}

// A Kernel. All sources are read at a position before it is written, so each output may be one.
template <class Format, class Operation>
void fold(void* output, void* twin, const void* const* sources, std::size_t sourceCount,
          std::size_t bytes, double scalar) {
  auto* const to = static_cast<std::byte*>(output);
  auto* const alsoTo = static_cast<std::byte*>(twin);
  if (bytes < sizeof(typename Format::Stored)) {
    foldPieces<Format, Operation>(to, alsoTo, sources, sourceCount, 0, bytes, scalar);
  } else {
    foldVectors<Format, Operation>(to, alsoTo, sources, sourceCount, bytes, scalar);
  }
}

consteval TypeKernels boolKernels() {
  constexpr Kernel kAny = fold<BoolFormat, BitOr>;
  constexpr Kernel kAll = fold<BoolFormat, BitAnd>;
  return {.sum = kAny,
          .product = kAll,
          .min = kAll,
          .max = kAny,
          .bitAnd = kAll,
          .bitOr = kAny,
          .bitXor = fold<BoolFormat, BitXor>};
}

// Types share a kernel where sign or width makes no difference to the bits.
template <class T>
consteval TypeKernels integerKernels() {
  using Unsigned = NativeFormat<std::make_unsigned_t<T>>;
  using Bytes = NativeFormat<std::uint8_t>;
  return {.sum = fold<Unsigned, Sum>,
          .dividedSum = fold<NativeFormat<T>, DividedSum>,
          .product = fold<Unsigned, Product>,
          .min = fold<NativeFormat<T>, Min>,
          .max = fold<NativeFormat<T>, Max>,
          .bitAnd = fold<Bytes, BitAnd>,
          .bitOr = fold<Bytes, BitOr>,
          .bitXor = fold<Bytes, BitXor>};
}

template <class Format>
consteval TypeKernels floatKernels() {
  return {.sum = fold<Format, Sum>,
          .dividedSum = fold<Format, DividedSum>,
          .scaledSum = fold<Format, ScaledSum>,
          .product = fold<Format, Product>,
          .min = fold<Format, Min>,
          .max = fold<Format, Max>};
}

template <class T>
consteval TypeKernels complexKernels() {
  TypeKernels kernels = floatKernels<NativeFormat<T>>();
  kernels.product = fold<NativeFormat<T>, ComplexProduct>;
  kernels.min = kernels.max = nullptr;
  return kernels;
}

consteval KernelTable kernelTable() {
  KernelTable table;
  table.shift = shift;
  const auto set = [&](DataType type, TypeKernels kernels) {
    table.types[static_cast<std::size_t>(type)] = kernels;
  };
  set(DataType::kBool, boolKernels());
  set(DataType::kInt8, integerKernels<std::int8_t>());
  set(DataType::kUInt8, integerKernels<std::uint8_t>());
  set(DataType::kInt16, integerKernels<std::int16_t>());
  set(DataType::kUInt16, integerKernels<std::uint16_t>());
  set(DataType::kInt32, integerKernels<std::int32_t>());
  set(DataType::kUInt32, integerKernels<std::uint32_t>());
  set(DataType::kInt64, integerKernels<std::int64_t>());
  set(DataType::kUInt64, integerKernels<std::uint64_t>());
  set(DataType::kFloat8E4M3, floatKernels<Float8E4M3Format>());
  set(DataType::kFloat8E5M2, floatKernels<Float8E5M2Format>());
  set(DataType::kFloat16, floatKernels<Float16Format>());
  set(DataType::kBFloat16, floatKernels<BFloat16Format>());
  set(DataType::kFloat32, floatKernels<NativeFormat<float>>());
  set(DataType::kFloat64, floatKernels<NativeFormat<double>>());
  set(DataType::kComplex64, complexKernels<float>());
  set(DataType::kComplex128, complexKernels<double>());
  return table;
}

}  // namespace
}  // namespace wigwag::detail
