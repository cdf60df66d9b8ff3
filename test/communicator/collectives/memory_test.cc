// The memory that collectives take: no more for a larger buffer, and none for a repeated call.

#include <gtest/gtest.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <memory>
#include <string>

#include "test/support/ranks.h"

namespace {
thread_local std::size_t allocations = 0;
}

void* operator new(std::size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(bytes)) return memory;
  throw std::bad_alloc();
}
void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, std::size_t /*bytes*/) noexcept { std::free(memory); }

namespace wigwag::test {
namespace {

constexpr std::size_t kCount = (std::size_t{1} << 32) + 12'345;
constexpr std::size_t kHugePage = 2 << 20;
constexpr std::size_t kRoom = (kCount / kHugePage + 1) * kHugePage;
constexpr std::size_t kPeriod = 65'521;  // a prime, so an offset that wraps at 2^32 shows

// The bytes on the line `name` of a file such as /proc/meminfo.
std::size_t readBytes(const char* path, const std::string& name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(name)) return std::stoull(line.substr(name.size())) * 1024;
  }
  return 0;
}

std::size_t availableMemory() {
  std::size_t available = readBytes("/proc/meminfo", "MemAvailable:");
  for (const char* path :
       {"/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"}) {
    std::size_t limit = 0;
    if (std::ifstream(path) >> limit) available = std::min(available, limit);
  }
  return available;
}

void fill(std::span<std::uint8_t> data, const std::vector<std::uint8_t>& period) {
  for (std::size_t at = 0; at < data.size(); at += kPeriod) {
    std::memcpy(&data[at], period.data(), std::min(kPeriod, data.size() - at));
  }
}

// The start of the first period that differs, or the size of `data`.
std::size_t firstWrong(std::span<const std::uint8_t> data,
                       const std::vector<std::uint8_t>& period) {
  for (std::size_t at = 0; at < data.size(); at += kPeriod) {
    if (std::memcmp(&data[at], period.data(), std::min(kPeriod, data.size() - at)) != 0) return at;
  }
  return data.size();
}

// A call that waits for long moves to the progress thread, which does allocate. So `call` is
// repeated until every rank has got through it once without.
bool canDoWithoutAllocating(Communicator& world, const std::function<void()>& call) {
  std::size_t fewest = SIZE_MAX;
  for (int attempt = 0; attempt < 2000; ++attempt) {
    const std::size_t before = allocations;
    call();
    fewest = std::min(fewest, allocations - before);
    std::size_t worst = fewest;
    world.allreduce(std::span(&worst, 1), ReduceOp::kMax);
    if (worst == 0) return true;
  }
  return false;
}

TEST(Memory, IsNotAllocatedByARepeatedCall) {
  runRanks(1, Placement::kOneHost, [](Communicator& world) {
    EXPECT_FALSE(canDoWithoutAllocating(world, [] { std::vector<int> some(1); }));
  });
  for (const Placement placement : kPlacements) {
    runRanks(3, placement, [&](Communicator& world) {
      for (const std::size_t part : {1, 3000}) {
        std::vector<float> values(6 * part);
        const auto in = std::span(values).first(3 * part);
        const auto out = std::span(values).last(3 * part);
        const std::array<std::size_t, 3> even = {part, part, part};
        const std::array<Buffer, 2> both = {in, out};
#define EXPECT_NO_ALLOCATION(call) \
  EXPECT_TRUE(canDoWithoutAllocating(world, [&] { call; })) << #call << ", " << placement
        EXPECT_NO_ALLOCATION(world.allreduce(in, out));
        EXPECT_NO_ALLOCATION(world.allreduceReplicas(both));
        EXPECT_NO_ALLOCATION(world.allreduceBatch(both));
        EXPECT_NO_ALLOCATION(world.reduce(in, out, 1));
        EXPECT_NO_ALLOCATION(world.reduceScatter(in, out.first(part)));
        EXPECT_NO_ALLOCATION(world.broadcast(in, 2));
        EXPECT_NO_ALLOCATION(world.allgather(out));
        EXPECT_NO_ALLOCATION(world.gather(in.first(part), out, 0));
        EXPECT_NO_ALLOCATION(world.scatter(in, out.first(part), 1));
        EXPECT_NO_ALLOCATION(world.alltoall(in, out));
        EXPECT_NO_ALLOCATION(world.alltoallv(in, even, out, even));
        EXPECT_NO_ALLOCATION(world.barrier());
      }
    });
  }
}

struct Free {
  void operator()(void* memory) const { std::free(memory); }
};

TEST(Memory, IsBoundedForMoreThanFourBillionElements) {
  if (availableMemory() < 2 * kCount + (std::size_t{2} << 30)) {
    GTEST_SKIP() << "needs 10 GiB of free memory";
  }
  std::array<std::unique_ptr<std::uint8_t, Free>, 2> buffers;
  runThreads(2, [&](int rank) {
    buffers[rank].reset(static_cast<std::uint8_t*>(std::aligned_alloc(kHugePage, kRoom)));
    madvise(buffers[rank].get(), kRoom, MADV_HUGEPAGE);  // or page faults take most of the time
    std::memset(buffers[rank].get(), 1, kRoom);
  });
  const std::size_t before = readBytes("/proc/self/status", "VmRSS:");
  ASSERT_GT(before, 2 * kCount);

  for (const Placement placement : {Placement::kOneHost, Placement::kTcp}) {
    runRanks(2, placement, [&](Communicator& world) {
      const std::span data(buffers[world.rank()].get(), kCount);
      const auto own = patternOf<std::uint8_t>(world.rank(), kPeriod);
      fill(data, own);
      world.allreduce(data);
      EXPECT_EQ(firstWrong(data, sumOfPatterns<std::uint8_t>(2, kPeriod)), kCount) << placement;

      if (world.rank() == 1) fill(data, own);
      world.broadcast(data, 1);
      EXPECT_EQ(firstWrong(data, patternOf<std::uint8_t>(1, kPeriod)), kCount) << placement;
    });
  }
  // Both ranks live in this process.
  EXPECT_LT(readBytes("/proc/self/status", "VmHWM:"), before + 2 * testOptions().memoryLimit);
}

}  // namespace
}  // namespace wigwag::test
