// What is promised of floating-point results.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "test/communicator/collectives/scenario.h"
#include "test/support/float_modes.h"

namespace wigwag::test {
namespace {

constexpr std::array kFloatTypes = {
    DataType::kFloat8E4M3, DataType::kFloat8E5M2, DataType::kFloat16,   DataType::kBFloat16,
    DataType::kFloat32,    DataType::kFloat64,    DataType::kComplex64, DataType::kComplex128};

Options reproducible() {
  Options options = testOptions();
  options.reproducible = true;
  return options;
}

// Without this, the tests that use rough values would pass in any order.
TEST(Reference, RoughValuesTellOrdersApartAndExactOnesDoNot) {
  for (const DataType type : {DataType::kFloat32, DataType::kFloat64, DataType::kComplex64}) {
    for (const Values values : {Values::kExact, Values::kRough}) {
      const ReferenceReduction sum = {type, ReduceOp::kSum, 3, values, 1};
      std::vector inputs = {sum.inputOf(0, 20), sum.inputOf(1, 20), sum.inputOf(2, 20)};
      const Bytes inRankOrder = sum.resultOf(inputs);
      std::swap(inputs[0], inputs[2]);
      EXPECT_EQ(sum.resultOf(inputs) == inRankOrder, values == Values::kExact) << nameOf(type);
    }
  }
}

// The communicator's own thread has the default mode, and each caller another.
TEST(Accuracy, BitsDoNotDependOnTheFloatModeOfAnyRank) {
  // Subnormal numbers at even positions, and at odd ones numbers whose sums must be rounded.
  const auto inputOf = [](int rank, std::size_t count) {
    std::vector<std::uint32_t> bits(count);
    for (std::size_t i = 0; i < count; ++i) {
      bits[i] = (i % 2 == 0 ? 1000 : 0x3f800000U + (rank << 23)) + patternAt(rank, i);
    }
    return bits;
  };
  const auto check = [&](Communicator& world) {
    for (const Reduction& op :
         {Reduction(), Reduction(ReduceOp::kAverage), Reduction(ReduceOp::kMax),
          Reduction::premultipliedSum(0.1), Reduction::custom<float>(std::plus<>())}) {
      for (const std::size_t count : {4, 5000}) {
        const auto floats = [&](auto& bits) {
          return Buffer(bits.data(), count, DataType::kFloat32);
        };
        const auto input = inputOf(world.rank(), count);
        auto expected = input;
        world.allreduce(floats(expected), op);
        for (std::size_t turn = 0; turn < kUnusualFloatModes.size(); ++turn) {
          const FloatMode mode =
              kUnusualFloatModes[(turn + world.rank()) % kUnusualFloatModes.size()];
          auto blocking = input;
          auto async = input;
          EXPECT_TRUE(keepsFloatMode(mode, [&] {
            world.allreduce(floats(blocking), op);
            world.allreduceAsync(floats(async), op).wait();
          })) << mode;
          EXPECT_TRUE(blocking == expected && async == expected) << nameOf(op.op()) << ", " << mode;
        }
      }
    }
  };
  for (const Placement placement : kPlacements) runRanks(3, placement, check, reproducible());
  runRanks(2, Placement::kTcp, check);
}

TEST(Accuracy, AllRanksEndWithTheSameBitsUnderEveryAlgorithm) {
  constexpr int kRanks = 7;
  std::vector<std::pair<DataType, std::vector<Bytes>>> calls;
  for (const DataType type : {DataType::kBFloat16, DataType::kFloat32, DataType::kComplex128}) {
    for (const std::size_t count : {3, 500, 20'000}) {
      const ReferenceReduction sum = {type, ReduceOp::kSum, kRanks, Values::kRough, count};
      auto& inputs = calls.emplace_back(type, kRanks).second;
      for (int rank = 0; rank < kRanks; ++rank) inputs[rank] = sum.inputOf(rank, count);
    }
  }
  const auto check = [&](Placement placement, Algorithm algorithm) {
    Options options = testOptions();
    options.algorithm = algorithm;
    auto results = calls;
    const auto reduceAll = [&](Communicator& world) {
      for (auto& [type, buffers] : results) {
        Bytes& own = buffers[world.rank()];
        world.allreduce(Buffer(own.data(), own.size() / sizeOf(type), type));
      }
    };
    runRanks(kRanks, placement, reduceAll, options);
    for (const auto& [type, buffers] : results) {
      for (const Bytes& bytes : buffers) {
        ASSERT_EQ(std::memcmp(bytes.data(), buffers[0].data(), bytes.size()), 0)
            << bytes.size() << " bytes of " << nameOf(type) << ", " << placement << ", "
            << describe(options);
      }
    }
  };
  for (const Placement placement : kPlacements) check(placement, Algorithm::kAuto);
  for (const Algorithm algorithm : allUpTo(Algorithm::kHierarchical)) {
    check(Placement::kUnevenHosts, algorithm);
  }
}

// One rank holds a number that swallows a 1, and seven hold 1, so that rounding at any step before
// the last loses some of them. In float32 the sum is exact in any order.
template <class T>
void checkRoundsOnce(Communicator& world, float large) {
  for (const std::size_t count : {8, 808, 160'008}) {
    const T one(1.0F);
    std::vector<T> input(count, one);
    for (std::size_t i = world.rank(); i < count; i += 8) input[i] = T(large);
    const auto expectAll = [&](std::span<const T> results, float value, const char* call) {
      EXPECT_EQ(std::ranges::count(results, T(value)), std::ssize(results))
          << call << " of " << count << " " << nameOf(kDataTypeOf<T>);
    };

    std::vector<T> output(count);
    world.allreduce(std::span(input), std::span(output));
    expectAll(output, large + 7, "allreduce");
    world.allreduce(std::span(input), std::span(output), ReduceOp::kAverage);
    expectAll(output, (large + 7) / 8, "average");
    world.reduce(std::span(input), std::span(output), 3);
    if (world.rank() == 3) expectAll(output, large + 7, "reduce");
    output.assign(count / 8, one);
    world.reduceScatter(std::span(input), std::span(output));
    expectAll(output, large + 7, "reduceScatter");
  }
}

TEST(Accuracy, NarrowFloatsRoundOnceOnOneHost) {
  runRanks(8, Placement::kOneHost, [](Communicator& world) {
    checkRoundsOnce<Float8E4M3>(world, 16);
    checkRoundsOnce<Float8E5M2>(world, 8);
    checkRoundsOnce<Float16>(world, 2048);
    checkRoundsOnce<BFloat16>(world, 256);
  });
}

template <class T>
void checkAverageOfLargest(Communicator& world, float largest) {
  for (const std::size_t count : {100, 200'000}) {
    const std::vector<T> mean(count, T(largest));
    std::array lists = {mean, mean, mean};
    world.allreduce(std::span(lists[0]), ReduceOp::kAverage);
    EXPECT_TRUE(lists[0] == mean) << count << " " << nameOf(kDataTypeOf<T>);
    const std::array<Buffer, 3> replicas = {std::span(lists[0]), std::span(lists[1]),
                                            std::span(lists[2])};
    world.allreduceReplicas(replicas, ReduceOp::kAverage);
    EXPECT_TRUE(lists[2] == mean) << "replicas of " << count << " " << nameOf(kDataTypeOf<T>);
  }
}

// Two roundings may cost one step, but must never go up from the largest value.
TEST(Accuracy, AnAverageOfAnyNumberOfReplicasStaysFinite) {
  runRanks(1, Placement::kOneHost, [](Communicator& world) {
    const auto check = [&]<class T>(T largest) {
      for (std::size_t length = 1; length <= 40; ++length) {
        std::vector<T> values(length, largest);
        std::vector<Buffer> replicas;
        replicas.reserve(length);
        for (T& value : values) replicas.emplace_back(std::span(&value, 1));
        world.allreduceReplicas(replicas, ReduceOp::kAverage);
        EXPECT_TRUE(values[0].bits == largest.bits || values[0].bits + 1 == largest.bits)
            << length << " " << nameOf(kDataTypeOf<T>);
      }
    };
    check(Float8E4M3(448));
    check(Float8E5M2(57'344));
    check(Float16(65'504));
  });
}

TEST(Accuracy, AnAverageOfNarrowFloatsDoesNotOverflow) {
  for (const Placement placement : kPlacements) {
    runRanks(4, placement, [&](Communicator& world) {
      SCOPED_TRACE(placement);
      checkAverageOfLargest<Float8E4M3>(world, 384);  // three quarters of 448 would round
      checkAverageOfLargest<Float8E5M2>(world, 57'344);
      checkAverageOfLargest<Float16>(world, 65'504);
    });
  }
}

// At position i, rank i % 5 holds NaN. There are 4 ranks, so every fifth position has none.
template <class T>
void checkNanWins(Communicator& world) {
  for (const std::size_t count : {5, 30'005}) {
    std::vector<T> input(count, T(static_cast<float>(world.rank() + 1)));
    for (std::size_t i = world.rank(); i < count; i += 5) {
      input[i] = T(std::numeric_limits<float>::quiet_NaN());
    }
    for (const auto& [op, number] : {std::pair{ReduceOp::kMin, 1.0F}, {ReduceOp::kMax, 4.0F}}) {
      std::vector<T> output(count);
      world.allreduce(std::span(input), std::span(output), op);
      std::size_t wrong = 0;
      for (std::size_t i = 0; i < count; ++i) {
        const auto value = static_cast<float>(output[i]);
        wrong += (i % 5 < 4 ? std::isnan(value) : value == number) ? 0 : 1;
      }
      EXPECT_EQ(wrong, 0) << nameOf(op) << " of " << count << " " << nameOf(kDataTypeOf<T>);
    }
  }
}

TEST(Accuracy, MinAndMaxGiveNanWhicheverRankHoldsIt) {
  for (const Placement placement : kPlacements) {
    runRanks(4, placement, [&](Communicator& world) {
      SCOPED_TRACE(placement);
      checkNanWins<Float8E4M3>(world);
      checkNanWins<Float8E5M2>(world);
      checkNanWins<Float16>(world);
      checkNanWins<BFloat16>(world);
      checkNanWins<float>(world);
      checkNanWins<double>(world);
    });
  }
}

TEST(Accuracy, ASumOfBoolsIsAValidBool) {
  for (const Placement placement : kPlacements) {
    runRanks(3, placement, [](Communicator& world) {
      std::array<std::uint8_t, 3> bytes = {1, 0, world.rank() == 1};
      world.allreduce(Buffer(bytes.data(), bytes.size(), DataType::kBool));
      EXPECT_EQ(bytes, (std::array<std::uint8_t, 3>{1, 0, 1}));
    });
  }
}

TEST(Reproducible, GivesTheBitsOfRankOrderAtEverySizeAndPlacement) {
  for (const int ranks : {3, 8}) {
    std::vector<Scenario> scenarios;
    const auto add = [&](Call call, DataType type, ReduceOp op, std::size_t count) {
      const std::size_t seed = scenarios.size();
      scenarios.push_back({.call = call,
                           .count = count,
                           .type = type,
                           .op = op,
                           .values = Values::kRough,
                           .root = static_cast<int>(seed % ranks),
                           .inPlace = seed % 2 == 0,
                           .seed = seed});
    };
    for (const Call call : {Call::kAllreduce, Call::kAllreduceBatch, Call::kReduce,
                            Call::kReduceScatter, Call::kReduceScatterv}) {
      for (const DataType type : kFloatTypes) {
        for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kAverage, ReduceOp::kProduct,
                                  ReduceOp::kPremultipliedSum}) {
          add(call, type, op, op == ReduceOp::kSum ? 701 : 5);
        }
      }
      const std::size_t count =
          call == Call::kAllreduce || call == Call::kReduce ? 900'001 : 90'001;
      add(call, call == Call::kReduce ? DataType::kBFloat16 : DataType::kFloat32, ReduceOp::kSum,
          count / ranks);
    }
    Options options = reproducible();
    if (ranks == 3) options.memoryLimit = 1 << 20;
    checkScenarios(scenarios, ranks, kPlacements, options);
  }
}

TEST(Reproducible, AppliesACustomReductionInRankOrder) {
  // Writing digits one after the other is associative, but not commutative.
  struct Digits {
    std::uint32_t value;
    std::uint32_t power;
    bool operator==(const Digits&) const = default;
  };
  const auto join = Reduction::custom<Digits>([](const Digits& a, const Digits& b) {
    return Digits{a.value * b.power + b.value, a.power * b.power};
  });
  for (const Placement placement : kPlacements) {
    const auto body = [&](Communicator& world) {
      for (const std::size_t count : {1, 50'000}) {
        std::vector<Digits> digits(count, {static_cast<std::uint32_t>(world.rank() + 1), 10});
        world.allreduce(std::span(digits), join);
        EXPECT_TRUE(digits == std::vector<Digits>(count, {12'345, 100'000})) << placement;
      }
    };
    runRanks(5, placement, body, reproducible());
  }
}

}  // namespace
}  // namespace wigwag::test
