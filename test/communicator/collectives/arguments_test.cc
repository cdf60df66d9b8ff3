// Bad arguments are refused before anything is sent. Only one rank makes the bad calls here: had
// one of them counted as a collective, the next good call would find the ranks out of step.

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <limits>

#include "test/communicator/collectives/scenario.h"

namespace wigwag::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Arguments : public testing::Test {
 protected:
  static constexpr int kRanks = 3;

  // Rank 1 runs `misuse`. Afterwards the communicator must work, and the buffers be as they were.
  void refuse(const std::function<void(Communicator&)>& misuse) {
    for (const Placement placement : {Placement::kOneHost, Placement::kTcp}) {
      runRanks(kRanks, placement, [&](Communicator& world) {
        if (world.rank() == 1) misuse(world);
        world.check();
        auto values = patternOf<float>(world.rank(), 100);
        world.allreduce(std::span(values));
        EXPECT_EQ(values, sumOfPatterns<float>(kRanks, 100));
      });
    }
    EXPECT_EQ(first_, patternOf<float>(0, 12));
    EXPECT_EQ(second_, patternOf<float>(1, 12));
  }

  Buffer a(std::size_t count, std::size_t start = 0) {
    return std::span(first_).subspan(start, count);
  }
  Buffer b(std::size_t count) { return std::span(second_).first(count); }
  Buffer bAs(DataType type, std::size_t count) { return {second_.data(), count, type}; }

 private:
  std::vector<float> first_ = patternOf<float>(0, 12);
  std::vector<float> second_ = patternOf<float>(1, 12);
};

#define EXPECT_REFUSED(call) EXPECT_THROW((void)(call), ArgumentError)

using List = std::vector<std::size_t>;

TEST_F(Arguments, ARootMustBeARank) {
  refuse([&](Communicator& world) {
    for (const int root : {-1, kRanks}) {
      EXPECT_THAT(
          [&] { world.broadcast(a(4), root); },
          ThrowsMessage<ArgumentError>(AllOf(HasSubstr("root"), HasSubstr(std::to_string(root)))));
      EXPECT_REFUSED(world.broadcastAsync(a(4), root));
      EXPECT_REFUSED(world.reduce(a(4), root));
      EXPECT_REFUSED(world.gather(a(4), b(12), root));
      EXPECT_REFUSED(world.gatherv(a(4), b(12), List{4, 4, 4}, root));
      EXPECT_REFUSED(world.scatter(a(12), b(4), root));
      EXPECT_REFUSED(world.scatterv(a(12), List{4, 4, 4}, b(4), root));
    }
  });
}

TEST_F(Arguments, InputAndOutputMustFitEachOther) {
  refuse([&](Communicator& world) {
    EXPECT_REFUSED(world.allreduce(a(4), b(5)));
    EXPECT_REFUSED(world.allreduceAsync(a(5), b(4)));
    EXPECT_REFUSED(world.reduce(a(4), b(3), 1));
    EXPECT_REFUSED(world.broadcast(a(4), b(3), 1));
    EXPECT_REFUSED(world.reduceScatter(a(12), b(3)));
    EXPECT_REFUSED(world.reduceScatter(a(10), b(3)));
    EXPECT_REFUSED(world.allgather(a(3), b(12)));
    EXPECT_REFUSED(world.allgather(a(10)));
    EXPECT_REFUSED(world.gather(a(3), b(12), 1));
    EXPECT_REFUSED(world.scatter(a(12), b(3), 1));
    EXPECT_REFUSED(world.alltoall(a(9), b(12)));
    EXPECT_REFUSED(world.alltoall(a(10), b(10)));
  });
}

TEST_F(Arguments, InputAndOutputMustHaveOneType) {
  refuse([&](Communicator& world) {
    EXPECT_THAT([&] { world.allreduce(a(4), bAs(DataType::kInt32, 4)); },
                ThrowsMessage<ArgumentError>(AllOf(HasSubstr("float32"), HasSubstr("int32"))));
    EXPECT_REFUSED(world.reduce(a(4), bAs(DataType::kInt32, 4), 1));
    EXPECT_REFUSED(world.broadcast(a(4), bAs(DataType::kInt16, 4), 1));
    EXPECT_REFUSED(world.reduceScatter(a(12), bAs(DataType::kInt16, 4)));
    EXPECT_REFUSED(world.allgather(a(4), bAs(DataType::kInt16, 12)));
    EXPECT_REFUSED(world.gather(a(4), bAs(DataType::kInt16, 12), 1));
    EXPECT_REFUSED(world.scatter(a(12), bAs(DataType::kInt16, 4), 1));
    EXPECT_REFUSED(world.alltoall(a(12), bAs(DataType::kInt16, 12)));
  });
}

