#include "benchmarks/pattern.h"

#include <algorithm>
#include <cmath>
#include <complex>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

namespace wigwag::bench {
namespace {

// The values repeat, so that filling is a memcpy and checking a memcmp. The period is a prime, so
// that no chunk or segment size is a multiple of it.
constexpr std::size_t kPeriod = 4099;

using Number = std::complex<double>;

struct Format {
  int digits;       // of the significand, or of an integer's magnitude
  int minExponent;  // 2^minExponent is the least normal number
  int maxExponent;  // 2^maxExponent is finite
  bool isFloat() const { return maxExponent > 0; }
};

Format formatOf(DataType type) {
  switch (type) {
    case DataType::kFloat8E4M3:
      return {4, -6, 8};
    case DataType::kFloat8E5M2:
      return {3, -14, 15};
    case DataType::kFloat16:
      return {11, -14, 15};
    case DataType::kBFloat16:
      return {8, -126, 127};
    case DataType::kFloat32:
    case DataType::kComplex64:
      return {24, -126, 127};
    case DataType::kFloat64:
    case DataType::kComplex128:
      return {53, -1022, 1023};
    default:
      return {static_cast<int>(8 * sizeOf(type)) - 1, 0, 0};
  }
}

// Whole numbers up to 2^bits serve as values and as sums.
int bitsOf(Format format) { return std::min(format.digits - (format.isFloat() ? 0 : 1), 14); }

// Calls `visit` with a value of the C++ type that has the layout of `type`.
template <class Visit>
auto withType(DataType type, Visit visit) {
  switch (type) {
    case DataType::kFloat8E4M3:
      return visit(Float8E4M3{});
    case DataType::kFloat8E5M2:
      return visit(Float8E5M2{});
    case DataType::kFloat16:
      return visit(Float16{});
    case DataType::kBFloat16:
      return visit(BFloat16{});
    case DataType::kFloat32:
      return visit(float{});
    case DataType::kFloat64:
      return visit(double{});
    case DataType::kComplex64:
      return visit(std::complex<float>{});
    case DataType::kComplex128:
      return visit(std::complex<double>{});
    case DataType::kBool:
      return visit(bool{});
    default:  // the values are never negative, so the sign does not matter
      if (sizeOf(type) == 1) return visit(std::uint8_t{});
      if (sizeOf(type) == 2) return visit(std::uint16_t{});
      return sizeOf(type) == 4 ? visit(std::uint32_t{}) : visit(std::uint64_t{});
  }
}

template <class T>
constexpr bool kIsComplex = requires(T value) { value.imag(); };

void encode(DataType type, Number number, std::byte* element) {
  withType(type, [&]<class T>(T value) {
    if constexpr (kIsComplex<T>) {
      value = T(number);
    } else if constexpr (std::is_arithmetic_v<T>) {
      value = static_cast<T>(number.real());
    } else {
      value = T(static_cast<float>(number.real()));
    }
    std::memcpy(element, &value, sizeof value);
  });
}

Number decode(DataType type, const std::byte* element) {
  return withType(type, [&]<class T>(T value) {
    std::memcpy(&value, element, sizeof value);
    if constexpr (kIsComplex<T>) {
      return Number(value);
    } else if constexpr (std::is_arithmetic_v<T>) {
      return Number(static_cast<double>(value));
    } else {
      return Number(static_cast<float>(value));
    }
  });
}

std::uint64_t scramble(std::uint64_t a, std::uint64_t b) {
  std::uint64_t x = (a << 32) + b + 1;
  for (int i = 0; i < 3; ++i) {
    x *= 0x9e3779b97f4a7c15;
    x ^= x >> 29;
  }
  return x;
}

// One rank's contribution at one position.
Number valueOf(DataType type, ReduceOp op, int ranks, int rank, std::size_t position) {
  const Format format = formatOf(type);
  const std::uint64_t random = scramble(rank + 1, position);
  const std::uint64_t limit = std::uint64_t{1} << bitsOf(format);
  // Where only some ranks can hold a telling value, they take turns.
  const std::uint64_t turn = (rank + scramble(0, position) % ranks) % ranks;
  const bool isComplex = type == DataType::kComplex64 || type == DataType::kComplex128;

  if (type == DataType::kBool) {
    const bool neutral =
        op == ReduceOp::kProduct || op == ReduceOp::kMin || op == ReduceOp::kBitAnd;
    return (turn == 0 ? random % 2 == 0 : neutral) ? 1 : 0;
  }
  if (op == ReduceOp::kProduct) {
    if (!format.isFloat()) return turn < 2 ? 2.0 + static_cast<double>(random % 9) : 1.0;
    // 2 and 1/2 cancel, so the product of a product is 1 or -1 again.
    const double size = ranks == 1 || turn > 1 ? 1 : turn == 0 ? 2 : 0.5;
    const double value = random % 2 == 0 ? size : -size;
    return isComplex && random % 3 == 0 ? Number(0, value) : value;
  }
  if (op == ReduceOp::kSum || op == ReduceOp::kAverage) {
    const std::uint64_t holders = std::min<std::uint64_t>(ranks, limit / 2);
    if (turn >= holders) return 0;
    // Sums start at the bottom of the range, which leaves the most room to grow.
    const double scale = op == ReduceOp::kSum ? std::ldexp(1.0, format.minExponent) : 1;
    const auto pick = [&](std::uint64_t bits) {
      return scale * static_cast<double>(1 + bits % (limit / holders));
    };
    return {pick(random), isComplex ? pick(random >> 32) : 0};
  }
  return static_cast<double>(1 + random % (limit - 1));
}

Number combine(ReduceOp op, Number a, Number b) {
  const auto bits = [](Number number) { return static_cast<std::uint64_t>(number.real()); };
  switch (op) {
    case ReduceOp::kProduct:
      return a * b;
    case ReduceOp::kMin:
      return std::min(a.real(), b.real());
    case ReduceOp::kMax:
      return std::max(a.real(), b.real());
    case ReduceOp::kBitAnd:
      return static_cast<double>(bits(a) & bits(b));
    case ReduceOp::kBitOr:
      return static_cast<double>(bits(a) | bits(b));
    case ReduceOp::kBitXor:
      return static_cast<double>(bits(a) ^ bits(b));
    default:
      return a + b;
  }
}

Number reducedValueOf(DataType type, ReduceOp op, int ranks, std::size_t position) {
  Number result = valueOf(type, op, ranks, 0, position);
  for (int rank = 1; rank < ranks; ++rank) {
    result = combine(op, result, valueOf(type, op, ranks, rank, position));
  }
  return op == ReduceOp::kAverage ? result / static_cast<double>(ranks) : result;
}

}  // namespace

Pattern::Pattern(DataType type, ReduceOp op, int ranks) : type_(type), op_(op), ranks_(ranks) {}

const std::vector<std::byte>& Pattern::periodOf(int source) {
  auto& period = periods_[source];
  if (period.empty()) {
    period.resize(kPeriod * sizeOf(type_));
    for (std::size_t i = 0; i < kPeriod; ++i) {
      const Number value = source == kReduced ? reducedValueOf(type_, op_, ranks_, i)
                                              : valueOf(type_, op_, ranks_, source, i);
      encode(type_, value, &period[i * sizeOf(type_)]);
    }
  }
  return period;
}

void Pattern::write(std::byte* data, std::size_t count, int source, std::size_t position) {
  const auto& period = periodOf(source);
  const std::size_t size = sizeOf(type_);
  for (std::size_t done = 0; done < count;) {
    const std::size_t phase = (position + done) % kPeriod;
    const std::size_t run = std::min(count - done, kPeriod - phase);
    std::memcpy(data + done * size, &period[phase * size], run * size);
    done += run;
  }
}

std::size_t Pattern::countWrong(const std::byte* data, std::size_t count, int source,
                                std::size_t position) {
  const auto& period = periodOf(source);
  const std::size_t size = sizeOf(type_);
  std::size_t wrong = 0;
  for (std::size_t done = 0; done < count;) {
    const std::size_t phase = (position + done) % kPeriod;
    const std::size_t run = std::min(count - done, kPeriod - phase);
    const std::byte* actual = data + done * size;
    const std::byte* expected = &period[phase * size];
    if (std::memcmp(actual, expected, run * size) != 0) {
      for (std::size_t at = 0; at < run * size; at += size) {
        const bool isRight = std::memcmp(actual + at, expected + at, size) == 0 ||
                             (source == kReduced && isCloseEnough(actual + at, expected + at));
        wrong += isRight ? 0 : 1;
      }
    }
    done += run;
  }
  return wrong;
}

// Zero may have either sign. Only an average is inexact: a library may divide each contribution, or
// the sum.
bool Pattern::isCloseEnough(const std::byte* actual, const std::byte* expected) const {
  const Format format = formatOf(type_);
  if (!format.isFloat()) return false;
  const double tolerance =
      op_ == ReduceOp::kAverage ? std::min(0.125, std::ldexp(ranks_, -format.digits)) : 0;
  const Number right = decode(type_, expected);
  return std::abs(decode(type_, actual) - right) <= tolerance * std::abs(right);
}

std::size_t Pattern::safeRepeats() const {
  const Format format = formatOf(type_);
  if (format.isFloat() && ranks_ > 1) {
    if (op_ == ReduceOp::kSum) {
      // Each allreduce after the first multiplies every element by the number of ranks.
      const int room = format.maxExponent - format.minExponent - bitsOf(format);
      return 1 + static_cast<std::size_t>(room / std::log2(ranks_));
    }
    // A root that keeps its result doubles or halves it each time.
    if (op_ == ReduceOp::kProduct) return static_cast<std::size_t>(-format.minExponent) - 2;
  }
  return std::numeric_limits<std::size_t>::max();
}

}  // namespace wigwag::bench
