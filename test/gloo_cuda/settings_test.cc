// Where the promises are tried. A setting on a real GPU runs in processes of its own, which this
// program starts from itself: CUDA reads its variables once, and does not survive a fork.

#include <gmock/gmock.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <set>
#include <thread>

#include "gloo_cuda/group/path_choice.h"
#include "gloo_cuda/nccl/nccl_api.h"
#include "test/gloo_cuda/rig.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using enum CudaPath;
using enum Placement;

// So little that modest buffers take several slices.
constexpr std::size_t kTight = std::size_t{1} << 20;

std::string route(const std::string& path, const std::string& wait) {
  return path + " path, and wait " + wait;
}

const std::string kDirectSpin = route("the direct", "in kernels");
const std::string kDirectGates = route("the direct", "in the stream");
const std::string kDirectBlock = route("the direct", "on the host");
const std::string kFusedSpin = route("the fused", "in kernels");
const std::string kFusedGates = route("the fused", "in the stream");
const std::string kProxySpin = route("the proxy", "in kernels");
const std::string kProxyGates = route("the proxy", "in the stream");
const std::string kProxyBlock = route("the proxy", "on the host");

std::vector<Setting> simulatedSettings() {
  std::vector<Setting> settings = {
      {"Alone", 1, kDirectSpin},
      {"Threads", 3, kDirectSpin},
      {"ThreadsThroughHost", 3, kFusedSpin, kHost},
      {"ThreadsOverTcp", 3, kProxySpin, kAuto, kUnevenHosts},
      {.name = "ThreadsOverVerbs",
       .size = 3,
       .route = kProxySpin,
       .placement = kTcp,
       .isOverVerbs = true},
      {.name = "Processes", .size = 3, .route = kDirectGates, .isProcesses = true},
      {.name = "TwoProcesses", .route = kDirectGates, .isProcesses = true},
      {.name = "ProcessesWithoutIpc",
       .route = kFusedGates,
       .isProcesses = true,
       .refusesIpc = true},
      {.name = "ProcessesOverTcp", .route = kProxyGates, .placement = kTcp, .isProcesses = true},
      {.name = "OneQueue", .size = 3, .route = kDirectBlock, .isSerialised = true},
      {.name = "OneQueueOverTcp", .route = kProxyBlock, .placement = kTcp, .isSerialised = true},
      {.name = "Mixed", .route = kFusedSpin, .hasHostRank = true},
      {.name = "NcclWithOneQueue",
       .route = "NCCL",
       .isProcesses = true,
       .hasOwnGpus = true,
       .isSerialised = true},
      {.name = "Nccl",
       .size = 3,
       .route = "NCCL",
       .placement = kUnevenHosts,
       .isProcesses = true,
       .hasOwnGpus = true},
  };
  for (Setting& setting : settings) setting.memoryLimit = kTight;
  // Together, these have every algorithm, every path and every way of waiting.
  const std::set<std::string> sanitized = {"Threads", "ThreadsThroughHost", "TwoProcesses",
                                           "OneQueueOverTcp", "Nccl"};
  std::erase_if(settings, [&](const Setting& setting) {
    return WIGWAG_SANITIZED && !sanitized.contains(setting.name);
  });
  return settings;
}

