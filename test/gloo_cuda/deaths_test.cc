// A rank's death on the simulated device, with real processes, on the paths that they can share.

#include <gmock/gmock.h>
#include <unistd.h>

#include "communicator/group.h"
#include "test/gloo_cuda/rig.h"
#include "test/support/processes.h"

namespace wigwag::test {
namespace {

class SimulatedDeath : public testing::TestWithParam<Setting> {};

INSTANTIATE_TEST_SUITE_P(
    , SimulatedDeath,
    testing::Values(Setting{.name = "Kernels", .size = 3, .path = CudaPath::kHost},
                    Setting{
                        .name = "Gates", .size = 3, .path = CudaPath::kHost, .isProcesses = true},
                    Setting{.name = "Proxy", .size = 3, .placement = Placement::kTcp}),
    testing::PrintToStringParamName());

TEST_P(SimulatedDeath, FailsNothingUntilACallWaitsForTheDeadRank) {
  const Setting& setting = GetParam();
  Options options = testOptions();
  options.cudaPath = setting.path;
  const Shared<std::atomic<int>> healthy;
  const Shared<std::atomic<int>> failed;
  const auto meet = [](std::atomic<int>& arrived) {
    ++arrived;
    waitUntil([&] { return arrived == 2; });
  };
  const auto body = [&](Communicator& world) {
    const std::unique_ptr<Rig> rig = makeSimulatedRig(makeSimulatedMachine(setting), world.rank());
    Rank r{setting, world, *rig};
    const bool isRight = r.sumsCorrectly(r.gpu);
    if (r.rank == 2) _exit(isRight ? 0 : 1);
    EXPECT_TRUE(isRight);
    waitUntil([&] { return detail::communicator::Group::of(world).health().hasDied(2); });

    const Array data = r.put(patternOf<float>(r.rank, 1001));
    r.rank == 0 ? r.gpu.send(data, 1, r.stream) : r.gpu.receive(data, 0, r.stream);
    EXPECT_EQ(r.get<float>(data), patternOf<float>(0, 1001));
    r.gpu.check();
    meet(*healthy);

    const auto start = std::chrono::steady_clock::now();
    const std::string error = errorOf<PeerError>([&] {
      if (r.rank == 0) r.sumsCorrectly(r.gpu);
      waitUntil([&] {
        r.gpu.check();
        return false;
      });
    });
    EXPECT_LT(std::chrono::steady_clock::now() - start, std::chrono::seconds(1));
    EXPECT_THAT(error, testing::ContainsRegex("rank 2 \\(.*\\) died"));
    meet(*failed);
  };
  RankProcesses(setting.size, setting.placement, body, options).joinAllBut();
}

}  // namespace
}  // namespace wigwag::test
