// Draws everything at random and compares with the reference. The seed is fixed; to search further,
// pass --gtest_random_seed=N, or --gtest_repeat=N, which moves on to the next seed each time.

#include <gtest/gtest.h>

#include <array>
#include <random>

#include "test/communicator/collectives/scenario.h"

namespace wigwag::test {
namespace {

class Draw {
 public:
  explicit Draw(std::uint64_t seed) : random_(seed) {}

  std::size_t below(std::size_t limit) { return random_() % limit; }
  bool oneIn(std::size_t chances) { return below(chances) == 0; }

  template <class Enum>
  Enum upTo(Enum last) {
    return static_cast<Enum>(below(static_cast<std::size_t>(last) + 1));
  }

  // Each order of magnitude is as likely as any other, and powers of two are favoured.
  std::size_t bytes() {
    const std::size_t power = std::size_t{1} << below(19);
    return oneIn(3) ? power - 1 + below(3) : below(2 * power);
  }

 private:
  std::mt19937_64 random_;
};

Scenario drawScenario(Draw& draw, int ranks, bool reproducible) {
  Scenario scenario;
  scenario.call = draw.upTo(Call::kBarrier);
  do {
    scenario.type = draw.upTo(DataType::kOpaque);
    scenario.op = draw.upTo(ReduceOp::kCustom);
  } while (!makesSense(scenario.type, scenario.op));
  scenario.count = draw.bytes() / elementSizeOf(scenario.type) / (draw.oneIn(4) ? 1 : ranks);
  // A rank's replicas may be reduced before they meet the other ranks'.
  const bool isOrdered = reproducible && scenario.call != Call::kAllreduceReplicas;
  scenario.values = isOrdered ? Values::kRough : Values::kExact;
  scenario.root = static_cast<int>(draw.below(ranks));
  scenario.inPlace = draw.oneIn(2);
  scenario.async = draw.oneIn(3);
  scenario.misaligned = draw.oneIn(2);
  scenario.seed = draw.below(1'000'000);
  return scenario;
}

void checkRandomJob(Draw& draw) {
  const int ranks = 1 + static_cast<int>(draw.below(9));
  Options options = testOptions();
  options.algorithm = draw.oneIn(2) ? Algorithm::kAuto : draw.upTo(Algorithm::kHierarchical);
  options.reproducible = options.algorithm == Algorithm::kAuto && draw.oneIn(2);
  if (draw.oneIn(3)) options.memoryLimit = (1 << 20) + draw.below(3 << 20);

  std::string hosts;  // a letter for each rank
  const std::size_t hostCount = draw.oneIn(3) ? 1 : 1 + draw.below(ranks);
  for (int rank = 0; rank < ranks; ++rank) hosts += static_cast<char>('a' + draw.below(hostCount));
  if (draw.oneIn(8)) options.transport = Transport::kTcp;

  std::vector<Case> cases;
  for (int i = 0; i < 20; ++i) {
    cases.emplace_back(drawScenario(draw, ranks, options.reproducible), ranks);
  }
  const auto store = std::make_shared<MemoryStore>();
  runThreads(ranks, [&](int rank) {
    SCOPED_TRACE("hosts " + hosts + ", " + describe(options));
    Options own = options;
    own.hostId = hosts[rank];
    Communicator world(store, rank, ranks, own);
    for (const Case& next : cases) next.check(world);
  });
}

TEST(Property, RandomCallsMatchTheReference) {
  static int repeats = 0;
  const int seed = testing::GTEST_FLAG(random_seed) + repeats++;
  Draw draw(seed);
  for (int job = 0; job < (WIGWAG_SANITIZED ? 15 : 60); ++job) {
    checkRandomJob(draw);
    ASSERT_FALSE(HasFailure()) << "in job " << job << " of --gtest_random_seed=" << seed;
  }
}

}  // namespace
}  // namespace wigwag::test
