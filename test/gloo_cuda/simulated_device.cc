// A GPU made of threads. It runs the kernels' own protocol code, a thread for each block, with
// delays drawn from GoogleTest's random seed. It proves nothing about the kernels' arithmetic.

#include <condition_variable>
#include <deque>
#include <future>
#include <list>
#include <map>
#include <mutex>
#include <random>
#include <thread>

#include "core/wait.h"
#include "core/wire.h"
#include "gloo_cuda/devices/host_block.h"
#include "gloo_cuda/devices/host_device.h"
#include "gloo_cuda/group/cuda_group.h"
#include "test/gloo_cuda/rig.h"
#include "test/gloo_cuda/simulated_nccl.h"

// NOLINTNEXTLINE(readability-identifier-naming): ThreadSanitizer's name
extern "C" void AnnotateBenignRaceSized(const char* file, int line, const volatile void* address,
                                        std::size_t bytes, const char* description);

namespace wigwag::test {
namespace simulation {

using namespace detail::gpu;
using Work = std::function<void()>;

// A hardware queue: it runs its work in order, whichever streams that comes from.
class Queue {
 public:
  ~Queue() { push(nullptr); }

  void push(Work work) {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(work));
    changed_.notify_one();
  }

 private:
  Work pop() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this] { return !waiting_.empty(); });
    Work work = std::move(waiting_.front());
    waiting_.pop_front();
    return work;
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Work> waiting_;
  std::jthread worker_{[this] {
    while (const Work work = pop()) work();
  }};
};

// A graph, as one chain.
struct Recording {
  ~Recording() {
    for (const Work& release : releases) release();
  }

  std::uint64_t id = 0;
  std::vector<Work> steps;
  std::vector<Work> releases;
};

struct SimulatedStream {
  void push(Work work) {
    if (const auto graph = recording.lock()) return graph->steps.push_back(std::move(work));
    ++*pending;
    queue->push([work = std::move(work), count = pending]() mutable {
      std::exchange(work, nullptr)();
      --*count;
    });
  }

  std::uint64_t id = 0;
  std::shared_ptr<Queue> queue;
  std::shared_ptr<std::atomic<int>> pending = std::make_shared<std::atomic<int>>();
  std::weak_ptr<Recording> recording;
};

SimulatedStream& simulated(devices::Stream stream) {
  return *reinterpret_cast<SimulatedStream*>(stream);
}

}  // namespace simulation

using detail::gpu::devices::Device;
using detail::gpu::devices::Memory;
using simulation::Queue;

class SimulatedMachine {
 public:
  explicit SimulatedMachine(const Setting& ofTest) : setting(ofTest) {}

  Memory allocate(std::size_t bytes, Device::Reach reach) {
    simulatedBytes += bytes;
    const std::shared_ptr<std::vector<std::byte>> owner(new std::vector<std::byte>(bytes),
                                                        [](auto* memory) {
                                                          simulatedBytes -= memory->size();
                                                          delete memory;
                                                        });
    const std::lock_guard lock(mutex_);
    std::erase_if(blocks_, [](const auto& entry) { return entry.second.owner.expired(); });
    blocks_[owner->data()] = {owner, bytes, reach};
    return {owner, owner->data()};
  }

  Device::Reach reach(const void* address) {
    const auto* const byte = static_cast<const std::byte*>(address);
    const std::lock_guard lock(mutex_);
    auto block = blocks_.upper_bound(byte);
    if (block == blocks_.begin()) return Device::Reach::kNone;
    --block;
    const bool isInside = byte < block->first + block->second.bytes;
    return isInside && !block->second.owner.expired() ? block->second.reach : Device::Reach::kNone;
  }

  // As with CUDA, a mapping keeps the memory alive.
  Memory map(std::byte* address) {
    const std::lock_guard lock(mutex_);
    const auto block = blocks_.find(address);
    const std::shared_ptr<void> owner =
        block != blocks_.end() ? block->second.owner.lock() : nullptr;
    if (!owner) throw CudaError("its owner has freed it");
    return {owner, address};
  }

  std::shared_ptr<Queue> queueForStream() {
    return setting.isSerialised && !setting.isProcesses ? onlyQueue_ : std::make_shared<Queue>();
  }

  const Setting& setting;
  std::atomic<std::uint64_t> ids = 0;

 private:
  struct Block {
    std::weak_ptr<void> owner;
    std::size_t bytes;
    Device::Reach reach;
  };

  std::mutex mutex_;
  std::map<const std::byte*, Block> blocks_;
  const std::shared_ptr<Queue> onlyQueue_ = std::make_shared<Queue>();
};

