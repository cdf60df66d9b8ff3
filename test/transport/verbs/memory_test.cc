// What is pinned, and how: the rings, and callers' buffers.

#include <gmock/gmock.h>
#include <unistd.h>

#include <cerrno>
#include <thread>

#include "test/transport/verbs/fabric.h"

namespace wigwag::detail::verbs {
namespace {

using transport::Bytes;
using transport::Data;

class ModelMemory : public test::ModelTest {
 protected:
  static Options optionsFor(const std::string& devices) {
    Options options;
    options.transport = Transport::kVerbs;
    options.rdmaDevices = devices;
    return options;
  }

  // Returns the pool of its rings.
  std::shared_ptr<RingPool> formGroup(std::size_t ranks) {
    std::vector<connect::Endpoint> members(ranks);
    for (std::uint64_t id = 0; auto& member : members) member.id = ++id;
    provider_.emplace(optionsFor("roce0,roce1"));
    provider_->prepareGroup(members[0], members, budget_).commit({});
    return provider_->statusOf(members[1].id).rings;
  }

  MemoryBudget budget_{Options().memoryLimit};
  std::optional<VerbsProvider> provider_;
};

TEST_F(ModelMemory, RingsAreAsLargeInAnyGroupAndPinnedOnlyForLinks) {
  for (const std::size_t ranks : {64, 768, 16'384}) {
    const auto pool = formGroup(ranks);
    EXPECT_EQ(model_.pinnedBytes(), 0);
    EXPECT_GE(pool->unused(), 2 << 20) << "for pinning single transfers";
    std::vector<std::unique_ptr<RingBlock>> blocks;
    while (blocks.size() < 28) blocks.push_back(pool->takeBlock(blocks.size()));
    EXPECT_EQ(blocks.front()->bytes().size(), 512 << 10) << ranks;
    EXPECT_EQ(blocks.back()->bytes().size(), 128 << 10) << ranks;
  }
}

TEST_F(ModelMemory, RingsGoOnFromTheMemoryLimitOnceTheirPoolIsEmptyAndComeBack) {
  const auto pool = formGroup(16'384);
  const std::size_t granted = budget_.granted();
  std::vector<std::unique_ptr<RingBlock>> blocks;
  EXPECT_THROW(for (;;) blocks.push_back(pool->takeBlock(blocks.size())), ResourceError);
  EXPECT_GT(blocks.size(), 3000);
  EXPECT_NO_THROW(pool->takeBlock(blocks.size() - 1)) << "a link that is replaced";
  EXPECT_LE(model_.pinnedBytes(), 2 * Options().memoryLimit) << "two devices";
  const std::size_t first = blocks.front()->bytes().size();
  blocks.clear();
  EXPECT_EQ(budget_.granted(), granted);
  EXPECT_EQ(pool->takeBlock(0)->bytes().size(), first);
}

TEST_F(ModelMemory, ARingThatReplacesAnotherIsAsLargeAndCostsMoreOnlyWhileBothLast) {
  const auto pool = formGroup(2);
  const std::size_t granted = budget_.granted();
  std::unique_ptr<RingBlock> block = pool->takeBlock(0);
  for (const bool isLinkMade : {true, false, true}) {
    std::unique_ptr<RingBlock> next = pool->takeBlock(0);
    EXPECT_EQ(next->bytes().size(), RingPool::kMostBlock);
    EXPECT_EQ(budget_.granted(), granted + RingPool::kMostBlock);
    if (isLinkMade) block.swap(next);
    next.reset();
    EXPECT_EQ(budget_.granted(), granted);
  }
}

TEST_F(ModelMemory, ARingIsReplacedAlsoWithNothingLeftOfTheMemoryLimit) {
  const auto pool = formGroup(2);
  const std::unique_ptr<RingBlock> block = pool->takeBlock(0);
  const MemoryBudget::Grant rest = budget_.grant(0, budget_.left(), 1);
  EXPECT_EQ(pool->takeBlock(0)->bytes().size(), RingPool::kLeastBlock);
}

TEST_F(ModelMemory, ACallPinsOnlyOnTheDevicesOfItsLinksAndWithRelaxedOrdering) {
  formGroup(2);
  const Data data(1 << 20);
  const std::array buffers{Bytes(data)};
  const auto call = provider_->registerForCall({buffers, 256 << 10, 2}, budget_);
  model_.watch(data.data(), data.size());
  MemoryRegistry& registry = *provider_->registry();
  for (int again = 0; again < 2; ++again) EXPECT_TRUE(registry.find(data, Access::kRead, 0b10));
  ASSERT_EQ(model_.regionsOfWatched().size(), 1);
  EXPECT_TRUE(model_.regionsOfWatched()[0].isRelaxed);
  const auto pin = registry.find(data, Access::kRead, 0b01);
  ASSERT_TRUE(pin);
  EXPECT_TRUE(pin->covers(data, Access::kRead, 0b11));
}

TEST_F(ModelMemory, ACallThatCouldPinOnlyShortRangesPinsNothing) {
  formGroup(2);
  const Data data(40 << 20);
  const std::array buffers{Bytes(data)};
  EXPECT_FALSE(provider_->registerForCall({buffers, 256 << 10, /*positions=*/68}, budget_));
}

TEST_F(ModelMemory, WithoutCopyOnForkNoPageIsPinnedThatABufferSharesWithOtherData) {
  const auto page = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  const Data data = transport::patternOf(8, 3 << 20);
  const Bytes buffer = Bytes(data).subspan(3, data.size() - 8);
  for (const int forkInitError : {0, EINVAL}) {
    model_.copyOnFork(false, forkInitError);
    const test::RdmaPair pair(test::fabric().joined);
    model_.watch(data.data(), data.size());
    for (const std::string_view way : {"registered", "call", "transfer"}) {
      std::shared_ptr<void> held;
      if (way == "registered") held = pair.registerWith(0, buffer);
      if (way == "call")
        held = pair.providerOf(0).registerForCall({{&buffer, 1}, 256 << 10, 1}, budget_);
      const std::jthread sender([&] {
        for (std::size_t at = 0; at < buffer.size(); at += 600'000)
          transport::sendAll(*pair.links.a, buffer.subspan(at, std::min<std::size_t>(
                                                                   600'000, buffer.size() - at)));
      });
      EXPECT_TRUE(std::ranges::equal(transport::receiveAll(*pair.links.b, buffer.size()), buffer));
    }
    EXPECT_EQ(model_.bytesReadFromWatched() > buffer.size() / 2, forkInitError == 0);
    for (const test::Model::Region& region : model_.regionsOfWatched()) {
      const auto from = reinterpret_cast<std::uintptr_t>(region.data);
      EXPECT_EQ(forkInitError, 0);
      EXPECT_GE(from / page * page, reinterpret_cast<std::uintptr_t>(buffer.data()));
      EXPECT_LE((from + region.bytes + page - 1) / page * page,
                reinterpret_cast<std::uintptr_t>(buffer.data() + buffer.size()));
    }
  }
}

}  // namespace
}  // namespace wigwag::detail::verbs