std::vector<Setting> realSettings() {
  const std::vector<std::string> blocking = {"CUDA_LAUNCH_BLOCKING=1"};
  const std::vector<std::string> oneQueue = {"CUDA_DEVICE_MAX_CONNECTIONS=1"};
  std::vector<Setting> settings = {
      {"Alone", 1, kDirectSpin},
      {"Threads", 2, kDirectSpin},
      {.name = "FourThreads",
       .size = 4,
       .route = kDirectSpin,
       .path = kDirect,
       .memoryLimit = kTight},
      {"ThreadsThroughHost", 3, kFusedSpin, kHost},
      {"ThreadsOverTcp", 3, kProxySpin, kAuto, kUnevenHosts},
      {.name = "ThreadsOverVerbs",
       .size = 3,
       .route = kProxySpin,
       .placement = kTcp,
       .isOverVerbs = true},
      {.name = "Processes", .size = 2, .route = kDirectGates, .isProcesses = true},
      {.name = "ProcessesWithSmallSlots",
       .route = kDirectGates,
       .isProcesses = true,
       .memoryLimit = kTight},
      {.name = "ProcessesThroughHost",
       .size = 3,
       .route = kFusedGates,
       .path = kHost,
       .isProcesses = true,
       .memoryLimit = 4 * kTight},
      {.name = "ProcessesOverTcp", .route = kProxyGates, .placement = kTcp, .isProcesses = true},
      {.name = "LaunchBlocking",
       .size = 3,
       .route = kDirectBlock,
       .isSerialised = true,
       .environment = blocking},
      {.name = "LaunchBlockingProcesses",
       .route = kDirectGates,
       .isProcesses = true,
       .isSerialised = true,
       .environment = blocking},
      {.name = "OneQueueOverTcp",
       .route = kProxyBlock,
       .placement = kTcp,
       .isSerialised = true,
       .environment = oneQueue},
      {.name = "OneQueueProcesses",
       .route = kDirectGates,
       .isProcesses = true,
       .isSerialised = true,
       .environment = oneQueue},
      {.name = "Mixed", .size = 3, .route = kFusedSpin, .hasHostRank = true},
      {.name = "MixedOverTcp", .route = kProxySpin, .placement = kTcp, .hasHostRank = true},
      {"NcclAlone", 1, "NCCL", kNccl},
      {.name = "Nccl", .route = "NCCL", .isProcesses = true, .hasOwnGpus = true},
      {.name = "NcclWithOneQueue",
       .route = "NCCL",
       .isProcesses = true,
       .hasOwnGpus = true,
       .isSerialised = true,
       .environment = oneQueue},
      {.name = "NcclOnTwoHosts",
       .size = 3,
       .route = "NCCL",
       .placement = kUnevenHosts,
       .isProcesses = true,
       .hasOwnGpus = true},
  };
  for (Setting& setting : settings) setting.isReal = true;
  return settings;
}

std::vector<Setting> ownSetting() {
  const char* const name = std::getenv(kSettingVariable);
  std::vector<Setting> settings = realSettings();
  std::erase_if(settings, [&](const Setting& any) { return name == nullptr || any.name != name; });
  return settings;
}

const testing::PrintToStringParamName kByName;
INSTANTIATE_TEST_SUITE_P(Simulated, Promises, testing::ValuesIn(simulatedSettings()), kByName);
INSTANTIATE_TEST_SUITE_P(Child, Promises, testing::ValuesIn(ownSetting()), kByName);
INSTANTIATE_TEST_SUITE_P(Child, CudaPromises, testing::ValuesIn(ownSetting()), kByName);
INSTANTIATE_TEST_SUITE_P(Child, CudaKills, testing::ValuesIn(ownSetting()), kByName);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(CudaPromises);
GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(CudaKills);

