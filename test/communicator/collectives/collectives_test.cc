// Every collective against the reference, on every placement.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <atomic>
#include <cstring>
#include <sstream>

#include "core/wait.h"
#include "test/communicator/collectives/scenario.h"

namespace wigwag::test {
namespace {

using testing::ElementsAre;
using testing::EndsWith;

// Gives each scenario its own seed, and moves the root round the ranks.
void add(std::vector<Scenario>& scenarios, Scenario scenario, int ranks) {
  scenario.seed = scenarios.size() + 1;
  scenario.root = static_cast<int>((scenario.seed + scenario.seed / ranks) % ranks);
  scenarios.push_back(scenario);
}

// Every call at about `bytes` in the larger buffer. `variant` picks the rest.
void addEveryCall(std::vector<Scenario>& scenarios, std::size_t bytes, int ranks, int variant) {
  constexpr std::array kTypes = {DataType::kUInt8, DataType::kInt32, DataType::kOpaque,
                                 DataType::kInt16, DataType::kUInt64};
  for (const Call call : allUpTo(Call::kAlltoallv)) {
    const int choice = variant + static_cast<int>(call);
    const DataType type = kTypes[choice % kTypes.size()];
    const bool isWhole =
        call == Call::kAllreduce || call == Call::kReduce || call == Call::kBroadcast;
    const std::size_t count = bytes / elementSizeOf(type) / (isWhole ? 1 : std::max(ranks, 3));
    add(scenarios,
        {.call = call,
         .count = count + 1,
         .type = type,
         .op = type == DataType::kOpaque ? ReduceOp::kCustom : ReduceOp::kSum,
         .inPlace = choice % 2 == 0,
         .async = choice % 7 < 2,
         .misaligned = choice % 3 == 0},
        ranks);
  }
}

Options withSmallMemory() {
  Options options = testOptions();
  options.memoryLimit = 1 << 20;
  return options;
}

class Ranks : public testing::TestWithParam<int> {};

TEST_P(Ranks, EveryCallIsRightInEveryForm) {
  const int ranks = GetParam();
  std::vector<Scenario> scenarios;
  for (const Call call : allUpTo(Call::kBarrier)) {
    for (const std::size_t count : {0, 1, 5, 1001}) {
      for (const bool inPlace : {false, true}) {
        for (const bool async : {false, true}) {
          const bool misaligned = scenarios.size() % 3 == 0;
          add(scenarios,
              {.call = call,
               .count = count,
               .inPlace = inPlace,
               .async = async,
               .misaligned = misaligned},
              ranks);
        }
      }
    }
  }
  checkScenarios(scenarios, ranks);
}

INSTANTIATE_TEST_SUITE_P(Collectives, Ranks, testing::Range(1, WIGWAG_SANITIZED ? 5 : 9),
                         testing::PrintToStringParamName());

TEST(Collectives, EveryRootIsServed) {
  constexpr int kRanks = 5;
  std::vector<Scenario> scenarios;
  for (const Call call : {Call::kReduce, Call::kBroadcast, Call::kGather, Call::kGatherv,
                          Call::kScatter, Call::kScatterv}) {
    for (int root = 0; root < kRanks; ++root) {
      for (const std::size_t count : {3, 20'001}) {
        scenarios.push_back({.call = call, .count = count, .root = root, .seed = scenarios.size()});
      }
    }
  }
  checkScenarios(scenarios, kRanks);
}

// Algorithms change at sizes that are powers of two, or such sizes less a header, or a little over.
TEST(Collectives, AreRightOnBothSidesOfEverySmallSize) {
  for (int ranks = 2; ranks <= (WIGWAG_SANITIZED ? 2 : 3); ++ranks) {
    std::vector<Scenario> scenarios;
    for (const Call call : {Call::kAllreduce, Call::kReduce, Call::kReduceScatter, Call::kBroadcast,
                            Call::kAllgather, Call::kGather, Call::kScatter, Call::kAlltoall}) {
      std::vector<std::size_t> counts;
      for (std::size_t count = 0; count <= 130; ++count) counts.push_back(count);
      for (std::size_t power = 256; power <= 64 << 10; power *= 2) {
        counts.insert(counts.end(), {power - 64, power - 1, power, power + 1});
      }
      for (const std::size_t count : counts) {
        add(scenarios,
            {.call = call, .count = count, .type = DataType::kUInt8, .inPlace = count % 3 == 0},
            ranks);
      }
    }
    checkScenarios(scenarios, ranks);
  }
}

TEST(Collectives, AreRightWhenCutIntoSlices) {
  int variant = 0;
  for (const auto& [ranks, kibibytes] :
       {std::pair{2, 256}, {2, 1024}, {2, 5000}, {3, 128}, {3, 700}, {4, 2048}, {7, 300}}) {
    if (WIGWAG_SANITIZED && kibibytes > 1024) continue;
    std::vector<Scenario> scenarios;
    addEveryCall(scenarios, kibibytes * std::size_t{1024}, ranks, ++variant);
    checkScenarios(scenarios, ranks);
  }
}

TEST(Collectives, AreRightWithBuffersLargerThanTheMemoryLimit) {
  int variant = 0;
  for (const auto& [ranks, kibibytes] : {std::pair{2, 2500}, {5, 1100}, {8, 100}}) {
    if (WIGWAG_SANITIZED && ranks == 5) continue;
    std::vector<Scenario> scenarios;
    addEveryCall(scenarios, kibibytes * std::size_t{1024}, ranks, ++variant);
    checkScenarios(scenarios, ranks, kPlacements, withSmallMemory());
  }
}

TEST(Collectives, AreRightUnderEveryAlgorithm) {
  constexpr int kRanks = 6;
  std::vector<Scenario> scenarios;
  addEveryCall(scenarios, 0, kRanks, 0);
  addEveryCall(scenarios, 100'000, kRanks, 1);
  for (const Algorithm algorithm : allUpTo(Algorithm::kHierarchical)) {
    Options options = withSmallMemory();
    options.algorithm = algorithm;
    checkScenarios(scenarios, kRanks, std::array{Placement::kUnevenHosts}, options);
  }
}

TEST(Collectives, ReduceEveryTypeWithEveryOperation) {
  constexpr int kRanks = 3;
  std::vector<Scenario> scenarios;
  for (const DataType type : allUpTo(DataType::kOpaque)) {
    for (const ReduceOp op : allUpTo(ReduceOp::kCustom)) {
      if (!makesSense(type, op)) continue;
      for (const Call call : allUpTo(Call::kReduceScatterv)) {
        const std::size_t turn = scenarios.size() / 6 + scenarios.size();
        add(scenarios,
            {.call = call,
             .count = turn % 5 == 0 ? 4001U : 67U,
             .type = type,
             .op = op,
             .inPlace = turn % 2 == 0,
             .misaligned = turn % 3 == 0},
            kRanks);
      }
    }
  }
  checkScenarios(scenarios, kRanks);
}

// These two change their inputs or their result, which must happen once however a call is cut up.
TEST(Collectives, ScaleOnceWhenCutIntoSlices) {
  for (const int ranks : {1, 2, 4}) {
    std::vector<Scenario> scenarios;
    for (const ReduceOp op : {ReduceOp::kAverage, ReduceOp::kPremultipliedSum}) {
      for (const Call call : allUpTo(Call::kReduceScatterv)) {
        const bool isWhole = call == Call::kAllreduce || call == Call::kReduce;
        const bool inPlace = (static_cast<int>(call) + ranks / 2) % 2 == 0;
        add(scenarios,
            {.call = call,
             .count = isWhole ? 150'001U : 40'001U,
             .type = DataType::kFloat64,
             .op = op,
             .inPlace = inPlace},
            ranks);
      }
    }
    checkScenarios(scenarios, ranks, kPlacements, withSmallMemory());
  }
}

TEST(Collectives, SixtyFourRanksAreRight) {
  constexpr int kRanks = 64;
  std::vector<Scenario> scenarios;
  addEveryCall(scenarios, 0, kRanks, 0);
  addEveryCall(scenarios, 50'000, kRanks, 1);
  add(scenarios, {.call = Call::kBarrier}, kRanks);
  checkScenarios(scenarios, kRanks, std::array{Placement::kOneHost});
}

// What rank 0 logs of the schedules that it runs.
std::vector<std::string> loggedSchedules(Algorithm algorithm,
                                         const std::function<void(Communicator&)>& body) {
  Options options = testOptions();
  options.algorithm = algorithm;
  options.log = LogLevel::kDebug;
  testing::internal::CaptureStderr();
  runRanks(4, Placement::kTcp, body, options);
  std::istringstream log(testing::internal::GetCapturedStderr());
  std::vector<std::string> lines;
  for (std::string line; std::getline(log, line);) {
    if (testing::Value(line, testing::ContainsRegex("rank 0: .* uses "))) lines.push_back(line);
  }
  return lines;
}

TEST(Collectives, TheLogSaysWhatWasChosenOrForced) {
  const auto smallThenLarge = [](Communicator& world) {
    std::vector<float> values(1 << 20);
    world.allreduce(std::span(values).first(1));
    world.allreduce(std::span(values));
  };
  EXPECT_THAT(loggedSchedules(Algorithm::kAuto, smallThenLarge),
              ElementsAre(EndsWith("uses recursive_doubling"), EndsWith("uses ring")));
  EXPECT_THAT(loggedSchedules(Algorithm::kBcube, smallThenLarge),
              ElementsAre(EndsWith("uses bcube"), EndsWith("uses bcube")));
}

TEST(Collectives, ABatchOfSmallBuffersIsOneOperation) {
  const auto reduceBatch = [](Communicator& world) {
    std::vector<float> values(1000);
    std::vector<Buffer> batch;
    for (std::size_t i = 0; i < 100; ++i) batch.emplace_back(std::span(values).subspan(10 * i, 7));
    world.allreduceBatch(batch);
  };
  EXPECT_EQ(loggedSchedules(Algorithm::kAuto, reduceBatch).size(), 1);
}

class Placed : public testing::TestWithParam<Placement> {};

TEST_P(Placed, NoRankLeavesABarrierBeforeAllHaveCome) {
  constexpr int kRanks = 5;
  std::atomic<int> arrivals = 0;
  runRanks(kRanks, GetParam(), [&](Communicator& world) {
    for (int round = 0; round < 2 * kRanks; ++round) {
      // Each rank in turn comes last.
      if (world.rank() == round % kRanks)
        detail::waitUntil([&] { return arrivals >= (round + 1) * kRanks - 1; });
      ++arrivals;
      if (round < kRanks) {
        world.barrier();
      } else {
        world.barrierAsync().wait();
      }
      EXPECT_GE(arrivals, (round + 1) * kRanks);
    }
  });
}

TEST_P(Placed, CallsInFlightRunInOrderWithBlockingOnes) {
  runRanks(3, GetParam(), [](Communicator& world) {
    // Each call works on the result of the one before.
    for (const std::size_t count : {3, 100'000}) {
      auto values = patternOf<std::int32_t>(world.rank(), count);
      std::vector<std::int32_t> gathered(3 * count);
      std::vector<Request> requests;
      for (int i = 0; i < 5; ++i) requests.push_back(world.allreduceAsync(std::span(values)));
      requests.push_back(world.allgatherAsync(std::span(values), std::span(gathered)));
      world.allreduce(std::span(gathered));

      for (const Request& request : requests) request.wait();
      std::vector<std::int32_t> expected;
      for (int rank = 0; rank < 3; ++rank) {
        for (const int sum : sumOfPatterns<int>(3, count)) expected.push_back(sum * 81 * 3);
      }
      EXPECT_EQ(gathered, expected);
    }
  });
}

TEST_P(Placed, RanksMayDifferInBlockingAndInPlace) {
  runRanks(4, GetParam(), [](Communicator& world) {
    for (const std::size_t count : {1, 3000, 300'000}) {
      auto input = patternOf<int>(world.rank(), count);
      std::vector<int> separate(count);
      auto& output = world.rank() % 2 == 0 ? input : separate;
      if (world.rank() < 2) {
        world.allreduce(std::span(input), std::span(output));
      } else {
        world.allreduceAsync(std::span(input), std::span(output)).wait();
      }
      EXPECT_EQ(output, sumOfPatterns<int>(4, count));
    }
  });
}

TEST_P(Placed, ABatchMayMixSizesAndOverflowItsFusionBuffer) {
  std::vector<std::size_t> counts = {3, 300'001, 0};
  for (std::size_t count = 0; count < 3000; count += 23) counts.push_back(count);
  runRanks(3, GetParam(), [&](Communicator& world) {
    std::vector<std::vector<float>> many;
    for (const std::size_t count : counts) many.push_back(patternOf<float>(world.rank(), count));
    std::vector<Buffer> batch;
    for (auto& values : many) batch.emplace_back(std::span(values));
    world.allreduceBatch(batch);
    world.allreduceBatch({});
    for (const auto& values : many) EXPECT_EQ(values, sumOfPatterns<float>(3, values.size()));
  });
}

TEST_P(Placed, ACustomReductionSeesAlignedElementsOfTheLargestSize) {
  struct alignas(64) Wide {
    std::array<std::int32_t, Reduction::kMaxElementSize / 4> lanes;
  };
  const auto op = Reduction::custom([](void* accumulator, const void* next, std::size_t count) {
    ASSERT_EQ(reinterpret_cast<std::uintptr_t>(accumulator) % alignof(Wide), 0);
    ASSERT_EQ(reinterpret_cast<std::uintptr_t>(next) % alignof(Wide), 0);
    for (std::size_t i = 0; i < count * sizeof(Wide) / 4; ++i) {
      static_cast<std::int32_t*>(accumulator)[i] += static_cast<const std::int32_t*>(next)[i];
    }
  });
  runRanks(3, GetParam(), [&](Communicator& world) {
    for (const std::size_t count : {1, 2, 1500}) {
      const auto lanes = patternOf<std::int32_t>(world.rank(), count * sizeof(Wide) / 4);
      std::vector<Wide> values(count);
      std::memcpy(values.data(), lanes.data(), count * sizeof(Wide));
      world.allreduce(std::span(values), op);
      const auto sums = sumOfPatterns<std::int32_t>(3, lanes.size());
      EXPECT_EQ(std::memcmp(values.data(), sums.data(), count * sizeof(Wide)), 0) << count;
    }
  });
}

INSTANTIATE_TEST_SUITE_P(Collectives, Placed, testing::ValuesIn(kPlacements),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace wigwag::test