namespace simulation {

void runKernel(const protocol::KernelLaunch& launch, int blocks, std::uint64_t seed) {
  const auto runBlock = [&](int index) {
    std::minstd_rand random(detail::mix(seed, index));
    devices::runBlockOnHost(launch, index, blocks, [&] {
      if (random() % 64 == 0)
        std::this_thread::sleep_for(std::chrono::microseconds(random() % 100));
    });
  };
  // Starting a thread for each launch would take most of the time under a sanitizer.
  thread_local std::deque<Queue> multiprocessors;
  if (std::ssize(multiprocessors) < blocks - 1) multiprocessors.resize(blocks - 1);
  std::vector<std::future<void>> others;
  for (int index = 1; index < blocks; ++index) {
    const auto task = std::make_shared<std::packaged_task<void()>>([&, index] { runBlock(index); });
    others.push_back(task->get_future());
    multiprocessors[index - 1].push([task] { (*task)(); });
  }
  runBlock(0);
  for (const std::future<void>& other : others) other.wait();
}

class SimulatedDevice final : public devices::HostDevice {
 public:
  SimulatedDevice(std::shared_ptr<SimulatedMachine> machine, int rank)
      : machine_(std::move(machine)),
        seed_(detail::mix(testing::UnitTest::GetInstance()->random_seed(), rank)),
        info_{.gpu = {'g', machine_->setting.hasOwnGpus ? static_cast<char>(rank) : '0'},
              .context = machine_->setting.isProcesses ? rank + 1U : 1U,
              .process = machine_->setting.isProcesses ? rank + 1U : 1U,
              .multiprocessors = machine_->setting.isProcesses ? 2 : machine_->setting.size * 2,
              .queues = machine_->setting.isSerialised ? 1 : 8,
              .gpusInProcess = 2} {}

  const devices::DeviceInfo& info() const override { return info_; }

  devices::Memory allocate(std::size_t bytes) override {
    if (info_.context == 2 && bytes > machine_->setting.largestAllocation)
      throw ResourceError("out of memory");
    return machine_->allocate(bytes, Reach::kDirect);
  }

  // Only staging memory comes from here. Messages over shared-memory links order its accesses. Each
  // rank maps a link at an address of its own, so ThreadSanitizer cannot follow that.
  devices::Memory allocateUninitialised(std::size_t bytes) override {
    devices::Memory memory = allocate(bytes);
#if defined(__SANITIZE_THREAD__)
    AnnotateBenignRaceSized(__FILE__, __LINE__, memory.get(), bytes, "staging memory");
#endif
    return memory;
  }

  Reach reach(const void* address) override { return machine_->reach(address); }

  std::string exportMemory(const devices::Memory& memory) override {
    return detail::WireWriter().put(memory.get()).bytes();
  }

  devices::Memory importMemory(const std::string& handle) override {
    if (machine_->setting.refusesIpc) throw CudaError("this machine does not allow it");
    return machine_->map(detail::WireReader(handle).get<std::byte*>());
  }

  devices::StreamState inspect(devices::Stream stream) override {
    const auto recording = simulated(stream).recording.lock();
    return recording ? devices::StreamState{.capture = recording->id}
                     : devices::StreamState{.id = simulated(stream).id};
  }

  void launch(const protocol::KernelLaunch& launch, int blocks, devices::Stream stream) override {
    ++simulatedKernels;
    simulated(stream).push([launch, blocks, seed = seed_ = detail::mix(seed_, 1)] {
      runKernel(launch, blocks, seed);
    });
  }

  void copyMessage(const protocol::MessageCopy& copy, int blocks, devices::Stream stream) override {
    simulated(stream).push([=] { devices::HostDevice().copyMessage(copy, blocks, nullptr); });
  }

  void runReduceTask(protocol::ReduceTask* task, const protocol::KernelPlan& plan, int blocks,
                     devices::Stream stream) override {
    simulated(stream).push([task, blocks, kept = plan, reduction = *plan.custom]() mutable {
      kept.custom = &reduction;
      devices::HostDevice().runReduceTask(task, kept, blocks, nullptr);
    });
  }

  void upload(protocol::Word* to, std::span<const protocol::Word> words,
              devices::Stream stream) override {
    simulated(stream).push(
        [to, kept = std::vector(words.begin(), words.end())] { std::ranges::copy(kept, to); });
  }

  void copy(void* to, const void* from, std::size_t bytes, devices::Stream stream) override {
    simulated(stream).push([=] { devices::HostDevice().copy(to, from, bytes, nullptr); });
  }

  void runOnWords(std::span<const devices::WordOperation> operations,
                  devices::Stream stream) override {
    simulated(stream).push([kept = std::vector(operations.begin(), operations.end())] {
      devices::HostDevice().runOnWords(kept, nullptr);
    });
  }