// Under --gtest_shuffle, all children take their tests in one random order.
pid_t startChild(const Setting& setting, int rank, const std::string& store,
                 const std::string& tests) {
  std::vector<std::string> variables = setting.environment;
  variables.push_back(std::string(kSettingVariable) + "=" + setting.name);
  if (setting.isProcesses) {
    variables.push_back(std::string(kRankVariable) + "=" + std::to_string(rank));
    variables.push_back(std::string(kStoreVariable) + "=" + store);
  }
  // NCCL takes two ranks on one GPU only if it believes them to be on different hosts.
  if (setting.hasOwnGpus && setting.size > cudaDeviceCount()) {
    variables.push_back("WIGWAG_GPU_ID=" + std::to_string(rank));
    variables.push_back("NCCL_HOSTID=" + std::to_string(rank));
    variables.insert(variables.end(), {"NCCL_SOCKET_IFNAME=lo", "NCCL_IB_DISABLE=1"});
  }
  std::vector<char*> environment;
  for (std::string& variable : variables) environment.push_back(variable.data());
  for (char** inherited = environ; *inherited != nullptr; ++inherited) {
    environment.push_back(*inherited);
  }
  environment.push_back(nullptr);

  std::string program = std::filesystem::read_symlink("/proc/self/exe");
  std::string filter = "--gtest_filter=" + tests;
  std::string brevity = rank == 0 ? "--gtest_brief=0" : "--gtest_brief=1";
  std::string order = GTEST_FLAG_GET(shuffle) ? "--gtest_shuffle=1" : "--gtest_shuffle=0";
  std::string seed =
      "--gtest_random_seed=" + std::to_string(testing::UnitTest::GetInstance()->random_seed());
  char* arguments[] = {program.data(), filter.data(), brevity.data(),
                       order.data(),   seed.data(),   nullptr};
  pid_t child = 0;
  EXPECT_EQ(posix_spawn(&child, program.c_str(), nullptr, nullptr, arguments, environment.data()),
            0);
  return child;
}

void runInChildren(const Setting& setting, const std::string& tests, bool killsRankOne) {
  std::string store = testing::TempDir() + "wigwag-XXXXXX";
  ASSERT_NE(mkdtemp(store.data()), nullptr);
  std::vector<pid_t> children;
  for (int rank = 0; rank < (setting.isProcesses ? setting.size : 1); ++rank) {
    children.push_back(startChild(setting, rank, store, tests));
  }
  const auto deadline = std::chrono::steady_clock::now() + 5min;
  for (const pid_t child : children) {
    int status = -1;
    bool isOverdue = false;
    while (child > 0 && waitpid(child, &status, WNOHANG) == 0) {
      isOverdue = std::chrono::steady_clock::now() > deadline;
      if (isOverdue) kill(child, SIGKILL);
      std::this_thread::sleep_for(10ms);
    }
    const bool isKilled = killsRankOne && !isOverdue && child == children[1];
    EXPECT_EQ(status, isKilled ? SIGKILL : 0);
  }
  std::filesystem::remove_all(store);
}

class Gpu : public testing::TestWithParam<Setting> {};

TEST_P(Gpu, KeepsThePromises) {
  const Setting& setting = GetParam();
  if (cudaDeviceCount() == 0) GTEST_SKIP() << "this machine has no GPU";
  try {
    if (setting.route == "NCCL") detail::gpu::nccl::NcclApi::load();
  } catch (const SetupError& error) {
    GTEST_SKIP() << error.what();
  }
  const char* const only = std::getenv("WIGWAG_TEST_FILTER");
  runInChildren(setting, std::string("Child/") + (only != nullptr ? only : "*") + "-*CudaKills*",
                /*killsRankOne=*/false);
  if (only != nullptr || !setting.isProcesses) return;
  runInChildren(setting, "Child/CudaKills.*", /*killsRankOne=*/true);
}

INSTANTIATE_TEST_SUITE_P(, Gpu, testing::ValuesIn(realSettings()), kByName);

