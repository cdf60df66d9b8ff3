// Communicator::run and runAsync, which take the collective as a value.

#include <array>
#include <numeric>

#include "test/communicator/helpers.h"

namespace wigwag::test {
namespace {

using enum Collective;
using Values = std::vector<int>;
using Sizes = std::vector<std::size_t>;

WIGWAG_ON_EACH_PLACEMENT(CollectiveOps);

Values sliceOf(const Values& values, std::size_t first, std::size_t count) {
  const auto begin = values.begin() + static_cast<std::ptrdiff_t>(first);
  return {begin, begin + static_cast<std::ptrdiff_t>(count)};
}

Values fromEachRank(const std::function<Values(int)>& partOf) {
  Values all;
  for (int rank = 0; rank < 3; ++rank) std::ranges::copy(partOf(rank), std::back_inserter(all));
  return all;
}

TEST_P(CollectiveOps, GiveTheRightValuesForEveryCollective) {
  runRanks(3, GetParam(), [](Communicator& world) {
    const int rank = world.rank();
    const auto own = static_cast<std::size_t>(rank);
    const auto expect = [&](CollectiveOp op, std::size_t inputCount, const Values& expected) {
      for (const bool isAsync : {false, true}) {
        const Values input = patternOf<int>(rank, inputCount);
        Values output(expected.size());
        op.input = std::span(input);
        op.output = std::span(output);
        isAsync ? world.runAsync(op).wait() : world.run(op);
        EXPECT_EQ(output, expected) << detail::nameOf(op.collective);
      }
    };
    const auto atRoot = [&](const Values& values) { return rank == 1 ? values : Values(); };
    const Values sums = sumOfPatterns<int>(3, 12);
    const Values ofRoot = patternOf<int>(1, 12);

    expect({.collective = kAllreduce}, 12, sums);
    expect({.collective = kReduce, .root = 1}, 12, atRoot(sums));
    expect({.collective = kBroadcast, .root = 1}, rank == 1 ? 12 : 0, ofRoot);
    expect({.collective = kAlltoall}, 12,
           fromEachRank([&](int from) { return sliceOf(patternOf<int>(from, 12), 4 * own, 4); }));
    expect({.collective = kBarrier}, 0, {});

    for (const Sizes& parts : {Sizes{4, 4, 4}, Sizes{5, 0, 7}}) {
      const auto counts = parts[0] == 4 ? std::nullopt : std::optional<Counts>(parts);
      const std::size_t first = std::accumulate(parts.begin(), parts.begin() + rank, 0UL);
      const Values all = fromEachRank(
          [&](int from) { return patternOf<int>(from, parts[static_cast<std::size_t>(from)]); });
      expect({.collective = kReduceScatter, .counts = counts}, 12,
             sliceOf(sums, first, parts[own]));
      expect({.collective = kAllgather, .counts = counts}, parts[own], all);
      expect({.collective = kGather, .counts = counts, .root = 1}, parts[own], atRoot(all));
      expect({.collective = kScatter, .counts = counts, .root = 1}, rank == 1 ? 12 : 0,
             sliceOf(ofRoot, first, parts[own]));
      const Sizes received(3, parts[own]);
      expect({.collective = kAlltoallv, .counts = parts, .outputCounts = received}, 12,
             fromEachRank(
                 [&](int from) { return sliceOf(patternOf<int>(from, 12), first, parts[own]); }));
    }
  });
}

TEST_P(CollectiveOps, MatchTheNamedMethodsAndIgnoreFieldsThatDoNotApply) {
  runRanks(2, GetParam(), [](Communicator& world) {
    const bool isNamed = world.rank() == 0;
    Values values = patternOf<int>(world.rank(), 8);
    const Buffer data = std::span(values);
    isNamed ? world.allreduce(data)
            : world.run({.collective = kAllreduce, .input = data, .output = data, .root = 99});
    EXPECT_EQ(values, sumOfPatterns<int>(2, 8));

    std::ranges::copy(patternOf<int>(world.rank(), 8), values.begin());
    const auto array = ArrayDescriptor::of(values.data(), {{8, 4}});
    isNamed ? world.broadcast(data, 0)
            : world.run({.collective = kBroadcast, .reduction = ReduceOp::kMax, .array = &array});
    EXPECT_EQ(values, patternOf<int>(0, 8));

    std::ranges::copy(patternOf<int>(world.rank(), 8), values.begin());
    const std::array batch{data.slice(0, 3), data.slice(3, 5)};
    isNamed ? world.allreduceBatch(batch) : world.run({.collective = kAllreduce, .batch = batch});
    EXPECT_EQ(values, sumOfPatterns<int>(2, 8));

    isNamed ? world.barrier() : world.run({.collective = kBarrier, .input = data, .root = 1});
  });
}

// Rank 1's empty part has no type. All must still agree on the call.
TEST_P(CollectiveOps, TakeTheirTypeFromTheWholeIfAPartIsEmpty) {
  runRanks(2, GetParam(), [](Communicator& world) {
    const Sizes parts{3, 0};
    Values part = patternOf<int>(0, 3);
    Values whole(3);
    const Buffer own = world.rank() == 0 ? Buffer(std::span(part)) : Buffer();
    const Buffer all = std::span(whole);
    world.run({.collective = kAllgather, .input = own, .output = all, .counts = parts});
    world.run({.collective = kGather, .input = own, .output = all, .counts = parts, .root = 1});
    world.run({.collective = kScatter, .input = all, .output = own, .counts = parts, .root = 1});
    EXPECT_EQ(whole, patternOf<int>(0, 3));
    world.run({.collective = kReduceScatter, .input = all, .output = own, .counts = parts});
    EXPECT_EQ(part[0], (world.rank() == 0 ? 2 : 1) * whole[0]);
  });
}

TEST(CollectiveOpArguments, AreRefusedAndLeaveTheCommunicatorUsable) {
  runRanks(2, Placement::kOneHost, [](Communicator& world) {
    const auto expectRefusal = [&](const CollectiveOp& op, const std::string& text) {
      if (world.rank() == 0) return;
      const std::string whole = std::string(detail::nameOf(op.collective)) + " on rank 1: " + text;
      EXPECT_EQ(errorOf<ArgumentError>([&] { world.run(op); }).what(), whole);
      EXPECT_EQ(errorOf<ArgumentError>([&] { (void)world.runAsync(op); }).what(), whole);
    };
    Values values(4);
    const Buffer data = std::span(values);
    const Sizes counts{2, 2};
    const std::array batch{data};
    const auto array = ArrayDescriptor::of(values.data(), {{4, 4}});

    expectRefusal({.collective = static_cast<Collective>(200)}, "200 is not a Collective");
    for (const Collective collective : {kAllreduce, kReduce, kBroadcast, kAlltoall, kBarrier}) {
      expectRefusal({.collective = collective, .input = data, .output = data, .counts = counts},
                    "it takes no counts");
    }
    expectRefusal({.collective = kAllreduce, .counts = counts, .batch = batch},
                  "it takes no counts");
    expectRefusal({.collective = kAlltoallv, .input = data, .outputCounts = counts},
                  "it needs counts, one for each rank");
    expectRefusal({.collective = kAlltoallv, .input = data, .counts = counts},
                  "there are 0 counts for 2 ranks");

    const std::string takesNoArray = "only a single allreduce or a broadcast takes an array";
    expectRefusal({.collective = kAllreduce, .array = &array, .batch = batch}, takesNoArray);
    for (int number = 0; number < detail::kCollectiveCount; ++number) {
      const auto collective = static_cast<Collective>(number);
      if (collective == kAllreduce) continue;
      expectRefusal({.collective = collective, .batch = batch}, "only an allreduce takes a batch");
      if (collective != kBroadcast)
        expectRefusal({.collective = collective, .array = &array}, takesNoArray);
    }
    expectAllreduceWorks(world);
  });
}

}  // namespace
}  // namespace wigwag::test