  const nccl::NcclApi& loadNccl() override { return SimulatedNccl::api(); }

  std::shared_ptr<devices::Stream> makeStream() override {
    const auto owner = std::make_shared<std::pair<SimulatedStream, devices::Stream>>();
    owner->first = {++machine_->ids, machine_->queueForStream()};
    owner->second = reinterpret_cast<devices::Stream>(&owner->first);
    return {owner, &owner->second};
  }

  devices::Memory allocateOnStream(std::size_t bytes, devices::Stream stream) override {
    const devices::Memory memory = allocate(bytes);
    return {memory.get(), [memory, stream](std::byte*) { simulated(stream).push([memory] {}); }};
  }

  void attachToCapture(devices::Stream stream, Work onRelease) override {
    simulated(stream).recording.lock()->releases.push_back(std::move(onRelease));
  }

  bool isIdle(devices::Stream stream) override { return *simulated(stream).pending == 0; }

 private:
  std::shared_ptr<SimulatedMachine> machine_;
  std::uint64_t seed_;
  devices::DeviceInfo info_;
};

class SimulatedRig final : public Rig {
 public:
  SimulatedRig(std::shared_ptr<SimulatedMachine> machine, int rank)
      : machine_(std::move(machine)), rank_(rank) {}

  CudaCommunicator join(Communicator& world, const CudaFailureDomain* domain) override {
    return detail::gpu::group::CudaGroup::form(
        world, [this] { return std::make_unique<SimulatedDevice>(machine_, rank_); }, 0, domain);
  }

  std::unique_ptr<Device> makeDevice() override {
    return std::make_unique<SimulatedDevice>(machine_, rank_);
  }

  devices::Memory allocate(std::size_t bytes, bool isElsewhere) override {
    return machine_->allocate(
        bytes, isElsewhere ? devices::Device::Reach::kByCopy : devices::Device::Reach::kDirect);
  }

  devices::Stream newStream() override {
    return reinterpret_cast<devices::Stream>(
        &streams_.emplace_back(SimulatedStream{++machine_->ids, machine_->queueForStream()}));
  }

  void synchronize(devices::Stream stream) override {
    detail::waitUntil([&] { return *simulated(stream).pending == 0; });
  }

  void copyNow(void* to, const void* from, std::size_t bytes, devices::Stream stream) override {
    synchronize(stream);
    host_->copyNow(to, from, bytes, nullptr);
  }

  void copyLater(void* to, const void* from, std::size_t bytes, std::chrono::milliseconds delay,
                 devices::Stream stream) override {
    simulated(stream).push([=, this] { host_->copyLater(to, from, bytes, delay, nullptr); });
  }

  std::shared_ptr<void> block(devices::Stream stream) override {
    const auto release = std::make_shared<std::promise<void>>();
    simulated(stream).push([released = release->get_future().share()] { released.wait(); });
    return release;
  }

  void follow(devices::Stream stream, devices::Stream earlier) override {
    simulated(stream).recording = simulated(earlier).recording;
    if (!simulated(earlier).recording.expired()) return;
    const auto reached = std::make_shared<std::promise<void>>();
    const std::shared_future<void> signal = reached->get_future();
    simulated(earlier).push([reached] { reached->set_value(); });
    simulated(stream).push([signal] { signal.wait(); });
  }

  Graph capture(devices::Stream stream, const Work& enqueue) override {
    const auto recording = std::make_shared<Recording>();
    recording->id = ++machine_->ids;
    simulated(stream).recording = recording;
    enqueue();
    for (SimulatedStream& any : streams_) any.recording.reset();
    return [recording](devices::Stream on) {
      simulated(on).push([recording] {
        for (const Work& step : recording->steps) step();
      });
    };
  }

 private:
  std::shared_ptr<SimulatedMachine> machine_;
  int rank_;
  const std::unique_ptr<Rig> host_ = makeHostRig();
  std::list<SimulatedStream> streams_;
};

}  // namespace simulation

void launchOnSimulatedStream(cudaStream_t stream, std::function<void()> kernel) {
  simulation::simulated(stream).push(std::move(kernel));
}

bool isSimulatedStreamCaptured(cudaStream_t stream) {
  return !simulation::simulated(stream).recording.expired();
}

std::shared_ptr<SimulatedMachine> makeSimulatedMachine(const Setting& setting) {
  return std::make_shared<SimulatedMachine>(setting);
}

std::unique_ptr<Rig> makeSimulatedRig(std::shared_ptr<SimulatedMachine> machine, int rank) {
  return std::make_unique<simulation::SimulatedRig>(std::move(machine), rank);
}

}  // namespace wigwag::test
