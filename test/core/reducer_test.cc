#include "core/reduce/reducer.h"

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <wigwag/error.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>

#include "core/data_type.h"
#include "test/core/reference_arithmetic.h"
#include "test/support/float_modes.h"

namespace wigwag::detail {
namespace {

using test::Bytes;
using test::referenceFold;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr DataType kNarrowTypes[] = {DataType::kFloat8E4M3, DataType::kFloat8E5M2,
                                     DataType::kFloat16, DataType::kBFloat16};

template <class Enum>
std::vector<Enum> allBefore(Enum end) {
  std::vector<Enum> values;
  for (int i = 0; i < static_cast<int>(end); ++i) values.push_back(static_cast<Enum>(i));
  return values;
}

bool makesSense(DataType type, ReduceOp op) {
  if (type == DataType::kOpaque) return false;
  if (op == ReduceOp::kAverage) return type != DataType::kBool;
  if (op == ReduceOp::kMin || op == ReduceOp::kMax) return !isComplex(type);
  if (op == ReduceOp::kBitAnd || op == ReduceOp::kBitOr || op == ReduceOp::kBitXor)
    return !isFloating(type);
  return op != ReduceOp::kPremultipliedSum || isFloating(type);
}

template <class Body>
void forEachPair(const Body& body) {
  for (const DataType type : allBefore(DataType::kOpaque)) {
    for (const ReduceOp op : allBefore(ReduceOp::kPremultipliedSum)) {
      SCOPED_TRACE(fmt::format("{} of {}", nameOf(op), nameOf(type)));
      if (makesSense(type, op) && !testing::Test::HasFailure()) body(type, op);
    }
  }
}

// Random bits rarely give a zero, a NaN or two floats of like size, so those are mixed in.
std::vector<Bytes> awkwardSources(DataType type, std::size_t sourceCount, std::size_t count) {
  const std::size_t size = sizeOf(type) / (isComplex(type) ? 2 : 1);
  const std::uint64_t sign = std::uint64_t{1} << (8 * size - 1);
  const std::uint64_t infinity = size == 8                     ? 0x7ffULL << 52
                                 : size == 4                   ? 0xffULL << 23
                                 : type == DataType::kBFloat16 ? 0x7f80
                                 : size == 2                   ? 0x7c00
                                                               : 0x7c;
  const std::uint64_t edges[] = {0, 0, 1, sign - 1, infinity, infinity - 1, infinity + 1};
  std::mt19937_64 random(count);
  std::vector<Bytes> sources(sourceCount, Bytes(count * sizeOf(type)));
  for (Bytes& source : sources) {
    for (std::size_t at = 0; at < source.size(); at += size) {
      std::uint64_t bits = random();
      const std::uint64_t kind = random() % 4;
      if (kind == 0) bits = (bits & sign) | edges[bits % std::size(edges)];
      if (kind >= 2) bits = (bits & sign) | sign / 2 | bits % (sign / 64);
      if (type == DataType::kBool && kind == 1) bits = 0;
      std::memcpy(&source[at], &bits, size);
    }
  }
  return sources;
}

Bytes combined(const reduce::Reducer& reducer, const std::vector<Bytes>& sources,
               bool finishes = true) {
  std::vector<const void*> pointers;
  for (const Bytes& source : sources) pointers.push_back(source.data());
  Bytes output(sources[0].size());
  reducer.combine(output.data(), pointers, output.size() / reducer.elementSize(), finishes);
  return output;
}

template <class T>
Bytes bytesOf(const std::vector<T>& values) {
  const auto* first = reinterpret_cast<const unsigned char*>(values.data());
  return {first, first + values.size() * sizeof(T)};
}

// Every instruction set is held to the same reference, and so to the others.
class Kernels : public testing::TestWithParam<reduce::InstructionSet> {
 protected:
  void SetUp() override {
    if (GetParam() > reduce::bestInstructionSet())
      GTEST_SKIP() << "this processor lacks the instructions";
  }

