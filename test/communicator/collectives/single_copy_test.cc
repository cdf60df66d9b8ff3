// Large calls on one host, in which the ranks read each other's buffers where they lie.

#include "communicator/engines/single_copy.h"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <csignal>
#include <optional>
#include <thread>

#include "core/os/caches.h"
#include "test/communicator/collectives/scenario.h"
#include "test/communicator/helpers.h"
#include "test/core/children.h"
#include "test/support/log_lines.h"
#include "test/support/system_calls.h"

namespace wigwag::test {
namespace {

using detail::engines::ShmBuffer;
using detail::engines::SingleCopy;
using detail::engines::SingleCopyTuner;
namespace os = detail::os;

constexpr std::size_t kLarge = 100'003;  // floats, and more than a call needs to be offered
constexpr std::array kOneHost = {Placement::kOneHost};

// In a new group, the first calls of each kind and size are single copies. So are the reductions,
// once the group has seen one on a shared buffer.
void checkInNewGroup(std::vector<Scenario> scenarios, int ranks) {
  scenarios.insert(scenarios.begin(), {.count = kLarge, .memory = scenarios.front().memory});
  checkScenarios(scenarios, ranks, kOneHost);
}

void checkEveryCall(int ranks, Memory memory, std::size_t count) {
  for (const Call call : allUpTo(Call::kAlltoallv)) {
    std::vector<Scenario> scenarios;
    for (const bool inPlace : {false, true}) {
      scenarios.push_back(
          {.call = call,
           .count = count,
           // Replicas are summed on each rank first, which is another order.
           .values = call == Call::kAllreduceReplicas ? Values::kExact : Values::kRough,
           .root = inPlace ? ranks - 1 : 0,
           .inPlace = inPlace,
           .async = inPlace == (ranks % 2 == 0),
           .misaligned = inPlace != (memory == Memory::kShared),
           .memory = memory,
           .seed = count + ranks + scenarios.size()});
    }
    checkInNewGroup(scenarios, ranks);
  }
}

TEST(SingleCopy, EveryCallIsRightOnPrivateBuffers) { checkEveryCall(3, Memory::kPrivate, 40'001); }
TEST(SingleCopy, EveryCallIsRightOnSharedBuffers) { checkEveryCall(3, Memory::kShared, 40'001); }
TEST(SingleCopy, EveryCallIsRightOnBothKinds) { checkEveryCall(4, Memory::kMixed, 40'001); }

TEST(SingleCopy, CallsOfSeveralStepsAreRight) {
  for (const Memory memory : {Memory::kPrivate, Memory::kShared}) {
    std::vector<Scenario> scenarios;
    for (const Call call : {Call::kAllreduce, Call::kBroadcast, Call::kAllgatherv,
                            Call::kReduceScatter, Call::kAlltoallv}) {
      const bool isWhole = call == Call::kAllreduce || call == Call::kBroadcast;
      scenarios.push_back({.call = call,
                           .count = isWhole ? 600'001U : 270'001U,
                           .type = DataType::kInt32,
                           .inPlace = true,
                           .memory = memory,
                           .seed = 3});
    }
    checkInNewGroup(scenarios, 2);
  }
}

// Those are written with non-temporal stores, whether the call is staged or not.
TEST(SingleCopy, OutputsLargerThanTheCachesAreRight) {
  cpu_set_t cores;
  ASSERT_EQ(sched_getaffinity(0, sizeof cores, &cores), 0);
  const std::size_t cache = os::cacheSizesOf(cores, std::array{cores, cores}).thirdShare;
  if (cache > std::size_t{64} << 20) GTEST_SKIP() << "they would take too long on this processor";
  const std::size_t part = cache / sizeof(std::int64_t) / 2 + 3;
  Options options = testOptions();
  options.processVmReadv = false;
  for (const auto& [call, memory] :
       {std::pair(Call::kAllgather, Memory::kPrivate), std::pair(Call::kAlltoall, Memory::kPrivate),
        std::pair(Call::kAlltoall, Memory::kShared)}) {
    const Scenario scenario{.call = call,
                            .count = part,
                            .type = DataType::kInt64,
                            .misaligned = true,
                            .memory = memory};
    checkScenarios({&scenario, 1}, 2, kOneHost, options);
  }
  const Scenario allreduce{.count = 2 * part, .type = DataType::kInt64, .misaligned = true};
  checkScenarios({&allreduce, 1}, 3, kOneHost, options);
}

TEST(SingleCopy, EveryKindOfReductionIsRightOnSharedBuffers) {
  for (const auto& [type, op] : {std::pair(DataType::kBFloat16, ReduceOp::kAverage),
                                 std::pair(DataType::kFloat32, ReduceOp::kPremultipliedSum),
                                 std::pair(DataType::kOpaque, ReduceOp::kCustom)}) {
    std::vector<Scenario> scenarios;
    for (const Call call : {Call::kAllreduce, Call::kReduceScatter}) {
      scenarios.push_back({.call = call,
                           .count = 70'001,
                           .type = type,
                           .op = op,
                           .inPlace = true,
                           .memory = Memory::kShared});
    }
    checkInNewGroup(scenarios, 3);
  }
}

void expectAllgatherWorks(Communicator& world, std::span<float> whole) {
  const std::size_t count = whole.size() / world.size();
  std::ranges::fill(whole, 0);
  std::ranges::copy(patternOf<float>(world.rank(), count), &whole[world.rank() * count]);
  world.allgather(whole);
  for (int rank = 0; rank < world.size(); ++rank)
    EXPECT_TRUE(
        std::ranges::equal(whole.subspan(rank * count, count), patternOf<float>(rank, count)));
}

void expectSumWorks(Communicator& world, std::span<float> values) {
  std::ranges::copy(patternOf<float>(world.rank(), values.size()), values.begin());
  world.allreduce(values);
  EXPECT_TRUE(std::ranges::equal(values, sumOfPatterns<float>(world.size(), values.size())));
}

// So that the tests above cannot pass by staging everything.
TEST(SingleCopy, EveryWayIsTried) {
  const LogLines lines;
  Options options = testOptions();
  options.log = LogLevel::kDebug;
  const auto body = [](Communicator& world) {
    const SharedBuffer shared(2 * kLarge * sizeof(float));
    std::vector<float> own(2 * kLarge);
    for (unsigned call = 0; call <= 3 * SingleCopyTuner::kTrialCalls + 1; ++call) {
      expectAllgatherWorks(world, own);
      expectAllgatherWorks(world, shared.as<float>());
      expectSumWorks(world, shared.as<float>());
    }
  };
  runRanks(2, Placement::kOneHost, body, options);
  for (const char* kind : {"allgather .* private", "allgather .* shared", "allreduce .* shared"})
    EXPECT_THAT(lines.get(), testing::Contains(testing::ContainsRegex(kind)));
}

TEST(SingleCopyTuner, IsNotMisledByAFirstOrAHeldUpCallAndTriesAgainLater) {
  SingleCopyTuner tuner;
  for (const bool isFaster : {true, false, true}) {
    unsigned chosen = 0;
    for (unsigned call = 0; call < SingleCopyTuner::kCallsPerTrial; ++call) {
      chosen += tuner.choosesSingleCopy() == isFaster;
      const double usual = tuner.choosesSingleCopy() == isFaster ? 1 : 2;
      const unsigned place = call % SingleCopyTuner::kTrialCalls;
      tuner.record(place == 0 ? 0.5 / usual : place == 2 ? 100 / usual : usual);
    }
    EXPECT_EQ(chosen, SingleCopyTuner::kCallsPerTrial - SingleCopyTuner::kTrialCalls);
  }
  tuner.noteRefusal();
  EXPECT_FALSE(tuner.choosesSingleCopy());
}

TEST(SingleCopyTuner, TriesAMuchSlowerWayLessOftenButNeverStops) {
  for (const auto& [slower, period] :
       {std::pair(10.0, 3600U), std::pair(1e6, SingleCopyTuner::kMostCallsPerTrial)}) {
    SingleCopyTuner tuner;
    unsigned calls = 0;
    for (; calls < SingleCopyTuner::kTrialCalls || !tuner.choosesSingleCopy(); ++calls)
      tuner.record(tuner.choosesSingleCopy() ? slower : 1);
    EXPECT_EQ(calls, period);
  }
}

TEST(SingleCopyTuner, ChoosesTheFastestOfThreeWaysOrOfTheTwoThatAreLeft) {
  using enum SingleCopyTuner::Way;
  for (const bool isRefused : {false, true}) {
    for (const auto faster : {kStaged, kStagedInMemory}) {
      SingleCopyTuner tuner(kStagedInMemory);
      if (isRefused) tuner.noteRefusal();
      for (unsigned call = 0; call < 3 * SingleCopyTuner::kTrialCalls; ++call) {
        EXPECT_FALSE(isRefused && tuner.choosesSingleCopy());
        tuner.record(tuner.choosesSingleCopy() ? 1 : tuner.choice() == faster ? 2 : 3);
      }
      EXPECT_EQ(tuner.choice(), isRefused ? faster : kSingleCopy);
    }
  }
}

TEST(SingleCopy, CallsAreRightThroughoutATrial) {
  for (const int ranks : {2, 3}) {
    for (const Call call : {Call::kBroadcast, Call::kScatterv, Call::kAlltoallv}) {
      const Scenario scenario{.call = call, .count = kLarge, .misaligned = true};
      checkInNewGroup(std::vector(3 * SingleCopyTuner::kTrialCalls + 1, scenario), ranks);
    }
  }
}

// A broadcast from rank 0 to rank 1, of which the test takes each step.
class SteppedBroadcast : public testing::Test {
 protected:
  using enum SingleCopy::Outcome;

  struct Side {
    Side(const os::FileDescriptor& file, int rank)
        : buffer(os::SharedMemory(file), rank, 2, 1024, doorbell),
          copy(buffer, mappings, rank + 1, rank, 2, {}) {
      if (rank == 0) std::ranges::copy(patternOf<float>(0, kLarge), data.as<float>().begin());
      start(rank, data.as<std::byte>());
    }

    void start(int rank, std::span<std::byte> bytes) {
      call = detail::call::CallBuilder(rank, 2, rank)
                 .buildInPlace({.collective = Collective::kBroadcast}, bytes);
      copy.readFrom(0) = {0, {0, bytes.size()}};
      copy.start(call, rank == 0 ? bytes.size() : 0, bytes.size());
    }

    void publish() {
      copy.put();
      buffer.publish(1);
    }
    // Empty while it waits for the other.
    std::optional<SingleCopy::Outcome> outcome() {
      if (buffer.poll() != ShmBuffer::Arrival::kComplete) return std::nullopt;
      return copy.get();
    }

    detail::transport::Doorbell doorbell;
    ShmBuffer buffer;
    detail::engines::PeerMappings mappings;
    SingleCopy copy;
    SharedBuffer data{kLarge * sizeof(float)};
    detail::call::Call call;
  };

  void takeStep(SingleCopy::Outcome expected) {
    root_.publish();
    reader_.publish();
    EXPECT_EQ(root_.outcome(), expected);
    EXPECT_EQ(reader_.outcome(), expected);
  }

  const os::FileDescriptor file_ = os::SharedMemory::createFile(ShmBuffer::bytesFor(2, 1024));
  Side root_{file_, 0};
  Side reader_{file_, 1};
};

TEST_F(SteppedBroadcast, EndsWithTheRootsBytesAfterThreeSteps) {
  for (const auto outcome : {kContinues, kContinues, kDone}) takeStep(outcome);
  EXPECT_TRUE(std::ranges::equal(reader_.data.as<float>(), patternOf<float>(0, kLarge)));
}

TEST_F(SteppedBroadcast, DoesNotEndIfTheRootLeftBeforeItsBytesWereRead) {
  takeStep(kContinues);
  root_.publish();
  root_.copy.cancel();
  std::ranges::fill(root_.data.as<float>(), -1);
  reader_.publish();
  EXPECT_EQ(reader_.data.as<float>()[0], -1);
  EXPECT_EQ(reader_.outcome(), kContinues);
  reader_.publish();
  EXPECT_EQ(reader_.outcome(), std::nullopt);
}

TEST_F(SteppedBroadcast, IsNotConfirmedByARootThatHasFreedItsBuffer) {
  takeStep(kContinues);
  root_.data = {};
  takeStep(kContinues);
  EXPECT_THROW(root_.publish(), ArgumentError);
}

// So it is the owner, and not a reader, that hangs on a file whose server does not answer.
TEST_F(SteppedBroadcast, TheRootTouchesItsPagesBeforeTheStepInWhichTheyAreRead) {
  const auto page = static_cast<std::size_t>(getpagesize());
  const os::SharedMemory input(os::SharedMemory::createSparseFile(5 << 20));
  std::vector<std::byte> output(input.size(), std::byte{1});
  root_.start(0, {input.data(), input.size()});
  reader_.start(1, output);
  for (int step = 0; step < 4; ++step) {
    std::vector<unsigned char> isResident(input.size() / page);
    ASSERT_EQ(mincore(input.data(), input.size(), isResident.data()), 0);
    takeStep(kContinues);
    const auto read = static_cast<std::size_t>(std::ranges::count(output, std::byte{0}));
    isResident.resize(read / page);
    EXPECT_THAT(isResident, testing::Each(1)) << step;
  }
  EXPECT_EQ(output.back(), std::byte{0});
}

// The owner's caller overwrites and frees its buffer as soon as its call has failed.
TEST(SingleCopy, AnAbortAtAnyMomentYieldsNoWrongData) {
  for (int round = 0; round < 12; ++round) {
    const auto body = [&](Communicator& world) {
      std::atomic<int> calls = 0;
      const std::jthread aborter([&] {
        waitUntil([&] { return world.rank() != round % 3 || calls > round / 6; });
        if (world.rank() == round % 3) world.abort("the test");
      });
      try {
        for (;; ++calls) {
          const SharedBuffer shared(3 * kLarge * sizeof(float));
          std::vector<float> own(3 * kLarge);
          expectAllgatherWorks(world, round % 2 == 0 ? shared.as<float>() : own);
          expectSumWorks(world, shared.as<float>());
        }
      } catch (const AbortError&) {
        calls = 100;
      }
    };
    runRanks(3, Placement::kOneHost, body);
  }
}

TEST(SingleCopy, CallsAreStagedIfOneRankMayNeitherReadNorMap) {
  RankProcesses(3, Placement::kOneHost, [](Communicator& world) {
    const SharedBuffer shared(3 * kLarge * sizeof(float));
    std::vector<float> own(3 * kLarge);
    if (world.rank() == 1) {
      refuseSystemCall(SYS_process_vm_readv);
      refuseSystemCall(SYS_openat);
    }
    for (int round = 0; round < 2; ++round) {
      expectAllgatherWorks(world, own);
      expectAllgatherWorks(world, shared.as<float>());
      expectSumWorks(world, shared.as<float>());
    }
  }).joinAllBut();
}

TEST(SingleCopy, CallsAreStagedIfTheKernelMustNotBeAsked) {
  Options options = testOptions();
  options.processVmReadv = false;
  const auto body = [](Communicator& world) {
    refuseSystemCall(SYS_process_vm_readv, SECCOMP_RET_KILL_PROCESS);
    std::vector<float> own(2 * kLarge);
    expectAllgatherWorks(world, own);
  };
  RankProcesses(2, Placement::kOneHost, body, options).joinAllBut();
}

TEST(SingleCopy, ARankThatDiesInALargeCallIsNamed) {
  RankProcesses(3, Placement::kOneHost, [](Communicator& world) {
    std::vector<float> whole(30 * kLarge);
    expectAllgatherWorks(world, whole);
    if (world.rank() == 1) {
      const Request pending = world.allgatherAsync(std::span(whole));
      awaitCall(world, healthOf(world).history().entered());
      raise(SIGKILL);
    }
    const auto repeat = [&] {
      for (;;) expectAllgatherWorks(world, whole);
    };
    EXPECT_THAT(errorOf<PeerError>(repeat).ranks(), ElementsAre(1));
  }).joinAllBut({1});
}

TEST(SharedBuffer, BeginsAsZerosAndMoves) {
  SharedBuffer first(10'001);
  EXPECT_EQ(first.as<float>().size(), 2500);
  EXPECT_EQ(std::ranges::count(first.as<char>(), 0), 10'001);
  const std::byte* const data = first.data();
  const SharedBuffer second = std::exchange(first, {});
  EXPECT_EQ(second.data(), data);
  EXPECT_EQ(first.size(), 0);
  EXPECT_EQ(SharedBuffer(0).data(), nullptr);
  EXPECT_EQ(detail::locateShared(data + 1, 10'000).offset, 1);
  EXPECT_FALSE(detail::locateShared(data + 1, 10'001));
}

TEST(SharedBuffer, MoreThanTheMachineHasIsAResourceError) {
  for (const std::size_t bytes : {std::size_t{1} << 50, ~std::size_t{0}})
    EXPECT_THROW(SharedBuffer{bytes}, ResourceError);
}

TEST(SharedBuffer, ItsPagesAreFreedThoughAnotherRankHasThemMapped) {
  SharedBuffer buffer(10'001);
  const os::SharedFile shared = detail::locateShared(buffer.data(), 1).file;
  const auto file = os::FileDescriptor::open("dup", [&] { return dup(shared.descriptor); });
  const os::SharedMemory mapped = os::PeerProcess::self().map(shared);
  EXPECT_EQ(mapped.size(), 10'001);
  buffer = {};
  struct stat status{};
  ASSERT_EQ(fstat(file.get(), &status), 0);
  EXPECT_EQ(status.st_blocks, 0);

  const SharedBuffer next(10'001);  // under the same descriptor
  EXPECT_EQ(os::PeerProcess::self().map(shared).data(), nullptr);
}

TEST(SharedBuffer, MappingsOfFreedBuffersDoNotPileUp) {
  RankProcesses(2, Placement::kOneHost, [](Communicator& world) {
    const std::ptrdiff_t before = countSharedMappings();
    for (const std::size_t count : {kLarge, 2 * kLarge, 4 * kLarge}) {
      for (unsigned call = 0; call < 3; ++call)
        expectSumWorks(world, SharedBuffer(count * sizeof(float)).as<float>());
    }
    EXPECT_EQ(countSharedMappings(), before + 1);
    world.barrier();  // that one goes too when its owner leaves
  }).joinAllBut();
}

TEST(SharedBuffer, OfARankThatHasDiedIsUnmappedThoughNoCallFails) {
  const Shared<std::atomic<bool>> hasCounted;
  RankProcesses(2, Placement::kOneHost, [&](Communicator& world) {
    const SharedBuffer buffer(2 * kLarge * sizeof(float));
    expectAllgatherWorks(world, buffer.as<float>());
    if (world.rank() == 1) {
      waitUntil([&] { return hasCounted->load(); });
      raise(SIGKILL);
    }
    const std::ptrdiff_t before = countSharedMappings();
    *hasCounted = true;
    waitUntil([&] { return countSharedMappings() == before - 1; });
  }).joinAllBut({1});
}

TEST(SharedBuffer, AForkedChildMayDestroyItWithNoHarmToEitherProcess) {
  SharedBuffer buffer(10'000);
  buffer.as<int>()[7] = 7;
  EXPECT_TRUE(holdsInChild([&] {
    const SharedBuffer own(10'000);  // it may get the same addresses
    buffer = {};
    own.as<int>()[7] = 8;
    return static_cast<bool>(detail::locateShared(own.data(), own.size()));
  }));
  EXPECT_EQ(buffer.as<int>()[7], 7);
}

}  // namespace
}  // namespace wigwag::test
