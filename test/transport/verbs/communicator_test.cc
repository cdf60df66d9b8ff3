// Whole jobs over RDMA.

#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <sstream>
#include <thread>

#include "communicator/context.h"
#include "communicator/group.h"
#include "test/support/ranks.h"
#include "test/transport/verbs/fabric.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using detail::communicator::Group;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr std::size_t kLargeCount = 800'001;

// Each rank is on a host of its own.
Options optionsOf(int rank, Transport transport, const DeviceChoice& devices = fabric().joined) {
  Options options = place(testOptions(), Placement::kTcp, rank);
  options.transport = transport;
  options.rdmaDevices = devices[rank % 2];
  return options;
}

void runOver(int size, Transport transport, const std::function<void(Communicator&)>& body,
             const DeviceChoice& devices = fabric().joined) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(size, [&](int rank) {
    Communicator world(store, rank, size, optionsOf(rank, transport, devices));
    body(world);
  });
}

detail::verbs::VerbsProvider& verbsOf(const Communicator& world) {
  return test::verbsOf(Group::of(world).context().mesh());
}

detail::verbs::VerbsProvider::PeerStatus statusOf(const Communicator& world, int other) {
  return verbsOf(world).statusOf(Group::of(world).roster().member(other).id);
}

int nextOf(const Communicator& world) { return (world.rank() + 1) % world.size(); }

void expectSum(Communicator& world, std::size_t count) {
  auto values = patternOf<int>(world.rank(), count);
  world.allreduce(std::span(values));
  EXPECT_TRUE(values == sumOfPatterns<int>(world.size(), count));
}

void expectEveryCollective(Communicator& world, std::size_t count, bool registers) {
  SCOPED_TRACE(std::to_string(count) + (registers ? " registered" : ""));
  const int size = world.size();
  const std::size_t total = count * size;
  const std::vector<int> input = patternOf<int>(world.rank(), total);
  const std::vector<int> sums = sumOfPatterns<int>(size, total);
  std::vector<int> output(total);
  const std::span in(input);
  const std::span out(output);
  const std::array held{world.registerBuffer(in.first(registers ? total : 0)),
                        world.registerBuffer(out.first(registers ? total : 0))};
  // Whether part `part` of the output is part `source` of the input of `rank`.
  const auto holds = [&](int part, int rank, int source) {
    std::size_t at = 0;
    while (at < count && output[part * count + at] == patternAt(rank, source * count + at)) ++at;
    return at == count;
  };

  world.allreduce(in, out);
  EXPECT_TRUE(output == sums);
  world.broadcast(in, out, size - 1);
  for (int part = 0; part < size; ++part) EXPECT_TRUE(holds(part, size - 1, part));
  world.reduce(in, out, 0);
  EXPECT_TRUE(world.rank() != 0 || output == sums);
  world.allgather(in.first(count), out);
  for (int rank = 0; rank < size; ++rank) EXPECT_TRUE(holds(rank, rank, 0));
  world.reduceScatter(in, out.first(count));
  EXPECT_TRUE(std::equal(&output[0], &output[0] + count, &sums[world.rank() * count]));
  world.gather(in.last(count), out, 1);
  for (int rank = 0; rank < size; ++rank)
    EXPECT_TRUE(world.rank() != 1 || holds(rank, rank, size - 1));
  world.scatter(in, out.first(count), 0);
  EXPECT_TRUE(holds(0, 0, world.rank()));
  world.alltoall(in, out);
  for (int rank = 0; rank < size; ++rank) EXPECT_TRUE(holds(rank, rank, world.rank()));
  const int previous = (world.rank() + size - 1) % size;
  Request sent = world.sendAsync(in, nextOf(world));
  world.receive(out, previous);
  sent.wait();
  for (int part = 0; part < size; ++part) EXPECT_TRUE(holds(part, previous, part));
  world.barrier();
  EXPECT_THAT(statusOf(world, nextOf(world)).detail, HasSubstr("MTU"));
}