  static reduce::Reducer make(DataType type, const Reduction& reduction, double contributions = 3) {
    return {type, sizeOf(type), reduction, contributions, GetParam()};
  }
};

INSTANTIATE_TEST_SUITE_P(, Kernels,
                         testing::Values(reduce::InstructionSet::kPortable,
                                         reduce::InstructionSet::kAvx2,
                                         reduce::InstructionSet::kAvx512));

TEST_P(Kernels, MatchTheReferenceForAnyNumberOfSources) {
  forEachPair([](DataType type, ReduceOp op) {
    for (const int sourceCount : {1, 2, 3, 4, 9}) {
      const auto sources = awkwardSources(type, sourceCount, 511);
      ASSERT_EQ(combined(make(type, op, sourceCount), sources),
                referenceFold(type, op, sources, sourceCount))
          << sourceCount << " sources";
    }
  });
}

TEST_P(Kernels, MatchTheReferenceByWayOfFloat32InEveryFloatMode) {
  const auto check = [](DataType type, ReduceOp op, std::size_t count) {
    const reduce::Reducer reducer = make(type, op);
    const auto sources = awkwardSources(type, 3, count);
    const Bytes expected = referenceFold(type, op, sources, 3);
    for (const test::FloatMode& mode : test::kUnusualFloatModes) {
      std::vector wide(3, Bytes(count * sizeof(float)));
      Bytes result(expected.size());
      ASSERT_TRUE(test::keepsFloatMode(mode, [&] {
        for (int i = 0; i < 3; ++i) reducer.widen(wide[i].data(), sources[i].data(), count);
        reducer.widened().narrow(result.data(), combined(reducer.widened(), wide).data(), count);
      }));
      ASSERT_EQ(result, expected) << nameOf(op) << " of " << count << " " << nameOf(type) << ", "
                                  << mode;
    }
  };
  for (const DataType type : kNarrowTypes) {
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kAverage, ReduceOp::kProduct}) {
      for (const std::size_t count : {1, 16, 2015}) check(type, op, count);
    }
  }
}

TEST_P(Kernels, GiveTheSameBitsInEveryFloatModeAndLeaveItAsItWas) {
  const auto check = [](const std::function<Bytes()>& compute) {
    const Bytes expected = compute();
    for (const test::FloatMode& mode : test::kUnusualFloatModes) {
      Bytes result;
      ASSERT_TRUE(test::keepsFloatMode(mode, [&] { result = compute(); })) << mode;
      ASSERT_EQ(result, expected) << mode;
    }
  };
  forEachPair([&](DataType type, ReduceOp op) {
    // An average divides by 3, but multiplies by the reciprocal of 4.
    for (const int sourceCount : {3, 4}) {
      const auto sources = awkwardSources(type, sourceCount, 511);
      check([&] { return combined(make(type, op, sourceCount), sources); });
    }
  });
  for (const DataType type : allBefore(DataType::kOpaque)) {
    if (!isFloating(type)) continue;
    SCOPED_TRACE(fmt::format("premultiplying {}", nameOf(type)));
    for (const double factor : {0.1, 1e-40}) {
      check([&] {
        Bytes values = awkwardSources(type, 1, 511)[0];
        make(type, Reduction::premultipliedSum(factor)).prepare(values.data(), values.data(), 511);
        return values;
      });
    }
  }
}

TEST_P(Kernels, GiveTheSameBitsForTwoSourcesInEitherOrder) {
  forEachPair([](DataType type, ReduceOp op) {
    const auto sources = awkwardSources(type, 2, 2000);
    ASSERT_EQ(combined(make(type, op), sources),
              combined(make(type, op), {sources[1], sources[0]}));
  });
}

