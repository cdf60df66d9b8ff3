#include "algorithms/analysis/verifier.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <climits>
#include <stdexcept>
#include <utility>

#include "algorithms/collectives/algorithm_table.h"
#include "test/algorithms/placements.h"

namespace wigwag::detail::algorithms {
namespace {

using testing::HasSubstr;
using enum Algorithm;
using enum Collective;
using enum schedule::Space;
using schedule::StepKind::kReceive;
using schedule::StepKind::kReceiveReduce;
using schedule::StepKind::kSend;

// The schedules of four ranks, right until a test breaks them.
class EditedSchedules {
 public:
  EditedSchedules(Collective collective, Algorithm algorithm, bool oneShot = false,
                  collectives::Rounding rounding = {})
      : collective_(collective),
        schedules_(analysis::buildAllSchedules(inBlocks(4, 1), collective,
                                               {algorithm, oneShot, false, rounding}, 0)) {
    EXPECT_EQ(fault(), "none");
  }

  std::string fault(bool inRankOrder = false, int mostRoundings = INT_MAX) const {
    return analysis::findFault(schedules_, collective_, 0, inRankOrder, mostRoundings)
        .value_or("none");
  }

  schedule::Schedule& of(int rank) { return schedules_[rank]; }

  std::vector<schedule::Step>::iterator find(int rank, schedule::StepKind kind, int round) {
    const auto step = std::ranges::find_if(of(rank).steps, [&](const schedule::Step& step) {
      return step.kind == kind && step.round == round;
    });
    if (step == of(rank).steps.end()) {
      throw std::logic_error("the schedule has no such step");
    }
    return step;
  }

  void drop(int rank, schedule::StepKind kind, int round) {
    of(rank).steps.erase(find(rank, kind, round));
  }

  // A new last round on every rank.
  int addRound() {
    for (schedule::Schedule& schedule : schedules_) {
      ++schedule.rounds;
    }
    return of(0).rounds - 1;
  }

