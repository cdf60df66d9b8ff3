#pragma once

// The loops of the kernels, and the table of their instances.

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/reduce/kernels/formats.h"
#include "core/reduce/kernels/operations.h"
#include "core/reduce/kernels/table.h"
#include "core/reduce/kernels/vector.h"

namespace wigwag::detail::kernels {
namespace {

// One vector of results, held in registers from the first source to the last.
template <class Format, class Op>
class Accumulator {
  using Scalar = typename Format::Scalar;
  using Stored = typename Format::Stored;

 public:
  WIGWAG_INLINE explicit Accumulator(Stored first) {
    for (int i = 0; i < Format::kVectors; ++i) vectors_[i] = Format::unpack(first, i);
  }

  WIGWAG_INLINE void add(Stored next) {
    for (int i = 0; i < Format::kVectors; ++i) {
      vectors_[i] = Op::template apply<Scalar>(vectors_[i], Format::unpack(next, i));
    }
  }

  WIGWAG_INLINE Stored finish(double scalar) {
    for (auto& vector : vectors_) vector = Op::template finish<Scalar>(vector, scalar);
    return Format::pack(vectors_);
  }

 private:
  Vector<Scalar> vectors_[Format::kVectors];
};

WIGWAG_INLINE const std::byte* at(const void* source, std::size_t offset) {
  return static_cast<const std::byte*>(source) + offset;
}

// Folds what does not fill a vector, by falling powers of two of bytes, which split no element.
// Unlike a masked load or store, this touches no neighbouring cache line.
template <class Format, class Op>
[[gnu::noinline]] void foldRemainder(std::byte* output, std::byte* secondOutput,
                                     const void* const* sources, std::size_t sourceCount,
                                     std::size_t offset, std::size_t end, double scalar) {
  using Stored = typename Format::Stored;
  while (offset < end) {
    const std::size_t left = end - offset;
    const std::size_t width =
        left >= kWidestPartial ? kWidestPartial : std::size_t{1} << (63 - __builtin_clzll(left));
    Accumulator<Format, Op> result(loadPartial<Stored>(at(sources[0], offset), width));
    for (std::size_t i = 1; i < sourceCount; ++i) {
      result.add(loadPartial<Stored>(at(sources[i], offset), width));
    }
    const Stored folded = result.finish(scalar);
    storePartial(output + offset, width, folded);
    if (secondOutput != nullptr) storePartial(secondOutput + offset, width, folded);
    offset += width;
  }
}

template <class Format, class Op>
[[gnu::noinline]] void foldVectors(std::byte* output, std::byte* secondOutput,
                                   const void* const* sources, std::size_t sourceCount,
                                   std::size_t bytes, double scalar) {
  using Stored = typename Format::Stored;
  std::size_t offset = 0;
  if (bytes >= 32 * kVectorBytes) {  // long enough to gain from stores that split no cache line
    offset = -reinterpret_cast<std::uintptr_t>(output) & (sizeof(Stored) - kWidestPartial);
    foldRemainder<Format, Op>(output, secondOutput, sources, sourceCount, 0, offset, scalar);
  }
  const auto store = [&](Stored folded) {
    storeWhole(output + offset, folded);
    if (secondOutput != nullptr) storeWhole(secondOutput + offset, folded);
  };
  const std::size_t last = bytes - sizeof(Stored);
  const void* const first = sources[0];
  if (sourceCount == 2) {
    const void* const second = sources[1];
    const auto foldNext = [&]() __attribute__((always_inline)) {
      Accumulator<Format, Op> result(loadWhole<Stored>(at(first, offset)));
      result.add(loadWhole<Stored>(at(second, offset)));
      store(result.finish(scalar));
      offset += sizeof(Stored);
    };
    // Converting takes so many instructions that the processor would not look ahead by itself.
    constexpr std::size_t kAhead = 1024;
    while (Format::kVectors > 1 && offset + kAhead <= last) {
      __builtin_prefetch(at(first, offset + kAhead));
      __builtin_prefetch(at(second, offset + kAhead));
      foldNext();
      if constexpr (sizeof(Stored) < 64) foldNext();  // the rest of the cache line
    }
    while (offset <= last) foldNext();
  } else {
    for (; offset <= last; offset += sizeof(Stored)) {
      Accumulator<Format, Op> result(loadWhole<Stored>(at(first, offset)));
      for (std::size_t i = 1; i < sourceCount; ++i) {
        result.add(loadWhole<Stored>(at(sources[i], offset)));
      }
      store(result.finish(scalar));
    }
  }
  foldRemainder<Format, Op>(output, secondOutput, sources, sourceCount, offset, bytes, scalar);
}

// A Kernel. All sources are read at a position before it is written, so each output may be one.
template <class Format, class Op>
void fold(void* output, void* secondOutput, const void* const* sources, std::size_t sourceCount,
          std::size_t bytes, double scalar) {
  auto* const to = static_cast<std::byte*>(output);
  auto* const alsoTo = static_cast<std::byte*>(secondOutput);
  if (bytes < sizeof(typename Format::Stored)) {
    foldRemainder<Format, Op>(to, alsoTo, sources, sourceCount, 0, bytes, scalar);
  } else {
    foldVectors<Format, Op>(to, alsoTo, sources, sourceCount, bytes, scalar);
  }
}

// A vector of float32, and the narrow floats of the same elements, whose bits are `Code`s. A format
// with several vectors keeps the first in the low bits of its words.
template <class Format, class Code>
struct Converter {
  using Codes = Vector<Code, kVectorBytes / sizeof(float) * sizeof(Code)>;