TEST_P(Kernels, WriteExactlyTheOutputAtEveryLengthAndAlignment) {
  forEachPair([](DataType type, ReduceOp op) {
    const std::size_t size = sizeOf(type);
    const auto sources = awkwardSources(type, 2, 2304 / size);
    const Bytes expected = referenceFold(type, op, sources, 3);
    const reduce::Reducer reducer = make(type, op);
    const auto check = [&](std::size_t bytes, std::size_t shift) {
      // Each source ends with its allocation, where AddressSanitizer sees a read too far.
      Bytes first(shift + 1 + bytes);
      Bytes second(65 - shift + bytes);
      const void* pointers[] = {std::memcpy(first.data() + shift + 1, sources[0].data(), bytes),
                                std::memcpy(second.data() + 65 - shift, sources[1].data(), bytes)};
      Bytes output(shift + bytes + 64, 0xa5);
      Bytes wanted = output;
      std::memcpy(&wanted[shift], expected.data(), bytes);
      reducer.combine(&output[shift], pointers, bytes / size, true);
      ASSERT_EQ(output, wanted) << bytes << " bytes, shifted by " << shift;

      Bytes wantedSecond = second;
      std::memcpy(wantedSecond.data() + 65 - shift, expected.data(), bytes);
      std::ranges::fill(output, 0xa5);
      reducer.combine(&output[shift], pointers, bytes / size, true, second.data() + 65 - shift);
      ASSERT_TRUE(output == wanted && second == wantedSecond)
          << bytes << " bytes to two outputs, " << shift;
    };
    for (std::size_t bytes = 0; bytes <= 144; bytes += size) check(bytes, bytes / size % 64);
    for (std::size_t shift = 0; shift < 64; ++shift) check(2304 - shift / 4 * size, shift);
  });
}

TEST_P(Kernels, ShiftExactlyTheBytesAtEveryLength) {
  for (std::size_t bytes = 0; bytes <= 200; ++bytes) {
    std::vector<Bytes> buffers = awkwardSources(DataType::kUInt8, 3, bytes + 8);
    std::vector<Bytes> wanted = buffers;
    std::memcpy(&wanted[0][1], &buffers[1][2], bytes);
    std::memcpy(&wanted[1][2], &buffers[2][3], bytes);
    const auto at = [&](int i) { return reinterpret_cast<std::byte*>(&buffers[i][i + 1]); };
    reduce::shiftBytes(at(0), at(1), at(2), bytes, GetParam());
    ASSERT_EQ(buffers, wanted) << bytes << " bytes";
  }
}

TEST_P(Kernels, LetAnySourceBeTheOutput) {
  forEachPair([](DataType type, ReduceOp op) {
    for (const std::size_t sourceCount : {1, 2, 3}) {
      const std::size_t count = 2111 / sizeOf(type);
      const auto original = awkwardSources(type, sourceCount, count);
      const Bytes expected = combined(make(type, op), original);
      for (std::size_t target = 0; target < sourceCount; ++target) {
        auto sources = original;
        std::vector<const void*> pointers;
        for (const Bytes& source : sources) pointers.push_back(source.data());
        make(type, op).combine(sources[target].data(), pointers, count, true);
        ASSERT_EQ(sources[target], expected) << "source " << target << " of " << sourceCount;
      }
    }
  });
}

TEST_P(Kernels, DivideAnAverageOnlyWhenItFinishes) {
  for (const DataType type : allBefore(DataType::kOpaque)) {
    if (type == DataType::kBool) continue;
    SCOPED_TRACE(nameOf(type));
    const auto sources = awkwardSources(type, 2, 300);
    for (const int ranks : {1, 7, 64, 200, 4096, 70001}) {
      const reduce::Reducer reducer = make(type, ReduceOp::kAverage, ranks);
      ASSERT_EQ(combined(reducer, sources, false), referenceFold(type, ReduceOp::kSum, sources, 1));
      ASSERT_EQ(combined(reducer, sources),
                referenceFold(type, ReduceOp::kAverage, sources, ranks));
    }
  }
}