// One GPU cannot show these choices.
TEST(Paths, TakeNcclOnlyWhereEachRankHasItsOwnGpuAndProcess) {
  using detail::gpu::devices::DeviceInfo;
  using detail::gpu::group::choosePath;
  using detail::gpu::group::wantsNccl;
  const auto on = [](char gpu, std::uint64_t context) {
    return DeviceInfo{.gpu = {gpu}, .context = context, .process = context, .queues = 8};
  };
  const std::vector apart = {on('a', 1), on('b', 2), on('c', 3)};
  const std::vector shared = {on('a', 1), on('a', 2), on('c', 3)};
  const std::vector oneHost = {0, 0, 0};
  EXPECT_TRUE(wantsNccl(apart, {}));
  EXPECT_FALSE(wantsNccl(std::span(apart).first(1), {}));
  EXPECT_FALSE(wantsNccl(apart, {.cudaPath = kHost}));
  EXPECT_FALSE(wantsNccl(apart, {.transport = Transport::kTcp}));
  EXPECT_FALSE(wantsNccl(shared, {}));
  std::vector threads = apart;
  threads[1].process = threads[0].process;
  EXPECT_FALSE(wantsNccl(threads, {}));
  EXPECT_EQ(choosePath(apart, oneHost, 0, kAuto).describe(), kFusedSpin);
  EXPECT_EQ(choosePath(shared, oneHost, 2, kAuto).describe(), kFusedGates);
  EXPECT_EQ(choosePath(shared, std::vector{0, 0, 1}, 2, kAuto).describe(), kProxySpin);
  EXPECT_THAT(errorOf<SetupError>([&] { choosePath(apart, oneHost, 0, kDirect); }),
              testing::HasSubstr("WIGWAG_CUDA_PATH=direct"));
}

TEST(Paths, KeepDataOffNcclsNetworkIfItMustBeEncryptedOrStayOnOthers) {
  using detail::gpu::group::whyNcclIsBarred;
  EXPECT_EQ(whyNcclIsBarred({}, /*spansHosts=*/true), "");
  EXPECT_EQ(whyNcclIsBarred({.tlsCertificate = "rank.pem"}, /*spansHosts=*/false), "");
  EXPECT_THAT(whyNcclIsBarred({.tlsCertificate = "rank.pem"}, /*spansHosts=*/true),
              testing::HasSubstr("TLS"));
  if (std::getenv("NCCL_SOCKET_IFNAME") != nullptr || std::getenv("GLOO_SOCKET_IFNAME") != nullptr)
    return;
  EXPECT_THAT(whyNcclIsBarred({.networkInterface = "ib0"}, /*spansHosts=*/true),
              testing::HasSubstr("NCCL_SOCKET_IFNAME"));
}

TEST(Paths, FailOnEveryRankIfAForcedOneCannotBeHad) {
  for (const CudaPath path : {kDirect, kNccl}) {
    Options options = testOptions();
    options.cudaPath = path;
    const auto body = [](Communicator& world) {
      EXPECT_THAT(errorOf<SetupError>([&] { CudaCommunicator::onHost(world); }),
                  testing::HasSubstr("WIGWAG_CUDA_PATH"));
      world.barrier();
    };
    runRanks(2, kOneHost, body, options);
  }
}

TEST(HostRanks, EndABlockedCallOnInterrupt) {
  std::atomic<bool> isInterrupted = false;
  Options options = testOptions();
  options.interruptCheck = [&] {
    if (isInterrupted.exchange(false)) throw std::domain_error("Ctrl-C");
  };
  const auto store = std::make_shared<MemoryStore>();
  runThreads(2, [&](int rank) {
    Communicator world(store, rank, 2, rank == 0 ? options : testOptions());
    CudaCommunicator gpu = CudaCommunicator::onHost(world);
    if (rank == 0) {
      isInterrupted = true;
      EXPECT_THROW(gpu.barrier(nullptr), std::domain_error);
      EXPECT_THAT(errorOf<AbortError>([&] { gpu.check(); }), testing::HasSubstr("interrupted"));
    }
    world.barrier();
  });
}

TEST(WithoutGpu, EveryRankGetsAClearError) {
  if (cudaDeviceCount() > 0) GTEST_SKIP() << "there is a GPU";
  EXPECT_THAT(errorOf<CudaError>([] { CudaDevicePointer<float>::allocate(1); }),
              testing::HasSubstr("needs a GPU"));
  runRanks(2, kOneHost, [](Communicator& world) {
    EXPECT_THAT(errorOf<Error>([&] {
                  world.rank() == 0 ? CudaCommunicator::onHost(world) : CudaCommunicator(world);
                }),
                testing::HasSubstr("needs a GPU"));
  });
}

}  // namespace
}  // namespace wigwag::test
