#include "test/gloo_cuda/rig.h"

#include <cstdlib>
#include <cstring>
#include <thread>

#include "core/os/dynamic_library.h"
#include "core/wait.h"
#include "gloo_cuda/group/cuda_group.h"

namespace wigwag::test {
namespace {

class HostRig final : public Rig {
 public:
  CudaCommunicator join(Communicator& world, const CudaFailureDomain* /*domain*/) override {
    return CudaCommunicator::onHost(world);
  }

  std::shared_ptr<std::byte> allocate(std::size_t bytes, bool /*isElsewhere*/) override {
    const auto owner = std::make_shared_for_overwrite<std::byte[]>(bytes);
    return {owner, owner.get()};
  }

  cudaStream_t newStream() override { return nullptr; }
  void synchronize(cudaStream_t /*stream*/) override {}
  void follow(cudaStream_t /*stream*/, cudaStream_t /*earlier*/) override {}

  void copyNow(void* to, const void* from, std::size_t bytes, cudaStream_t /*stream*/) override {
    using detail::gpu::Word;
    // It may be a failure flag, which the host can set at any time.
    const bool isWord = bytes == sizeof(Word) && reinterpret_cast<Word>(from) % sizeof(Word) == 0;
    const Word word = isWord ? detail::gpu::loadWord(*static_cast<const Word*>(from)) : 0;
    if (bytes > 0) std::memcpy(to, isWord ? &word : from, bytes);
  }

  void copyLater(void* to, const void* from, std::size_t bytes, std::chrono::milliseconds delay,
                 cudaStream_t stream) override {
    std::this_thread::sleep_for(delay);
    copyNow(to, from, bytes, stream);
  }

  Graph capture(cudaStream_t /*stream*/, const std::function<void()>& enqueue) override {
    return [enqueue](cudaStream_t) { enqueue(); };
  }
};

std::unique_ptr<Rig> rigFor(const Setting& setting, int rank,
                            const std::shared_ptr<SimulatedMachine>& machine) {
  if (setting.hasHostRank && rank == setting.size - 1) return makeHostRig();
  if (!setting.isReal) return makeSimulatedRig(machine, rank);
  return makeCudaRig(setting.path == CudaPath::kDirect ? 0 : rank % cudaDeviceCount());
}

const char* hostsRdmaDevice() { return std::getenv("WIGWAG_TEST_RDMA_JOINED"); }

void expectVerbsToAllPeers(const Communicator& world) {
  const detail::communicator::Group& group = detail::communicator::Group::of(world);
  for (int peer = 0; peer < world.size(); ++peer) {
    EXPECT_TRUE(peer == world.rank() || group.transportTo(peer) == "verbs");
  }
}

}  // namespace

std::unique_ptr<Rig> makeHostRig() { return std::make_unique<HostRig>(); }

Model* verbsModel() {
  static Model* const model = []() -> Model* {
    const char* const moved = std::getenv("WIGWAG_TEST_RDMA_MODEL");
    const std::string path = moved != nullptr ? moved : WIGWAG_VERBS_MODEL;
    if (path.empty() || hostsRdmaDevice() != nullptr) return nullptr;
    detail::os::DynamicLibrary library({path});
    const auto modelOf = library.require<decltype(wigwagRdmaModel)>("wigwagRdmaModel");
    if (modelOf == nullptr) throw std::runtime_error(library.error());
    return modelOf();
  }();
  return model;
}

// WIGWAG_TIMEOUT makes a hang end sooner.
CudaCommunicator Rank::join() {
  CudaCommunicator joined = rig.join(world, nullptr);
  joined.setTimeout(std::min(Options::fromEnvironment().timeout, testOptions().timeout));
  world.barrier();  // or a failure that a test causes at once may end a slower rank's set-up
  return joined;
}

bool Rank::usesNccl() const {
  return detail::gpu::group::CudaGroup::of(gpu).pathChoice().usesNccl();
}

Array Rank::put(ConstBuffer values, std::size_t skew, bool isElsewhere) {
  Array array{rig.allocate(values.bytes() + skew + 1, isElsewhere), {}};
  array.view = Buffer(array.memory.get() + skew, values.count(), values.type());
  rig.copyNow(array.view.data(), values.data(), values.bytes(), stream);
  return array;
}

std::jthread Rank::holdBack(int late, const CudaCommunicator& communicator) {
  if (rank == late) {
    world.barrier();
    return {};
  }
  const auto& control = detail::gpu::group::CudaGroup::of(communicator).workspace().control();
  const auto lastEnqueued = [&control] {
    detail::call::Signature::Words words{};
    std::ranges::transform(control.enqueued, words.begin(), detail::gpu::loadWord);
    return words;
  };
  return std::jthread([this, lastEnqueued, before = lastEnqueued()](const std::stop_token& stop) {
    detail::waitUntil([&] { return lastEnqueued() != before || stop.stop_requested(); });
    world.barrier();
  });
}

bool Rank::sumsCorrectly(CudaCommunicator& communicator, std::size_t count) {
  const Array data = put(patternOf<float>(rank, count));
  communicator.allreduce(data, stream);
  const bool isRight = areEqual(get<float>(data), sumOfPatterns<float>(size, count));
  communicator.check();
  return isRight;
}

void runOn(const Setting& setting, const std::function<void(Rank&)>& body, bool isReproducible) {
  Options options = testOptions();
  options.cudaPath = setting.path;
  options.memoryLimit = setting.memoryLimit;
  options.reproducible = isReproducible;
  // The simulated settings share a process, where the first libibverbs that is loaded stays.
  if ((!setting.isReal || setting.isOverVerbs) && verbsModel() != nullptr) {
    verbsModel()->hideDevices(!setting.isOverVerbs);
  }
  if (setting.isOverVerbs) {
    const char* const device = verbsModel() != nullptr ? "roce0" : hostsRdmaDevice();
    if (device == nullptr) GTEST_SKIP() << "this Wigwag was built without verbs";
    options.transport = Transport::kVerbs;
    options.rdmaDevices = device;
  }
  const std::shared_ptr<SimulatedMachine> machine = makeSimulatedMachine(setting);
  const auto run = [&](Communicator& world) {
    const std::unique_ptr<Rig> rig = rigFor(setting, world.rank(), machine);
    Rank rank{setting, world, *rig};
    body(rank);
    world.barrier();
    if (setting.isOverVerbs) expectVerbsToAllPeers(world);
  };
  const char* const ownRank = std::getenv(kRankVariable);
  if (ownRank == nullptr) return runRanks(setting.size, setting.placement, run, options);

  static const auto store = std::make_shared<FileStore>(std::getenv(kStoreVariable));
  const int rank = std::atoi(ownRank);
  SCOPED_TRACE("rank " + std::to_string(rank));
  Communicator world(store, rank, setting.size, place(options, setting.placement, rank));
  run(world);
}

}  // namespace wigwag::test