TEST_P(Kernels, RoundEachPremultipliedInputAndThenOnlyAdd) {
  const auto nanWithPayload = std::bit_cast<double>(~std::uint64_t{0});
  for (const DataType type : allBefore(DataType::kOpaque)) {
    if (!isFloating(type)) continue;
    SCOPED_TRACE(nameOf(type));
    const auto sources = awkwardSources(type, 2, 301);
    for (const double factor : {0.1, -3.0, 0.0, nanWithPayload}) {
      const reduce::Reducer reducer = make(type, Reduction::premultipliedSum(factor));
      ASSERT_TRUE(reducer.needsPreparing());
      Bytes scaled = sources[0];
      reducer.prepare(scaled.data(), scaled.data(), 301);
      ASSERT_EQ(scaled, referenceFold(type, ReduceOp::kPremultipliedSum, {sources[0]}, factor));
      ASSERT_EQ(combined(reducer, sources), referenceFold(type, ReduceOp::kSum, sources, 1));
    }
  }
}

TEST_P(Kernels, ReadAndRoundEveryNarrowFloat) {
  for (const DataType type : kNarrowTypes) {
    SCOPED_TRACE(nameOf(type));
    // All pairs of 8-bit codes. Every 16-bit code, with a neighbour that makes half the sums ties.
    std::vector<Bytes> sources(2);
    for (unsigned i = 0; i < 65536; ++i) {
      sources[0].push_back(i % 256);
      sources[1].push_back(sizeOf(type) == 1 ? i / 256 : (i + i / 2) % 256);
      if (sizeOf(type) == 2) {
        for (Bytes& source : sources) source.push_back(i / 256);
      }
    }
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kProduct}) {
      ASSERT_TRUE(combined(make(type, op), sources) == referenceFold(type, op, sources, 1));
    }
  }
}

TEST_P(Kernels, AccumulateBFloat16InFloat32) {
  // 256 + 1 rounds back to 256, so rounding after each source would never move.
  std::vector<Bytes> sources(5, bytesOf<BFloat16>({BFloat16(1.0F)}));
  sources[0] = bytesOf<BFloat16>({BFloat16(256.0F)});
  EXPECT_EQ(combined(make(DataType::kBFloat16, ReduceOp::kSum), sources),
            bytesOf<BFloat16>({BFloat16(260.0F)}));
}

TEST_P(Kernels, GiveNanForMinAndMaxWhicheverSourceHoldsIt) {
  const Bytes nan = bytesOf<float>({std::numeric_limits<float>::quiet_NaN()});
  for (const ReduceOp op : {ReduceOp::kMin, ReduceOp::kMax}) {
    for (std::size_t holder = 0; holder < 4; ++holder) {
      std::vector<Bytes> sources;
      for (const float value : {1.0F, 2.0F, 3.0F, 4.0F}) sources.push_back(bytesOf<float>({value}));
      sources[holder] = nan;
      EXPECT_EQ(combined(make(DataType::kFloat32, op), sources), nan);
    }
  }
}

template <class Narrow>
void checkConversions() {
  constexpr DataType kType = kDataTypeOf<Narrow>;
  SCOPED_TRACE(nameOf(kType));
  constexpr std::uint32_t kSign = 1U << (8 * sizeof(Narrow) - 1);
  for (std::uint32_t code = 0; code < 2 * kSign; ++code) {
    const auto value =
        static_cast<float>(std::bit_cast<Narrow>(static_cast<decltype(Narrow::bits)>(code)));
    const float expected = test::decodeNarrow(kType, code);
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(value)
                                     : std::bit_cast<int>(value) == std::bit_cast<int>(expected))
        << code;
    if (code % kSign > test::largestCode(kType)) continue;
    ASSERT_EQ(Narrow(value).bits, code);
    // Rounding changes only at the midpoint between two codes, so try that and its neighbours.
    const bool last = code % kSign == test::largestCode(kType);
    const float step = last ? value - test::decodeNarrow(kType, code - 1)
                            : test::decodeNarrow(kType, code + 1) - value;
    const auto tie = std::bit_cast<std::uint32_t>(value + step / 2);
    for (const std::uint32_t bits : {tie - 1, tie, tie + 1}) {
      const auto near = std::bit_cast<float>(bits);
      ASSERT_EQ(Narrow(near).bits, test::encodeNarrow(kType, near)) << std::hex << bits;
    }
  }
  for (const std::uint32_t bits : {1U, 0x7f7fffffU, 0x7f800000U, 0xff800000U, 0x7f800001U, ~0U}) {
    const auto extreme = std::bit_cast<float>(bits);
    EXPECT_EQ(Narrow(extreme).bits, test::encodeNarrow(kType, extreme)) << std::hex << bits;
  }
}