void expectEverySize(Communicator& world) {
  expectEveryCollective(world, 3, false);
  for (const bool registers : {false, true}) expectEveryCollective(world, 100'001, registers);
}

TEST(RdmaCollectives, AreRightBetweenTwoRanks) { runOver(2, Transport::kVerbs, expectEverySize); }

TEST(RdmaCollectives, AreRightAmongThreeHostsWithNoSetting) {
  runOver(3, Transport::kAuto, expectEverySize);
}

TEST(RdmaCollectives, AreRightOnTwoRails) {
  if (fabric().rails[0].empty()) GTEST_SKIP() << "there is no second rail";
  runOver(2, Transport::kVerbs, expectEverySize, fabric().rails);
}

bool mayLockMegabytes() {
  return geteuid() == 0 || detail::verbs::lockedMemoryLimit() >= 128 << 20;
}

// Each call's buffers are new memory at the address of the last one's.
TEST(RdmaCollectives, CopyNextToNothingOfUnregisteredBuffersAndKeepNoPinOfThem) {
  if (!mayLockMegabytes()) GTEST_SKIP() << "ulimit -l is under 128 MiB";
  constexpr std::size_t kCount = 1 << 19;
  constexpr std::size_t kBytes = kCount * sizeof(int);
  const auto body = [&](Communicator& world) {
    const detail::verbs::MemoryRegistry& registry = *verbsOf(world).registry();
    void* memory = nullptr;
    world.barrier();
    for (int round = 0; round < 3; ++round) {
      memory = mmap(memory, kBytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | (round > 0 ? MAP_FIXED : 0), -1, 0);
      const std::span values(static_cast<int*>(memory), kCount);
      const int root = round % 2;
      const std::vector<int> expected = patternOf<int>(round, kCount);
      if (world.rank() == root) std::ranges::copy(expected, values.begin());
      const std::size_t before = registry.bytesNotCopied();
      if (round < 2) {
        world.broadcast(values, root);
      } else if (world.rank() == root) {
        world.send(values, 1);
      } else {
        world.receive(values, root);
      }
      EXPECT_TRUE(std::ranges::equal(values, expected));
      EXPECT_GT(registry.bytesNotCopied() - before, kBytes * 0.9) << "in round " << round;
    }
    munmap(memory, kBytes);
  };
  runOver(2, Transport::kVerbs, body);
  if (!fabric().rails[0].empty()) runOver(2, Transport::kVerbs, body, fabric().rails);
}

TEST(RdmaChoice, IsSharedMemoryWithinAHostUnlessItIsForced) {
  for (const Transport transport : {Transport::kAuto, Transport::kVerbs}) {
    Options options = optionsOf(0, transport);
    runRanks(
        2, Placement::kOneHost,
        [&](Communicator& world) {
          const std::vector<int> values(100);
          const Registration held = world.registerBuffer(std::span(values));
          expectSum(world, 100);
          EXPECT_EQ(statusOf(world, nextOf(world)).isUsed, transport == Transport::kVerbs);
        },
        options);
  }
}

TEST(RdmaChoice, IsTcpIfTheDevicesDoNotReachEachOtherUnlessItIsForced) {
  if (fabric().apart[0].empty()) GTEST_SKIP() << "no two devices are known to be apart";
  const auto fallsBack = [](Communicator& world) {
    expectSum(world, 1000);
    EXPECT_FALSE(statusOf(world, nextOf(world)).isUsed);
  };
  runOver(2, Transport::kAuto, fallsBack, fabric().apart);
  const auto fails = [](Communicator& world) {
    EXPECT_THAT([&] { world.barrier(); },
                ThrowsMessage<PeerError>(
                    AllOf(HasSubstr("no RDMA write gets through"), HasSubstr(fabric().apart[1]))));
  };
  runOver(2, Transport::kVerbs, fails, fabric().apart);
}

TEST(RdmaChoice, RefusesADeviceThatIsNotThere) {
  EXPECT_THAT(
      [] {
        const auto store = std::make_shared<MemoryStore>();
        const std::jthread other([&] {
          EXPECT_THROW(Communicator(store, 1, 2, optionsOf(1, Transport::kAuto)), SetupError);
        });
        Communicator(store, 0, 2, optionsOf(0, Transport::kAuto, {"none7", ""}));
      },
      ThrowsMessage<SetupError>(HasSubstr("WIGWAG_RDMA_DEVICES names none7")));
}

class LowLockedMemory : public testing::Test {
 protected:
  LowLockedMemory() { getrlimit(RLIMIT_MEMLOCK, &usual_); }
  ~LowLockedMemory() override { setrlimit(RLIMIT_MEMLOCK, &usual_); }

  bool setLimit(rlim_t bytes) const {
    const rlimit low{bytes, usual_.rlim_max};
    return setrlimit(RLIMIT_MEMLOCK, &low) == 0;
  }

  // Only the last rank is held to the limit.
  Communicator join(int rank, int size, Transport transport) {
    if (rank == size - 1) fabric().holdThisThreadToTheLimit();
    return {store_, rank, size, optionsOf(rank, transport)};
  }

  const testing::Matcher<std::string> givesLimitAndNeed_ =
      testing::ContainsRegex("limit on locked memory is 32 KiB, and this rank needs [0-9]+ KiB");

 private:
  rlimit usual_{};
  std::shared_ptr<Store> store_ = std::make_shared<MemoryStore>();
};

TEST_F(LowLockedMemory, MakesAllRanksUseTcp) {
  ASSERT_TRUE(setLimit(32 << 10));
  runThreads(3, [&](int rank) {
    Communicator world = join(rank, 3, Transport::kAuto);
    const std::vector<int> values(100'000);
    const Registration held = world.registerBuffer(std::span(values));
    expectSum(world, 1000);
    EXPECT_FALSE(statusOf(world, nextOf(world)).isUsed);
    EXPECT_THAT(statusOf(world, nextOf(world)).detail, givesLimitAndNeed_);
  });
}

using ModelLowLockedMemory = LowLockedMemory;

TEST_F(ModelLowLockedMemory, GivesALinkThatIsReplacedTheSmallestRing) {
  using detail::verbs::RingPool;
  detail::verbs::VerbsProvider provider(optionsOf(0, Transport::kVerbs));
  detail::MemoryBudget budget(Options().memoryLimit);
  auto grant = budget.grant(3 * RingPool::kMostBlock, 0, 1);
  const auto pool = std::make_shared<RingPool>(provider.openDevices(), 1, grant, budget);
  const auto block = pool->takeBlock(0);
  ASSERT_TRUE(setLimit(32 << 10));
  runThreads(1, [&](int /*rank*/) {
    fabric().holdThisThreadToTheLimit();
    EXPECT_EQ(pool->takeBlock(0)->bytes().size(), RingPool::kLeastBlock);
  });
}

TEST_F(LowLockedMemory, IsAnErrorOnEveryRankIfRdmaIsForced) {
  ASSERT_TRUE(setLimit(32 << 10));
  runThreads(3, [&](int rank) {
    EXPECT_THAT([&] { join(rank, 3, Transport::kVerbs); },
                ThrowsMessage<Error>(givesLimitAndNeed_));
  });
}

TEST_F(LowLockedMemory, RefusesARegistrationAndCopiesInstead) {
  if (!setLimit(8 << 20)) GTEST_SKIP() << "the limit cannot be raised to 8 MiB";
  runThreads(2, [&](int rank) {
    Communicator world = join(rank, 2, Transport::kVerbs);
    world.barrier();
    if (rank == 1) {
      ASSERT_TRUE(setLimit(32 << 10));
      const std::vector<int> values(100'000);
      EXPECT_THAT([&] { return world.registerBuffer(std::span(values)); },
                  ThrowsMessage<ResourceError>(givesLimitAndNeed_));
    }
    EXPECT_THROW(std::ignore = world.registerBuffer(ConstBuffer(nullptr, 8, DataType::kInt32)),
                 ArgumentError);
    expectEveryCollective(world, 100'001, false);
    // The model holds only this thread to the limit, and not those that it has started.
    if (rank == 1 && fabric().model == nullptr) {
      EXPECT_EQ(verbsOf(world).registry()->bytesNotCopied(), 0);
    }
  });
}

// A kernel counts what all the threads of a process have pinned, and the model does not.
TEST_F(LowLockedMemory, ThatLeavesRoomForSmallerRingsStillGivesRdmaInTheModel) {
  if (!setLimit(2 << 20)) GTEST_SKIP() << "the limit cannot be raised to 2 MiB";
  runThreads(4, [&](int rank) {
    Communicator world = join(rank, 4, Transport::kVerbs);
    expectEveryCollective(world, 100'001, false);
  });
}

TEST(RdmaFailure, FreesTheBuffersOfAnAbortedGroupAndLeavesTheOthersWorking) {
  runOver(2, Transport::kVerbs, [](Communicator& world) {
    std::vector<int> values(600'000);
    const Registration held = world.registerBuffer(std::span(values));
    for (int round = 0; round < 6; ++round) {
      Communicator aborted = world.split(0).value();
      world.barrier();
      std::atomic<int> calls = 0;
      std::jthread aborter;
      if (world.rank() == round % 2) {
        aborter = std::jthread([&] {
          detail::transport::pollUntilTrue([&] { return calls >= round / 2; });
          aborted.abort("on purpose");
        });
      }
      EXPECT_THROW(for (;; ++calls) aborted.allgather(std::span(values)), AbortError);
      const std::vector<int> marks(values.size(), -1 - round - 10 * world.rank());
      std::ranges::copy(marks, values.begin());
      expectSum(world, 70'000);
      EXPECT_TRUE(values == marks);
    }
    expectEveryCollective(world, 100'001, true);
  });
}

// The model joins only threads, so this needs devices.
TEST(DeviceFailure, AKilledPeerIsNamedWhetherItWasSendingOrReceiving) {
  for (const int root : {0, 1}) {
    const TemporaryFolder folder;
    const pid_t child = fork();
    const int rank = child == 0 ? 1 : 0;
    std::vector<int> values(kLargeCount);
    Communicator world(std::make_shared<FileStore>(folder.path), rank, 2,
                       optionsOf(rank, Transport::kVerbs));
    const Registration held = world.registerBuffer(std::span(values));
    world.barrier();
    std::atomic<int> calls = 0;
    const std::jthread killer([&] {
      detail::transport::pollUntilTrue([&] { return calls >= 1; });
      if (child != 0) kill(child, SIGKILL);
    });
    EXPECT_THAT(
        [&] {
          for (;; ++calls) world.broadcast(std::span(values), root);
        },
        ThrowsMessage<PeerError>(HasSubstr("rank 1")));
    if (child == 0) _exit(1);
    waitpid(child, nullptr, 0);
    Communicator survivor = world.shrink();
    expectSum(survivor, 10);
  }
}

TEST(DeviceFailure, AForkedChildLeavesItsParentsRegistrationAlone) {
  runOver(2, Transport::kVerbs, [](Communicator& world) {
    auto values = patternOf<int>(world.rank(), kLargeCount);
    Registration held = world.registerBuffer(std::span(values));
    const pid_t child = fork();
    if (child == 0) {
      held = Registration();
      _exit(0);
    }
    waitpid(child, nullptr, 0);
    world.allreduce(std::span(values));
    EXPECT_TRUE(values == sumOfPatterns<int>(2, kLargeCount));
  });
}

TEST(DeviceFailure, APeerThatExitsAtOnceLosesNoSend) {
  for (const std::size_t count : {std::size_t{4}, std::size_t{40'000}, kLargeCount}) {
    const TemporaryFolder folder;
    const pid_t child = fork();
    const int rank = child == 0 ? 1 : 0;
    auto values = patternOf<int>(rank, count);
    Communicator world(std::make_shared<FileStore>(folder.path), rank, 2,
                       optionsOf(rank, Transport::kVerbs));
    if (child == 0) {
      world.send(std::span(values), 0);
      _exit(0);
    }
    if (count == 4) waitpid(child, nullptr, 0);
    world.receive(std::span(values), 1);
    if (count != 4) waitpid(child, nullptr, 0);
    EXPECT_TRUE(values == patternOf<int>(1, count));
    EXPECT_THAT([&] { world.receive(std::span(values), 1); },
                ThrowsMessage<PeerError>(HasSubstr("died")));
  }
}

// What only the model can show.

TEST(ModelJobs, EndNoSendBeforeTheDeviceHasDeliveredIt) {
  runOver(2, Transport::kVerbs, [](Communicator& world) {
    auto values = patternOf<int>(world.rank(), 100);
    world.barrier();
    if (world.rank() == 0) {
      fabric().model->holdWrites(true);
      const Request request = world.sendAsync(std::span(values), 1);
      EXPECT_FALSE(request.waitFor(50ms));
      fabric().model->holdWrites(false);
      return request.wait();
    }
    world.receive(std::span(values), 0);
    EXPECT_EQ(values, patternOf<int>(0, 100));
  });
}

TEST(ModelJobs, MoveLargeMessagesWithNoCopyAndPinNoMoreThanTheMemoryLimit) {
  Model& model = *fabric().model;
  Options options = optionsOf(0, Transport::kVerbs);
  options.memoryLimit = 16 << 20;
  std::array values{patternOf<int>(0, 10'000'000), std::vector<int>(10'000'000)};
  const std::size_t bytes = std::span(values[0]).size_bytes();
  for (const int watched : {0, 1}) {
    model.watch(values[watched].data(), bytes);
    const auto sendOnce = [&](Communicator& world) {
      if (world.rank() == 0) world.send(std::span(values[0]), 1);
      if (world.rank() == 1) world.receive(std::span(values[1]), 0);
      EXPECT_GE(Group::of(world).budget().granted(), 3 << 20);
    };
    runRanks(2, Placement::kTcp, sendOnce, options);
    EXPECT_GT(watched == 0 ? model.bytesReadFromWatched() : model.bytesWrittenToWatched(),
              bytes * 0.95);
    EXPECT_LE(model.mostPinnedBytes(), 2 * (3 << 20));
  }
  EXPECT_TRUE(values[0] == values[1]);
  EXPECT_EQ(model.openHandles(), 0);
}

TEST(ModelJobs, MoveRegisteredBuffersOfACollectiveWithNoCopy) {
  Model& model = *fabric().model;
  runOver(2, Transport::kVerbs, [&](Communicator& world) {
    std::vector<int> values(1 << 20);
    const Registration held = world.registerBuffer(std::span(values));
    if (world.rank() == 0) model.watch(values.data(), 4 << 20);
    world.barrier();
    world.broadcast(std::span(values), 1);
  });
  EXPECT_EQ(model.bytesWrittenToWatched(), 4 << 20);
  EXPECT_EQ(model.pinnedBytes(), 0);
}

TEST(ModelJobs, MoveUnregisteredBuffersOfACollectiveWithNoCopyWithinTheMemoryLimit) {
  if (!mayLockMegabytes()) GTEST_SKIP() << "ulimit -l is under 128 MiB";
  Model& model = *fabric().model;
  // The smaller is pinned whole, and the larger range by range.
  for (const std::size_t bytes : {1 << 20, 24 << 20}) {
    Options options = optionsOf(0, Transport::kVerbs, fabric().rails);
    options.memoryLimit = 40 << 20;
    const std::size_t count = bytes / sizeof(int);
    std::array values{patternOf<int>(0, count), patternOf<int>(1, count)};
    model.watch(values[0].data(), bytes);
    const auto reduceOnce = [&](Communicator& world) {
      world.barrier();
      const std::size_t granted = Group::of(world).budget().granted();
      world.allreduce(std::span(values[world.rank()]));
      EXPECT_EQ(Group::of(world).budget().granted(), granted);
      world.barrier();  // a link that its peer closes may look broken, and get a second ring
    };
    options.algorithm = Algorithm::kRing;
    runRanks(2, Placement::kTcp, reduceOnce, options);
    EXPECT_TRUE(values[0] == sumOfPatterns<int>(2, count));
    // The half that it reduces comes through the ring.
    EXPECT_GT(model.bytesReadFromWatched(), bytes * 0.9);
    EXPECT_GT(model.bytesWrittenToWatched(), bytes * 0.45);
    EXPECT_LE(model.mostPinnedBytes(), 2 * 2 * (16 << 20)) << "two ranks, two devices";
    EXPECT_EQ(model.pinnedBytes(), 0);
  }
}

TEST(ModelJobs, LetNoPeerWriteToAnInput) {
  Model& model = *fabric().model;
  runOver(2, Transport::kVerbs, [&](Communicator& world) {
    const std::vector<int> input = patternOf<int>(world.rank(), 200'000);
    std::vector<int> output(input.size());
    if (world.rank() == 0) model.watch(input.data(), std::span(input).size_bytes());
    world.allreduce(std::span(input), std::span(output));
    EXPECT_TRUE(output == sumOfPatterns<int>(2, input.size()));
  });
  EXPECT_GT(model.bytesReadFromWatched(), 0);
  for (const Model::Region& region : model.regionsOfWatched()) EXPECT_FALSE(region.isWritable);
}

TEST(ModelJobs, ChooseAlgorithmsByTheSpeedOfTheirRails) {
  const auto expectBandwidth = [](double gigabits) {
    return [gigabits](Communicator& world) {
      const detail::LinkCost cost = Group::of(world).topology().remote;
      EXPECT_LT(cost.latency, detail::kLoopbackCost.latency);
      EXPECT_DOUBLE_EQ(cost.bandwidth * 8, gigabits * 1e9);
    };
  };
  runOver(2, Transport::kAuto, expectBandwidth(100));
  runOver(2, Transport::kAuto, expectBandwidth(200), fabric().rails);
  runOver(2, Transport::kAuto, expectBandwidth(25), {"roce0,slow0", "slow0"});
}

TEST(ModelJobs, WithTheSmallestRingsAreRight) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(12, [&](int rank) {
    Options options = optionsOf(rank, Transport::kVerbs);
    options.memoryLimit = 1 << 20;
    Communicator world(store, rank, 12, options);
    expectEveryCollective(world, 5001, false);
  });
}

TEST(ModelJobs, WithNoDeviceUseTcpUnlessRdmaIsForced) {
  fabric().model->hideDevices(true);
  runOver(2, Transport::kAuto, [](Communicator& world) { expectSum(world, 1000); }, {});
  const auto store = std::make_shared<MemoryStore>();
  runThreads(2, [&](int rank) {
    EXPECT_THAT([&] { Communicator(store, rank, 2, optionsOf(rank, Transport::kVerbs, {})); },
                ThrowsMessage<SetupError>(HasSubstr("is verbs, but this host has no RDMA device")));
  });
  fabric().model->hideDevices(false);
}

// The kernel's list of ports is a folder of the test's own.
class ModelWarnings : public ModelTest {
 protected:
  ModelWarnings() { setenv("SYSFS_PATH", sysfs_.path.c_str(), 1); }
  ~ModelWarnings() override { unsetenv("SYSFS_PATH"); }

  void setPortState(const char* state) const {
    const std::filesystem::path port = sysfs_.path / "class/infiniband/mlx5_0/ports/1";
    std::filesystem::create_directories(port);
    std::ofstream(port / "state") << state << "\n";
  }

  // The lines that a job prints, with two groups.
  static std::vector<std::string> outputOf(int size, const DeviceChoice& devices) {
    testing::internal::CaptureStderr();
    const auto store = std::make_shared<MemoryStore>();
    runThreads(size, [&](int rank) {
      Options options = optionsOf(rank, Transport::kAuto, devices);
      options.log = Options().log;
      Communicator world(store, rank, size, options);
      expectSum(world, 1000);
      Communicator copy = world.split(0).value();
      expectSum(copy, 1000);
    });
    std::istringstream output(testing::internal::GetCapturedStderr());
    std::vector<std::string> lines;
    for (std::string line; std::getline(output, line);) lines.push_back(line);
    return lines;
  }

  const TemporaryFolder sysfs_;
};

TEST_F(ModelWarnings, AreNoneIfRdmaIsUsedOrNoPortIsActive) {
  EXPECT_THAT(outputOf(3, fabric().joined), testing::IsEmpty());
  model_.hideDevices(true);
  EXPECT_THAT(outputOf(3, {}), testing::IsEmpty());
  setPortState("1: DOWN");
  EXPECT_THAT(outputOf(3, {}), testing::IsEmpty());
}

TEST_F(ModelWarnings, AreOneForTheJobIfPortsGoUnused) {
  EXPECT_THAT(
      outputOf(3, {"iwarp0", "roce0"}),
      testing::ElementsAre(HasSubstr("TCP, not RDMA: on rank 0, no RDMA port can be used")));
  model_.hideDevices(true);
  setPortState("4: ACTIVE");
  EXPECT_THAT(outputOf(3, {}), testing::ElementsAre(HasSubstr("TCP, not RDMA: on rank 0")));
}

TEST_F(ModelWarnings, AreOneForTwoRanksThatNoWriteJoins) {
  model_.holdWrites(true);
  EXPECT_THAT(outputOf(2, fabric().joined), testing::ElementsAre(HasSubstr("not acknowledged")));
  model_.holdWrites(false);
  EXPECT_THAT(outputOf(2, fabric().apart),
              testing::ElementsAre(
                  AllOf(HasSubstr("TCP, not RDMA"), HasSubstr("roce0"), HasSubstr("roce1"))));
}

}  // namespace
}  // namespace wigwag::test