TEST_F(Arguments, CountsMustDescribeTheBuffers) {
  constexpr std::size_t kMost = std::numeric_limits<std::size_t>::max();
  refuse([&](Communicator& world) {
    // Too few, too many, the wrong total, the wrong own part, and a total that wraps round to 12.
    for (const List& counts :
         {List{}, List{8, 4}, List{4, 4, 4, 0}, List{4, 4, 5}, List{4, 5, 3}, List{kMost, 4, 9}}) {
      SCOPED_TRACE(testing::PrintToString(counts));
      EXPECT_REFUSED(world.reduceScatterv(a(12), counts, b(4)));
      EXPECT_REFUSED(world.allgatherv(a(4), b(12), counts));
      EXPECT_REFUSED(world.allgathervAsync(a(4), b(12), counts));
      EXPECT_REFUSED(world.gatherv(a(4), b(12), counts, 1));
      EXPECT_REFUSED(world.scatterv(a(12), counts, b(4), 1));
      EXPECT_REFUSED(world.alltoallv(a(12), counts, b(12), List{4, 4, 4}));
      EXPECT_REFUSED(world.alltoallv(a(12), List{4, 4, 4}, b(12), counts));
    }
  });
}

TEST_F(Arguments, BuffersMayOverlapOnlyInPlace) {
  refuse([&](Communicator& world) {
    EXPECT_REFUSED(world.allreduce(a(4), a(4, 1)));
    EXPECT_REFUSED(world.allreduce(a(4, 3), a(4)));
    EXPECT_REFUSED(world.reduce(a(4), a(4, 1), 1));
    EXPECT_REFUSED(world.broadcast(a(4), a(4, 1), 1));
    // Rank 1's part starts at element 4.
    EXPECT_REFUSED(world.reduceScatter(a(12), a(4)));
    EXPECT_REFUSED(world.allgather(a(4, 8), a(12)));
    EXPECT_REFUSED(world.gather(a(4, 3), a(12), 1));
    EXPECT_REFUSED(world.scatter(a(12), a(4, 5), 1));
    EXPECT_REFUSED(world.alltoall(a(12), a(12)));
    EXPECT_REFUSED(world.alltoallv(a(6), List{2, 2, 2}, a(6, 5), List{2, 2, 2}));
  });
}

TEST_F(Arguments, ABufferMustExist) {
  refuse([&](Communicator& world) {
    const Buffer null(nullptr, 4, DataType::kFloat32);
    EXPECT_REFUSED(world.allreduce(null));
    EXPECT_REFUSED(world.allreduce(a(4), null));
    EXPECT_REFUSED(world.broadcast(null, 0));
    EXPECT_REFUSED(world.allgather(null, b(12)));
    EXPECT_REFUSED(world.scatter(a(12), null, 0));
    EXPECT_REFUSED(world.allreduceBatch(std::array{a(4), null}));
    // A count that came from a negative number, and one whose size in bytes wraps round.
    EXPECT_REFUSED(world.allreduce(bAs(DataType::kUInt8, static_cast<std::size_t>(-1))));
    EXPECT_REFUSED(world.allreduce(bAs(DataType::kFloat32, (std::size_t{1} << 62) + 1)));
    EXPECT_REFUSED(world.broadcast(bAs(static_cast<DataType>(99), 4), 0));
  });
}

TEST_F(Arguments, ReplicasMustBeAlike) {
  refuse([&](Communicator& world) {
    EXPECT_REFUSED(world.allreduceReplicas({}));
    EXPECT_REFUSED(world.allreduceReplicas(std::array{a(4), b(5)}));
    EXPECT_REFUSED(world.allreduceReplicasAsync(std::array{a(4), bAs(DataType::kInt32, 4)}));
    EXPECT_REFUSED(world.allreduceReplicas(std::array{a(4), a(4, 2)}));
  });
}

TEST_F(Arguments, ABatchHasOneTypeAndNoOverlap) {
  refuse([&](Communicator& world) {
    const std::array mixed = {a(4), bAs(DataType::kInt32, 4)};
    EXPECT_THAT([&] { world.allreduceBatch(mixed); },
                ThrowsMessage<ArgumentError>(AllOf(HasSubstr("float32"), HasSubstr("int32"))));
    EXPECT_REFUSED(world.allreduceBatchAsync(std::array{a(4, 3), b(4), a(4)}));
  });
}

TEST_F(Arguments, APairThatMakesNoSenseIsRefusedByName) {
  refuse([&](Communicator& world) {
    for (const DataType type : allUpTo(DataType::kOpaque)) {
      for (const ReduceOp op : allUpTo(ReduceOp::kPremultipliedSum)) {
        if (makesSense(type, op)) continue;
        const Reduction reduction =
            op == ReduceOp::kPremultipliedSum ? Reduction::premultipliedSum(2) : op;
        EXPECT_THAT([&] { world.allreduce(bAs(type, 3), reduction); },
                    ThrowsMessage<ArgumentError>(AllOf(HasSubstr(std::string(nameOf(type))),
                                                       HasSubstr(std::string(nameOf(op))))));
        EXPECT_REFUSED(world.reduceAsync(bAs(type, 0), 0, reduction));
      }
    }
    EXPECT_REFUSED(world.allreduceBatch(std::array{b(4), a(4)}, ReduceOp::kBitOr));
    EXPECT_REFUSED(world.allreduce(a(4), ReduceOp::kCustom));
    EXPECT_REFUSED(world.allreduce(a(4), Reduction::custom<double>(std::plus())));
  });
}

}  // namespace
}  // namespace wigwag::test