TEST(NarrowFloat, ConvertsEveryCodeAndRoundsTiesToEven) {
  checkConversions<Float8E4M3>();
  checkConversions<Float8E5M2>();
  checkConversions<Float16>();
  checkConversions<BFloat16>();
}

template <class Narrow>
void checkConversionsInEveryFloatMode() {
  // Every exponent, with fractions on both sides of the ties, and every code of the narrow type.
  const auto convert = [] {
    std::vector<std::uint32_t> results;
    for (std::uint32_t code = 0; code < 0x10000; code += code < 0x200 ? 1 : 7) {
      results.push_back(Narrow(std::bit_cast<float>(code * 0x10001)).bits);
      const auto narrow = std::bit_cast<Narrow>(static_cast<decltype(Narrow::bits)>(code));
      results.push_back(std::bit_cast<std::uint32_t>(static_cast<float>(narrow)));
    }
    return results;
  };
  const auto expected = convert();
  for (const test::FloatMode& mode : test::kUnusualFloatModes) {
    std::vector<std::uint32_t> results;
    EXPECT_TRUE(test::keepsFloatMode(mode, [&] { results = convert(); })) << mode;
    EXPECT_EQ(results, expected) << mode;
  }
}

TEST(NarrowFloat, ConvertsAlikeInEveryFloatModeAndLeavesItAsItWas) {
  checkConversionsInEveryFloatMode<Float8E4M3>();
  checkConversionsInEveryFloatMode<Float8E5M2>();
  checkConversionsInEveryFloatMode<Float16>();
  checkConversionsInEveryFloatMode<BFloat16>();
}

TEST(NarrowFloat, OverflowsAsTorchDoes) {
  EXPECT_EQ(static_cast<float>(Float8E4M3(1000.0F)), 448.0F);
  EXPECT_EQ(static_cast<float>(Float8E5M2(61439.0F)), 57344.0F);
  EXPECT_EQ(static_cast<float>(Float8E5M2(61440.0F)), INFINITY);
  EXPECT_EQ(static_cast<float>(Float16(65519.0F)), 65504.0F);
  EXPECT_EQ(static_cast<float>(Float16(-65520.0F)), -INFINITY);
}

auto refusesWith(std::string_view one, std::string_view other) {
  return ThrowsMessage<ArgumentError>(
      AllOf(HasSubstr(std::string(one)), HasSubstr(std::string(other))));
}

std::function<void()> making(DataType type, std::size_t size, const Reduction& reduction) {
  return [=] { static_cast<void>(reduce::Reducer(type, size, reduction, 2)); };
}

TEST(Reducer, RefusesASenselessPairByName) {
  for (int i = 0; i <= static_cast<int>(DataType::kOpaque); ++i) {
    const auto type = static_cast<DataType>(i);
    for (const ReduceOp op : allBefore(ReduceOp::kCustom)) {
      if (makesSense(type, op)) continue;
      EXPECT_THAT(making(type, sizeOf(type), op), refusesWith(nameOf(op), nameOf(type)));
    }
  }
}

TEST(Reducer, RefusesValuesOutOfRangeAndWrongSizes) {
  EXPECT_THAT(making(static_cast<DataType>(99), 1, {}), refusesWith("99", "DataType"));
  EXPECT_THAT(making(DataType::kInt8, 1, static_cast<ReduceOp>(77)), refusesWith("77", "ReduceOp"));
  EXPECT_THAT(making(DataType::kFloat32, 8, {}), refusesWith("float32", "not 8"));
}

