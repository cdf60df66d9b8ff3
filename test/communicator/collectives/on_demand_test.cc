// Groups that keep no workspace, because their ranks have many.

#include <gtest/gtest.h>

#include <array>
#include <numeric>
#include <vector>

#include "communicator/engines/on_demand_executor.h"
#include "communicator/group.h"
#include "test/communicator/collectives/scenario.h"

namespace wigwag::test {
namespace {

detail::MemoryBudget& budgetOf(const Communicator& group) {
  return detail::communicator::Group::of(group).budget();
}

// Runs `body(world, group)`. Only the last rank has many groups, so the others have to follow it.
void runWithOnDemandGroup(int ranks, Placement placement,
                          const std::function<void(Communicator&, Communicator&)>& body) {
  Options options = testOptions();
  options.memoryLimit = 8 << 20;
  runRanks(
      ranks, placement,
      [&](Communicator& world) {
        std::vector<Communicator> others;
        while (world.rank() == ranks - 1 && others.size() < 16)
          others.push_back(world.subgroup(std::array{world.rank()}));
        std::vector<int> all(static_cast<std::size_t>(ranks));
        std::iota(all.begin(), all.end(), 0);
        const std::size_t before = budgetOf(world).granted();
        Communicator group = world.subgroup(all);
        if (placement == Placement::kOneHost) {  // between hosts, bytes for resending count too
          EXPECT_EQ(budgetOf(world).granted() - before,
                    detail::engines::OnDemandExecutor::kWorkspace.bytes);
        }
        body(world, group);
      },
      options);
}

TEST(OnDemandGroups, AreRightInEveryCallAlsoWhenOneRankHasNoMemoryLeft) {
  constexpr int kRanks = 5;
  std::vector<Case> cases;
  for (const Call call : allUpTo(Call::kBarrier)) {
    for (const std::size_t count : {0, 5, 3001}) {
      const std::size_t index = cases.size();
      cases.emplace_back(
          Scenario{.call = call,
                   .count = count,
                   .op = index % 4 == 0 ? ReduceOp::kPremultipliedSum : ReduceOp::kSum,
                   .root = static_cast<int>(index % kRanks),
                   .inPlace = index % 2 == 0,
                   .async = index % 7 < 2,
                   .seed = index + 1},
          kRanks);
    }
  }
  for (const Call call : {Call::kAllreduce, Call::kReduce, Call::kReduceScatterv}) {
    for (const DataType type : {DataType::kFloat8E4M3, DataType::kBFloat16}) {
      cases.emplace_back(Scenario{.call = call, .count = 3001, .type = type}, kRanks);
    }
  }
  for (const Placement placement : kPlacements) {
    runWithOnDemandGroup(kRanks, placement, [&](Communicator& world, Communicator& group) {
      for (const Case& next : cases) next.check(group);
      if (placement != Placement::kOneHost) return;
      const std::size_t taken = world.rank() == 1 ? budgetOf(world).left() : 0;
      const detail::MemoryBudget::Grant rest = budgetOf(world).grant(taken, taken, 1);
      for (const Case& next : cases) next.check(group);
    });
  }
}

TEST(OnDemandGroups, GiveTheBitsOfTheSharedMemoryBuffer) {
  runWithOnDemandGroup(5, Placement::kOneHost, [](Communicator& world, Communicator& group) {
    for (const std::size_t count : {7, 500'001}) {
      std::vector<float> expected = patternOf<float>(world.rank(), count);
      for (float& value : expected) value = 1 / value;
      std::vector<float> values = expected;
      world.allreduce(std::span(expected));
      group.allreduce(std::span(values));
      EXPECT_TRUE(values == expected) << count;
    }
  });
}

TEST(OnDemandGroups, OnOneHostLetNoRootSucceedInACallThatDiffers) {
  runWithOnDemandGroup(3, Placement::kOneHost, [](Communicator& world, Communicator& group) {
    std::vector<int> values(world.rank() == 2 ? 2 : 1);
    EXPECT_THROW(group.broadcast(std::span(values), 0), MismatchError);
    world.barrier();
  });
}

TEST(OnDemandGroups, GiveBackTheScratchOfACallThatFails) {
  runWithOnDemandGroup(3, Placement::kOneHost, [](Communicator& world, Communicator& group) {
    const std::size_t idle = budgetOf(world).granted();
    std::vector<int> values(world.rank() == 2 ? 1 : 100'000);
    EXPECT_THROW(group.allreduce(std::span(values)), MismatchError);
    EXPECT_EQ(budgetOf(world).granted(), idle);
    world.barrier();
  });
}

}  // namespace
}  // namespace wigwag::test
