// Links over TCP and TLS that break, and the memory that it takes to mend them.

#include <gmock/gmock.h>

#include <latch>
#include <list>

#include "communicator/context.h"
#include "communicator/group.h"
#include "core/wait.h"
#include "test/transport/healing_contract.h"
#include "transport/resume/resend_buffer.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;

INSTANTIATE_TEST_SUITE_P(, Healing, testing::Values(HealingKind{"Tcp", {}}), nameOfHealingKind);

#ifdef WIGWAG_CERTIFICATES
void useTls(Options& options, int /*rank*/) {
  options.tlsCertificate = WIGWAG_CERTIFICATES "rank.pem";
  options.tlsAuthority = WIGWAG_CERTIFICATES "authority.crt";
}

INSTANTIATE_TEST_SUITE_P(Tls, Healing, testing::Values(HealingKind{"Tls", useTls}),
                         nameOfHealingKind);
#endif

void runOverTcp(std::span<LinkFaults> faults, const std::function<void(Communicator&)>& body,
                Options options = testOptions()) {
  options.log = LogLevel::kOff;
  runFaultyRanks(faults, [&](int rank) { return place(options, Placement::kTcp, rank); }, body);
}

// Every byte of the three headers, and the first and last of the elements.
TEST(Checksums, KeepEveryFlippedBitFromTheResult) {
  for (std::uint64_t position = 0; position < 72; ++position) {
    SCOPED_TRACE(position);
    std::array<LinkFaults, 2> faults;
    faults[0].flipAt = position;
    runOverTcp(faults, [](Communicator& world) {
      std::vector<int> values = patternOf<int>(world.rank(), 2);
      world.allreduce(std::span(values));
      EXPECT_EQ(values, sumOfPatterns<int>(2, 2));
      if (world.rank() == 1) {
        EXPECT_EQ(faultCountsOf(world, 0).linkBreaks, 1);
      }
    });
  }
}

TEST(ResendMemory, CountsTowardsTheLimitAndIsGivenBack) {
  std::array<LinkFaults, 2> faults;
  Options options = testOptions();
  options.memoryLimit = 8 << 20;
  std::latch taken(1);
  std::latch sent(1);
  runOverTcp(
      faults,
      [&](Communicator& world) {
        const detail::MemoryBudget& budget =
            detail::communicator::Group::of(world).context().budget();
        const std::size_t before = budget.granted();
        std::vector<int> values = patternOf<int>(world.rank(), 5'000'000);
        if (world.rank() == 1) taken.wait();  // or the memory may be given back before it is seen
        const Request request = world.broadcastAsync(std::span(values), 0);
        std::size_t most = before;
        const auto watchUntil = [&](const std::function<bool()>& isMet) {
          return detail::waitUntil(
              [&] {
                most = std::max(most, budget.granted());
                return isMet();
              },
              detail::deadlineAfter(60s));
        };
        if (world.rank() == 0) {
          EXPECT_TRUE(watchUntil([&] { return most > before; }));
          taken.count_down();
          EXPECT_TRUE(watchUntil([&] { return request.isDone(); }));
        }
        request.wait();
        EXPECT_TRUE(values == patternOf<int>(0, values.size()));
        if (world.rank() == 1) return sent.wait();
        EXPECT_LE(most - before, options.memoryLimit / 4);
        EXPECT_TRUE(detail::waitUntil([&] { return budget.granted() == before; },
                                      detail::deadlineAfter(60s)));
        sent.count_down();
      },
      options);
}

TEST(ResendMemory, OfHundredsOfLinksIsAllCountedAndHoldsAMessageForEach) {
  constexpr std::size_t kLimit = 64 << 20;
  detail::MemoryBudget budget(kLimit);
  detail::resume::ResendPool pool(budget, kLimit);
  pool.reserve();
  const std::vector<std::byte> message(20'000);
  const std::array buffers{std::span(message)};
  std::list<detail::resume::ResendBuffer> links;
  for (std::size_t kept = message.size(); links.size() < 400; kept += message.size()) {
    ASSERT_EQ(links.emplace_back(pool).append(detail::transport::GatherCursor(buffers), kLimit),
              message.size());
    ASSERT_GE(budget.granted(), kept);
  }
  EXPECT_LE(budget.granted(), kLimit / 3);
}

TEST(ResendMemory, IsDoneWithoutWhenTheLimitIsUsedUp) {
  std::array<LinkFaults, 2> faults;
  faults[0].resetAt = 1'000'001;
  runOverTcp(faults, [](Communicator& world) {
    detail::MemoryBudget& budget = detail::communicator::Group::of(world).context().budget();
    const std::size_t left = testOptions().memoryLimit - budget.granted();
    const detail::MemoryBudget::Grant all = budget.grant(left, left, 1);
    std::vector<int> values = patternOf<int>(world.rank(), 1'000'001);
    world.allreduce(std::span(values));
    EXPECT_TRUE(values == sumOfPatterns<int>(2, values.size()));
  });
}

}  // namespace
}  // namespace wigwag::test