TEST(CustomReduction, IsRefusedWithoutAFunctionOrForTheWrongSize) {
  const auto ofInts = Reduction::custom<int>(std::plus<>());
  const auto ofAnything = Reduction::custom([](void*, const void*, std::size_t) {});
  EXPECT_THAT(making(DataType::kInt8, 1, ReduceOp::kCustom), refusesWith("custom", "no function"));
  EXPECT_THAT(making(DataType::kInt8, 1, Reduction::custom(nullptr)),
              refusesWith("custom", "no function"));
  EXPECT_THAT(making(DataType::kFloat64, 8, ofInts), refusesWith("4 bytes", "float64"));
  EXPECT_THAT(making(DataType::kOpaque, 257, ofAnything), refusesWith("256", "257"));
  EXPECT_THAT(making(DataType::kOpaque, 0, ofAnything), refusesWith("1 to 256", "have 0"));
}

TEST(CustomReduction, RunsInTheDefaultFloatModeAndLeavesTheThreadsAsItWas) {
  const auto sources = awkwardSources(DataType::kFloat64, 3, 511);
  const auto reduction = Reduction::custom<double>(
      [](double a, double b) { return static_cast<double>(a / 3.0L) + b; });
  const auto throwing =
      Reduction::custom<double>([](double, double) -> double { throw Error(""); });
  const auto run = [&](const Reduction& op) {
    return combined(reduce::Reducer(DataType::kFloat64, 8, op, 3), sources);
  };
  const Bytes expected = run(reduction);
  for (const test::FloatMode& mode : test::kUnusualFloatModes) {
    Bytes result;
    EXPECT_TRUE(test::keepsFloatMode(mode, [&] { result = run(reduction); })) << mode;
    EXPECT_EQ(result, expected) << mode;
    const auto fail = [&] { EXPECT_THROW(run(throwing), Error); };
    EXPECT_TRUE(test::keepsFloatMode(mode, fail)) << mode;
  }
}

TEST(CustomReduction, FoldsInOrderThroughAlignedPointersWhateverTheOutputIs) {
  for (const auto& [elementSize, alignment] : {std::pair{3U, 1U}, {24U, 8U}, {256U, 256U}}) {
    const std::size_t size = elementSize;
    const std::size_t count = 20000 / size;
    const Reduction reduction = Reduction::custom(
        [&, aligned = alignment](void* accumulator, const void* next, std::size_t elements) {
          ASSERT_EQ(reinterpret_cast<std::uintptr_t>(accumulator) % aligned, 0U);
          ASSERT_EQ(reinterpret_cast<std::uintptr_t>(next) % aligned, 0U);
          auto* const result = static_cast<unsigned char*>(accumulator);
          for (std::size_t i = 0; i < elements * size; ++i) {
            result[i] = 3 * result[i] + static_cast<const unsigned char*>(next)[i];
          }
        });
    const reduce::Reducer reducer(DataType::kOpaque, size, reduction, 3);
    const auto original = awkwardSources(DataType::kUInt8, 3, count * size);
    Bytes expected(count * size);
    for (std::size_t i = 0; i < expected.size(); ++i) {
      expected[i] = 9 * original[0][i] + 3 * original[1][i] + original[2][i];
    }
    for (const std::size_t shift : {0, 1, 8}) {
      for (std::size_t target = 0; target < 4; ++target) {
        alignas(256) static unsigned char buffers[4][80 * 256];
        const void* pointers[3];
        for (int i = 0; i < 3; ++i) {
          pointers[i] = std::memcpy(buffers[i] + shift, original[i].data(), count * size);
        }
        unsigned char* const output = buffers[target] + shift;
        reducer.combine(output, pointers, count, true);
        ASSERT_TRUE(Bytes(output, output + count * size) == expected) << size << " " << target;
      }
    }
  }
}

}  // namespace
}  // namespace wigwag::detail