 private:
  Collective collective_;
  std::vector<schedule::Schedule> schedules_;
};

TEST(Verifier, RejectsAnyScheduleWithAnyOneStepDroppedOrRedirected) {
  const cost::Topology topology = dealtTo(5, 2);
  for (const Collective collective : kEveryCollective) {
    for (const collectives::AlgorithmId id : collectives::algorithmsFor(collective)) {
      SCOPED_TRACE(collectives::describe(id) + " " + std::string(nameOf(collective)));
      std::vector<schedule::Schedule> schedules =
          analysis::buildAllSchedules(topology, collective, id, 3);
      for (schedule::Schedule& schedule : schedules) {
        const std::vector<schedule::Step> steps = schedule.steps;
        for (std::size_t index = 0; index < steps.size(); ++index) {
          schedule.steps.erase(schedule.steps.begin() + static_cast<std::ptrdiff_t>(index));
          EXPECT_NE(analysis::findFault(schedules, collective, 3), std::nullopt);
          schedule.steps = steps;
          if (steps[index].peer >= 0) {
            schedule.steps[index].peer = (steps[index].peer + 1) % topology.size();
            EXPECT_NE(analysis::findFault(schedules, collective, 3), std::nullopt);
            schedule.steps = steps;
          }
        }
      }
    }
  }
}

TEST(Verifier, RejectsASendWithNoReceive) {
  EditedSchedules ring(kAllreduce, kRing);
  ring.drop(2, kReceiveReduce, 1);
  EXPECT_EQ(ring.fault(), "rank 2, round 1: a send from rank 1 has no receive");
}

TEST(Verifier, RejectsAReceiveWithNoSend) {
  EditedSchedules ring(kAllreduce, kRing);
  ring.drop(1, kSend, 1);
  EXPECT_EQ(ring.fault(), "rank 2, round 1: a receive from rank 1 has no send");
}

TEST(Verifier, RejectsASendAndAReceiveInDifferentRounds) {
  EditedSchedules tree(kBroadcast, kBinomialTree);
  tree.find(1, kReceive, 1)->round = 2;
  EXPECT_THAT(tree.fault(), HasSubstr("has no receive"));
}

TEST(Verifier, RejectsADroppedTransfer) {
  EditedSchedules tree(kReduce, kBinomialTree);
  tree.drop(2, kSend, 1);
  tree.drop(0, kReceiveReduce, 1);
  EXPECT_THAT(tree.fault(), HasSubstr("does not hold each contribution exactly once"));

  EditedSchedules gather(kGather, kDirect);
  gather.drop(1, kSend, 0);
  gather.drop(0, kReceive, 0);
  EXPECT_THAT(gather.fault(), HasSubstr("output chunk 1 is never written"));
}

TEST(Verifier, RejectsAChunkCountedTwice) {
  EditedSchedules tree(kReduce, kBinomialTree);
  const int round = tree.addRound();
  for (const auto& [rank, kind] : {std::pair(1, kSend), std::pair(0, kReceiveReduce)}) {
    schedule::Step again = *tree.find(rank, kind, 0);
    again.round = round;
    again.source.space = rank == 0 ? kOutput : kInput;
    tree.of(rank).steps.push_back(again);
  }
  EXPECT_THAT(tree.fault(), HasSubstr("does not hold each contribution exactly once"));
}

TEST(Verifier, RejectsOneContributionCountedInPlaceOfAnother) {
  EditedSchedules direct(kReduce, kDirect, true);
  direct.of(0).operands[2] = direct.of(0).operands[1];
  direct.find(0, schedule::StepKind::kReduce, 1)->finishes = false;
  EXPECT_THAT(direct.fault(), HasSubstr("does not hold each contribution exactly once"));
}

TEST(Verifier, RejectsRanksThatMayRoundDifferently) {
  EditedSchedules doubling(kAllreduce, kRecursiveDoubling);
  std::swap(doubling.of(3).operands[2], doubling.of(3).operands[3]);
  EXPECT_THAT(doubling.fault(), HasSubstr("may differ from rank 0's in its bits"));
}

TEST(Verifier, KnowsWhatIsReproducible) {
  EditedSchedules direct(kReduceScatter, kDirect);
  EXPECT_EQ(direct.fault(true), "none");
  std::swap(direct.of(1).operands[2], direct.of(1).operands[3]);
  EXPECT_EQ(direct.fault(), "none");
  EXPECT_THAT(direct.fault(true), HasSubstr("not one reduction in rank order"));
  EXPECT_THAT(EditedSchedules(kReduce, kBinomialTree).fault(true), HasSubstr("not one reduction"));
}

TEST(Verifier, CountsTheRoundingsOnTheLongestWayToAResult) {
  for (const auto& [algorithm, roundings] :
       {std::pair{kRing, 3}, {kRecursiveDoubling, 2}, {kDirect, 1}}) {
    const EditedSchedules plain(kAllreduce, algorithm);
    EXPECT_EQ(plain.fault(false, roundings), "none");
    EXPECT_THAT(plain.fault(false, roundings - 1), HasSubstr("is rounded too often"));
  }
  EditedSchedules wide(kAllreduce, kPairwise, false, collectives::Rounding::kOnce);
  EXPECT_EQ(wide.fault(false, 1), "none");
  wide.find(2, kReceiveReduce, 0)->target = wide.find(2, kReceiveReduce, 1)->source = {kOutput, 2};
  EXPECT_EQ(wide.fault(false, 2), "none");
  EXPECT_THAT(wide.fault(false, 1), HasSubstr("is rounded too often"));
}

TEST(Verifier, RejectsAValueTakenAtTheWrongWidth) {
  const auto faultAfter = [](auto edit) {
    EditedSchedules ring(kAllreduce, kRing, false, collectives::Rounding::kOnce);
    edit(ring, *ring.find(1, kSend, 1), *ring.find(1, kReceiveReduce, 1));
    return ring.fault();
  };
  EXPECT_THAT(faultAfter([](auto&, auto&, auto& receive) { receive.wide = false; }),
              HasSubstr("the ends of a transfer differ in width"));
  EXPECT_THAT(faultAfter([](auto&, auto& send, auto&) { send.wide = false; }),
              HasSubstr("a transfer and its place differ in width"));
  EXPECT_THAT(faultAfter([](auto&, auto& send, auto&) { send.wide = send.source.wide = false; }),
              HasSubstr("reads a chunk at another width"));
  EXPECT_THAT(faultAfter([](auto&, auto&, auto& receive) { receive.source.wide = true; }),
              HasSubstr("a wide value has no room"));
  EXPECT_THAT(faultAfter([](auto&, auto&, auto& receive) {
                (receive.source = receive.target).wide = false;
              }),
              HasSubstr("changes a width within one slot"));
  EXPECT_THAT(faultAfter([](auto& ring, auto&, auto&) { ring.of(3).wide = false; }),
              HasSubstr("the ranks disagree"));
  EXPECT_THAT(faultAfter([](auto&, auto& send, auto&) { send.kind = schedule::StepKind::kCopy; }),
              HasSubstr("a copy rounds"));
}

TEST(Verifier, RejectsAnAverageThatDividesEarlyTwiceOrNever) {
  EditedSchedules early(kAllreduce, kRing);
  early.find(1, kReceiveReduce, 1)->finishes = true;
  EXPECT_THAT(early.fault(), HasSubstr("not the full reduction"));

  EditedSchedules twice(kAllreduce, kRing);
  twice.find(1, kReceive, 3)->finishes = true;
  EXPECT_THAT(twice.fault(), HasSubstr("does not reduce"));

  EditedSchedules never(kAllreduce, kRing);
  never.find(1, kReceiveReduce, 2)->finishes = false;
  EXPECT_THAT(never.fault(), HasSubstr("`finishes` is missing"));
}

TEST(Verifier, RejectsWhatIsOnlyRightOutOfPlace) {
  // The input is sent while a transfer writes the output.
  EditedSchedules during(kAllreduce, kRecursiveDoubling);
  during.find(0, kReceive, 0)->target = {kOutput, 0};
  during.of(0).operands[1] = {kOutput, 0};
  EXPECT_THAT(during.fault(), HasSubstr("a transfer writes what another one reads"));

  EditedSchedules after(kReduce, kDirect, true);
  after.find(0, kReceive, 0)->target = {kOutput, 0};
  after.of(0).operands[1] = {kOutput, 0};
  EXPECT_THAT(after.fault(), HasSubstr("already overwritten if the call is in place"));
}

TEST(Verifier, RejectsWhatIsOnlyRightInPlace) {
  EditedSchedules ring(kAllreduce, kRing);
  ring.find(0, kSend, 0)->source.space = kOutput;
  EXPECT_THAT(ring.fault(), HasSubstr("reads what was never written"));
}

TEST(Verifier, RejectsRacesWithinARound) {
  EditedSchedules writes(kReduceScatter, kDirect);
  (writes.find(0, kReceive, 0) + 1)->target = writes.find(0, kReceive, 0)->target;
  EXPECT_THAT(writes.fault(), HasSubstr("two transfers write the same place"));

  EditedSchedules reads(kReduceScatter, kDirect);
  const auto first = reads.find(0, kReceive, 0);
  (first + 1)->kind = kReceiveReduce;
  (first + 1)->source = first->target;
  EXPECT_THAT(reads.fault(), HasSubstr("a transfer reads what another one writes"));
}

TEST(Verifier, RejectsTransfersListedInDifferentOrders) {
  EditedSchedules bruck(kAllgather, kBruck);
  std::iter_swap(bruck.find(0, kSend, 1), bruck.find(0, kSend, 1) + 2);
  EXPECT_THAT(bruck.fault(), HasSubstr("the chunks may differ in length"));

  // Here all chunks are equally long, and only the fingerprints tell.
  EditedSchedules alltoall(kAlltoall, kBruck);
  std::iter_swap(alltoall.find(0, kSend, 0), alltoall.find(0, kSend, 0) + 2);
  EXPECT_THAT(alltoall.fault(), HasSubstr("does not hold each contribution exactly once"));
}

TEST(Verifier, RejectsAChunkAtTheWrongLength) {
  EditedSchedules ring(kReduceScatter, kRing);
  ring.find(0, kSend, 1)->source.chunk = 0;
  EXPECT_THAT(ring.fault(), HasSubstr("reads a chunk at another's length"));

  EditedSchedules uneven(kAlltoallv, kPairwise);
  uneven.find(0, kSend, 0)->source.chunk = 2;
  EXPECT_THAT(uneven.fault(), HasSubstr("the chunks may differ in length"));
}

TEST(Verifier, RejectsABarrierThatLetsARankThrough) {
  EditedSchedules barrier(kBarrier, kDissemination);
  barrier.drop(0, kSend, 1);
  barrier.drop(2, kReceive, 1);
  EXPECT_THAT(barrier.fault(), HasSubstr("may leave the barrier before rank 0 has entered it"));

  // A signal cannot be passed on in the round in which it arrives.
  EditedSchedules oneRound(kBarrier, kDissemination);
  for (int rank = 0; rank < 4; ++rank) {
    for (schedule::Step& step : oneRound.of(rank).steps) {
      step.round = 0;
    }
  }
  EXPECT_THAT(oneRound.fault(), HasSubstr("may leave the barrier"));
}

TEST(Verifier, RejectsMalformedSchedules) {
  // Rank 2 of a binomial reduce receives into scratch in round 0, and sends that in round 1.
  const std::pair<void (*)(schedule::Schedule&), const char*> cases[] = {
      {[](schedule::Schedule& s) { s.steps[0].target.space = kInput; }, "writes the input"},
      {[](schedule::Schedule& s) { s.steps[0].target.space = kOutput; },
       "output that it does not have"},
      {[](schedule::Schedule& s) { s.steps[0].target.slot = 1; }, "slot is out of range"},
      {[](schedule::Schedule& s) { s.steps[0].source.chunk = 1; }, "chunk is out of range"},
      {[](schedule::Schedule& s) { s.steps[0].peer = 2; }, "not another rank"},
      {[](schedule::Schedule& s) { s.steps[0].peer = 4; }, "not another rank"},
      {[](schedule::Schedule& s) { s.steps[0].kind = schedule::StepKind::kReduce; },
       "operands are out of range"},
      {[](schedule::Schedule& s) { s.steps[1].round = s.rounds; }, "beyond the last round"},
      {[](schedule::Schedule& s) { std::swap(s.steps[0], s.steps[1]); }, "not sorted by round"},
      {[](schedule::Schedule& s) { s.steps[1] = schedule::Step(); }, "listed after a transfer"},
      {[](schedule::Schedule& s) { ++s.rounds; }, "disagree"},
      {[](schedule::Schedule& s) { ++s.chunks; }, "disagree"},
      {[](schedule::Schedule& s) { ++s.scratchSlots; }, "disagree"},
  };
  for (const auto& [damage, fault] : cases) {
    EditedSchedules tree(kReduce, kBinomialTree);
    damage(tree.of(2));
    EXPECT_THAT(tree.fault(), HasSubstr(fault));
  }

  EditedSchedules broadcast(kBroadcast, kBinomialTree);
  broadcast.find(2, kSend, 1)->source.space = kInput;
  EXPECT_THAT(broadcast.fault(), HasSubstr("input that it does not have"));
  broadcast.find(2, kReceive, 0)->kind = kReceiveReduce;
  EXPECT_THAT(broadcast.fault(), HasSubstr("has no reduction"));

  EditedSchedules uneven(kAlltoallv, kDirect);
  uneven.of(0).scratchSlots = 1;
  EXPECT_THAT(uneven.fault(), HasSubstr("uses scratch"));
  uneven.of(0).chunks = 3;
  EXPECT_THAT(uneven.fault(), HasSubstr("wrong number of chunks"));
}

}  // namespace
}  // namespace wigwag::detail::algorithms