  WIGWAG_INLINE static Floats widen(Codes codes) {
    if constexpr (Format::kVectors == 1) {
      return Format::unpack(as<typename Format::Stored>(codes), 0);
    } else {
      return Format::unpack(__builtin_convertvector(codes, Words), 0);
    }
  }

  WIGWAG_INLINE static Codes narrow(Floats values) {
    const Floats vectors[Format::kVectors] = {values};
    if constexpr (Format::kVectors == 1) {
      return as<Codes>(Format::pack(vectors));
    } else {
      return __builtin_convertvector(Format::pack(vectors), Codes);
    }
  }
};

#if defined(__aarch64__)
template <>
struct Converter<Float16Format, std::uint16_t> {
  using Codes = float16x4_t;

  WIGWAG_INLINE static Floats widen(Codes codes) { return vcvt_f32_f16(codes); }
  WIGWAG_INLINE static Codes narrow(Floats values) { return vcvt_f16_f32(withPlainNans(values)); }
};
#endif

// A Conversion.
template <class From, auto kConvert>
void convert(void* output, const void* input, std::size_t count) {
  constexpr std::size_t kLanes = kVectorBytes / sizeof(float);
  constexpr std::size_t kFromBytes = sizeof(From) / kLanes;
  constexpr std::size_t kToBytes = sizeof(kConvert(From{})) / kLanes;
  auto* const to = static_cast<std::byte*>(output);
  std::size_t done = 0;
  for (; done + kLanes <= count; done += kLanes) {
    storeWhole(to + done * kToBytes, kConvert(loadWhole<From>(at(input, done * kFromBytes))));
  }
  for (; done < count; ++done) {
    From one{};
    __builtin_memcpy(&one, at(input, done * kFromBytes), kFromBytes);
    const auto converted = kConvert(one);
    __builtin_memcpy(to + done * kToBytes, &converted, kToBytes);
  }
}

template <class Unit>
WIGWAG_INLINE void shiftUnit(std::byte* output, std::byte* middle, const std::byte* input) {
  const auto leaving = loadWhole<Unit>(middle);
  storeWhole(middle, loadWhole<Unit>(input));
  storeWhole(output, leaving);
}

// See shiftBytes.
inline void shift(std::byte* output, std::byte* middle, const std::byte* input, std::size_t bytes) {
  std::size_t at = 0;
  for (; at + kVectorBytes <= bytes; at += kVectorBytes) {
    shiftUnit<Words>(output + at, middle + at, input + at);
  }
  for (; at < bytes; ++at) shiftUnit<std::uint8_t>(output + at, middle + at, input + at);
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

template <class Format, class Code>
consteval TypeKernels narrowKernels() {
  using Lanes = Converter<Format, Code>;
  TypeKernels kernels = floatKernels<Format>();
  kernels.toFloat32 = convert<typename Lanes::Codes, Lanes::widen>;
  kernels.fromFloat32 = convert<Floats, Lanes::narrow>;
  return kernels;
}

template <class T>
consteval TypeKernels complexKernels() {
  TypeKernels kernels = floatKernels<NativeFormat<T>>();
  kernels.product = fold<NativeFormat<T>, ComplexProduct>;
  kernels.min = kernels.max = nullptr;
  return kernels;
}

consteval TypeKernels kernelsOf(DataType type) {
  switch (type) {
    case DataType::kBool:
      return boolKernels();
    case DataType::kInt8:
      return integerKernels<std::int8_t>();
    case DataType::kUInt8:
      return integerKernels<std::uint8_t>();
    case DataType::kInt16:
      return integerKernels<std::int16_t>();
    case DataType::kUInt16:
      return integerKernels<std::uint16_t>();
    case DataType::kInt32:
      return integerKernels<std::int32_t>();
    case DataType::kUInt32:
      return integerKernels<std::uint32_t>();
    case DataType::kInt64:
      return integerKernels<std::int64_t>();
    case DataType::kUInt64:
      return integerKernels<std::uint64_t>();
    case DataType::kFloat8E4M3:
      return narrowKernels<Float8E4M3Format, std::uint8_t>();
    case DataType::kFloat8E5M2:
      return narrowKernels<Float8E5M2Format, std::uint8_t>();
    case DataType::kFloat16:
      return narrowKernels<Float16Format, std::uint16_t>();
    case DataType::kBFloat16:
      return narrowKernels<BFloat16Format, std::uint16_t>();
    case DataType::kFloat32:
      return floatKernels<NativeFormat<float>>();
    case DataType::kFloat64:
      return floatKernels<NativeFormat<double>>();
    case DataType::kComplex64:
      return complexKernels<float>();
    case DataType::kComplex128:
      return complexKernels<double>();
    case DataType::kOpaque:
      break;
  }
  return {};
}

consteval KernelTable kernelTable() {
  KernelTable table;
  table.shift = shift;
  for (int type = 0; type < kDataTypeCount; ++type) {
    table.types[type] = kernelsOf(static_cast<DataType>(type));
  }
  return table;
}

}  // namespace
}  // namespace wigwag::detail::kernels
