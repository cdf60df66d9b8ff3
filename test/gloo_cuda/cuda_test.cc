// What only a real GPU can show.

#include <gmock/gmock.h>

#include <atomic>
#include <future>
#include <thread>

#include "gloo_cuda/runtime/driver.h"
#include "test/gloo_cuda/rig.h"
#include "test/gloo_cuda/user_kernels.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;
using Floats = CudaDevicePointer<float>;

std::vector<float> contentsOf(Floats& buffer) {
  std::vector<float> values(buffer.getCount());
  buffer.waitAsync();
  buffer.copyToHostAsync(values.data());
  buffer.waitAsync();
  return values;
}

Floats holding(const std::vector<float>& values, cudaStream_t stream = kStreamNotSet) {
  Floats buffer = Floats::allocate(values.size(), stream);
  buffer.copyFromHostAsync(values.data());
  buffer.waitAsync();
  return buffer;
}

class GpuRuntime : public testing::Test {
 protected:
  void SetUp() override {
    if (cudaDeviceCount() == 0) GTEST_SKIP() << "this machine has no GPU";
  }
};

TEST_F(GpuRuntime, APointerOwnsOnlyWhatItMade) {
  const CudaStream stream;
  Floats owner = holding(patternOf<float>(0, 100));
  EXPECT_NE(owner.getStream(), nullptr);
  {
    Floats borrower = Floats::create(*owner + 10, 5, *stream);
    const Floats moved = std::move(borrower);
    EXPECT_EQ(*moved, *owner + 10);
    EXPECT_EQ(moved.getCount(), 5U);
    EXPECT_EQ(moved.getStream(), *stream);
    EXPECT_EQ(moved.getDeviceID(), owner.getDeviceID());
  }
  EXPECT_EQ(cudaStreamQuery(*stream), cudaSuccess);
  EXPECT_EQ(Floats::create(*owner, 100, nullptr).getStream(), nullptr);
  EXPECT_EQ(contentsOf(owner), patternOf<float>(0, 100));
}

TEST_F(GpuRuntime, BadAddressesAndSizesAreRefused) {
  std::uint64_t word = 0;
  float value = 0;
  const CudaPinnedBuffer pinned(64);
  const auto refusal = errorOf<ArgumentError>;
  EXPECT_THAT(refusal([&] { Floats::create(&value, 1); }), HasSubstr("host memory"));
  EXPECT_THAT(refusal([&] { Floats::create(static_cast<float*>(pinned.data()), 1); }),
              HasSubstr("host memory"));
  EXPECT_THAT(refusal([&] { Floats::create(nullptr, 1); }), HasSubstr("null"));
  EXPECT_THAT(refusal([&] { deviceView(&value); }), HasSubstr("pinned"));
  EXPECT_THAT(refusal([&] { writeFlag(&word, 1, nullptr); }), HasSubstr("pinned"));
  EXPECT_THAT(refusal([&] { CudaDeviceGuard(cudaDeviceCount() + 0); }), HasSubstr("no GPU"));
  EXPECT_THAT(errorOf<ResourceError>([] { Floats::allocate(std::size_t{1} << 44); }),
              HasSubstr("GPU memory"));
}

TEST_F(GpuRuntime, AllocationHoldsTheFrameworksMutex) {
  std::mutex frameworks;
  CudaShared::SetMutex(&frameworks);
  std::unique_lock lock(CudaShared::getMutex());
  EXPECT_EQ(lock.mutex(), &frameworks);
  std::future<void> allocation = std::async(std::launch::async, [] { CudaDeviceBuffer(64); });
  EXPECT_EQ(allocation.wait_for(500ms), std::future_status::timeout);
  lock.unlock();
  allocation.get();
  CudaShared::SetMutex(nullptr);
  EXPECT_NE(&CudaShared::getMutex(), &frameworks);
}

TEST_F(GpuRuntime, AGraphAndAThreadSignalEachOtherOnEveryReplay) {
  const CudaPinnedBuffer pinned(3 * sizeof(std::uint64_t));
  auto* const flags = static_cast<std::uint64_t*>(pinned.data());
  const std::unique_ptr<Rig> rig = makeCudaRig(0);
  const cudaStream_t stream = rig->newStream();
  const CudaDeviceBuffer counter(sizeof(std::uint64_t));
  const CudaSequence sequence{static_cast<std::uint64_t*>(counter.data())};
  writeFlag(sequence.address, 0, stream);
  const Rig::Graph graph = rig->capture(stream, [&] {
    advanceSequence(sequence, stream);
    writeFlag(deviceView(&flags[0]), sequence, stream);
    waitFlag(deviceView(&flags[1]), sequence, stream, {.timeout = 10s});
    writeFlag(deviceView(&flags[2]), sequence, stream);
  });
  const std::jthread host([&] {
    for (std::uint64_t round = 1; round <= 5; ++round) {
      while (std::atomic_ref(flags[0]).load() < round) std::this_thread::yield();
      std::this_thread::sleep_for(2ms);
      EXPECT_EQ(std::atomic_ref(flags[2]).load(), round - 1);
      std::atomic_ref(flags[1]).store(round);
    }
  });
  for (int round = 0; round < 5; ++round) graph(stream);
  rig->synchronize(stream);
  EXPECT_EQ(flags[2], 5U);
}

TEST_F(GpuRuntime, AWaitEndsOnAbortAndAtItsDeadline) {
  const CudaPinnedBuffer pinned(5 * sizeof(std::uint64_t));
  auto* const flags = static_cast<std::uint64_t*>(pinned.data());
  const CudaStream stream;
  waitFlag(&flags[0], 0, *stream, {.failed = &flags[2]});
  waitFlag(&flags[0], 1, *stream, {.timeout = 20ms, .failed = &flags[3]});
  const std::jthread aborter([&] {
    std::this_thread::sleep_for(100ms);
    std::atomic_ref(flags[1]).store(1);
  });
  waitFlag(&flags[0], 1, *stream, {.abort = &flags[1], .failed = &flags[4]});
  stream.synchronize();
  EXPECT_THAT(std::span(flags, 5), testing::ElementsAre(0, 1, 0, 1, 1));
}

TEST_F(GpuRuntime, AStreamWritesAndAwaitsFlagsItselfAlsoForAThreadThatIsNewToCuda) {
  const CudaPinnedBuffer pinned(3 * sizeof(std::uint64_t));
  auto* const flags = static_cast<std::uint64_t*>(pinned.data());
  std::jthread([&] {
    streamWriteFlag(&flags[0], 7, nullptr);
    streamWaitFlag(&flags[1], 2, nullptr);
    streamWriteFlag(&flags[2], 9, nullptr);
  }).join();
  waitUntil([&] { return std::atomic_ref(flags[0]).load() == 7; });
  std::atomic_ref(flags[1]).store(1);
  EXPECT_EQ(cudaStreamQuery(nullptr), cudaErrorNotReady);
  std::atomic_ref(flags[1]).store(3);
  EXPECT_EQ(cudaStreamSynchronize(nullptr), cudaSuccess);
  EXPECT_EQ(flags[2], 9U);
  std::uint64_t unpinned = 0;
  EXPECT_THROW(streamWaitFlag(&unpinned, 0, nullptr), ArgumentError);
  EXPECT_THROW(streamWriteFlag(flags, 8, kStreamNotSet), ArgumentError);
}

// Had the thread been given back a device, that would be GPU 0, with a new context.
TEST_F(GpuRuntime, AThreadThatHadNoDeviceIsLeftWithNone) {
  const auto context = [] {
    CUcontext current = nullptr;
    EXPECT_EQ(WIGWAG_DRIVER(cuCtxGetCurrent)(&current), CUDA_SUCCESS);
    return current;
  };
  const int last = cudaDeviceCount() - 1;
  std::jthread([&] {
    {
      const CudaDeviceGuard there(last);
      EXPECT_NE(context(), nullptr);
      EXPECT_EQ(detail::gpu::runtime::currentDevice(), last);
    }
    {
      const CudaDeviceBuffer memory = CudaPlatform::get().allocate(last, 64);
      const CudaStream stream(last);
      CudaEvent event(last);
      event.record(*stream);
      stream.synchronize();
      event.synchronize();
      EXPECT_TRUE(event.isDone());
    }
    EXPECT_EQ(context(), nullptr);
  }).join();
}

TEST_F(GpuRuntime, AListSpansGpusAndTheCurrentOneStays) {
  if (cudaDeviceCount() < 2) GTEST_SKIP() << "needs two GPUs";
  runRanks(1, Placement::kOneHost, [](Communicator& world) {
    CudaCommunicator gpu(world);
    std::vector<Floats> list;
    for (const int device : {1, 0}) {
      const CudaDeviceGuard there(device);
      list.push_back(holding(patternOf<float>(device, 1001)));
    }
    gpu.allreduce(list);
    EXPECT_EQ(Floats::create(*list[0], 1).getDeviceID(), 1);
    for (Floats& buffer : list) EXPECT_EQ(contentsOf(buffer), sumOfPatterns<float>(2, 1001));
    EXPECT_EQ(CudaStream().getDeviceID(), 0);
  });
}

void runOnGpus(const Setting& setting, const std::function<void(Rank&)>& body) {
  if (setting.hasHostRank) GTEST_SKIP() << "needs a GPU on every rank";
  runOn(setting, body);
}

TEST_P(CudaPromises, WorkOnPointersWithAnyKindOfStream) {
  runOnGpus(GetParam(), [](Rank& r) {
    const cudaStream_t mixed = r.rank == 0 ? nullptr : r.stream;
    for (const cudaStream_t stream : {kStreamNotSet, cudaStream_t{}, cudaStreamPerThread, mixed}) {
      Floats data = holding(patternOf<float>(r.rank, 300'001), stream);
      r.world.barrier();
      r.gpu.allreduce(data);
      EXPECT_TRUE(contentsOf(data) == sumOfPatterns<float>(r.size, 300'001));
      r.world.barrier();
      Floats small = holding(patternOf<float>(r.rank, 7), stream);
      r.world.barrier();
      r.gpu.broadcast(small, r.size - 1);
      EXPECT_EQ(contentsOf(small), patternOf<float>(r.size - 1, 7));
      r.world.barrier();
    }
  });
}

TEST_P(CudaPromises, WorkOnAListWithAStreamForEachBuffer) {
  runOnGpus(GetParam(), [](Rank& r) {
    const Array late = r.put(patternOf<float>(2 * r.rank + 1, 1001));
    std::vector<Floats> list;
    list.push_back(holding(patternOf<float>(2 * r.rank, 1001), r.stream));
    list.push_back(holding(std::vector<float>(1001)));
    r.world.barrier();
    r.rig.copyLater(*list[1], late.view.data(), late.view.bytes(), 20ms, list[1].getStream());
    r.gpu.allreduce(list);
    EXPECT_EQ(contentsOf(list[1]), sumOfPatterns<float>(2 * r.size, 1001));
    EXPECT_EQ(contentsOf(list[0]), sumOfPatterns<float>(2 * r.size, 1001));
    r.rig.copyLater(*list[1], late.view.data(), late.view.bytes(), 20ms, list[1].getStream());
    r.gpu.broadcast(std::span(list), 0, 1);
    for (Floats& buffer : list) EXPECT_EQ(contentsOf(buffer), patternOf<float>(1, 1001));
  });
}

TEST_F(GpuRuntime, WaitAsyncCoversAReplayThatFollowsAnEagerCopy) {
  const std::unique_ptr<Rig> rig = makeCudaRig(0);
  const cudaStream_t stream = rig->newStream();
  const CudaPinnedBuffer pinned(sizeof(float));
  auto* const seen = static_cast<float*>(pinned.data());
  Floats data = Floats::allocate(1, stream);
  const Rig::Graph graph = rig->capture(stream, [&] {
    rig->copyLater(*data, *data, sizeof(float), 50ms, stream);
    data.copyToHostAsync(seen);
  });
  const float value = 7;
  data.copyFromHostAsync(&value);
  graph(stream);
  data.waitAsync();
  EXPECT_EQ(*seen, value);
}

TEST_P(CudaPromises, CaptureListsAndMemoryThatTheGraphAllocates) {
  if (GetParam().isSerialised) GTEST_SKIP() << "calls cannot be captured here";
  runOnGpus(GetParam(), [](Rank& r) {
    std::vector<Floats> list;
    list.push_back(holding(patternOf<float>(2 * r.rank, 1001), r.stream));
    list.push_back(holding(patternOf<float>(2 * r.rank + 1, 1001)));
    const Rig::Graph graph = r.rig.capture(r.stream, [&] {
      EXPECT_THAT(errorOf<ArgumentError>([&] { r.gpu.allreduce(list); }), HasSubstr("one capture"));
      r.rig.follow(list[1].getStream(), r.stream);
      r.gpu.allreduce(list);
      r.rig.follow(r.stream, list[1].getStream());

      void* memory = nullptr;
      ASSERT_EQ(cudaMallocAsync(&memory, 1001 * sizeof(float), r.stream), cudaSuccess);
      const Floats brief = Floats::create(static_cast<float*>(memory), 1001, r.stream);
      r.gpu.broadcast(list[1].view(), brief.view(), 0, r.stream);
      r.gpu.allreduce(brief.view(), list[0].view(), r.stream, ReduceOp::kMax);
      cudaFreeAsync(memory, r.stream);
    });
    r.world.barrier();
    graph(r.stream);
    for (Floats& buffer : list)
      EXPECT_EQ(contentsOf(buffer), sumOfPatterns<float>(2 * r.size, 1001));
  });
}

TEST_P(CudaPromises, LaunchNcclUnderTheSharedMutex) {
  runOnGpus(GetParam(), [](Rank& r) {
    if (!r.usesNccl()) GTEST_SKIP() << "does not use NCCL";
    Floats data = holding(patternOf<float>(r.rank, 7), r.stream);
    std::unique_lock lock(CudaShared::getMutex());
    std::future<void> call = std::async(std::launch::async, [&] { r.gpu.allreduce(data); });
    EXPECT_EQ(call.wait_for(200ms), std::future_status::timeout);
    lock.unlock();
    call.get();
    EXPECT_EQ(contentsOf(data), sumOfPatterns<float>(r.size, 7));
  });
}

TEST_P(CudaPromises, WorkOnPooledAndPinnedMemory) {
  runOnGpus(GetParam(), [](Rank& r) {
    constexpr std::size_t kCount = 700'001;
    void* pooled = nullptr;
    ASSERT_EQ(cudaMallocAsync(&pooled, kCount * sizeof(float), r.stream), cudaSuccess);
    const CudaPinnedBuffer pinned(kCount * sizeof(float));
    const Buffer input(pooled, kCount, DataType::kFloat32);
    const Buffer output(pinned.data(), kCount, DataType::kFloat32);
    r.rig.copyNow(pooled, patternOf<float>(r.rank, kCount).data(), input.bytes(), r.stream);
    r.world.barrier();
    r.gpu.allreduce(input, output, r.stream);
    EXPECT_TRUE(r.get<float>(output) == sumOfPatterns<float>(r.size, kCount));
    r.world.barrier();
    EXPECT_EQ(cudaFreeAsync(pooled, r.stream), cudaSuccess);
  });
}

TEST_P(CudaPromises, KeepAnErrorForWaitAsyncUntilItHasBeenThrown) {
  if (GetParam().size == 1) GTEST_SKIP() << "needs a peer";
  runOnGpus(GetParam(), [](Rank& r) {
    Floats data = holding(std::vector<float>(r.rank == 0 ? 5 : 6), r.stream);
    {
      CudaCommunicator failing = r.join();
      {
        const std::jthread order = r.holdBack(0, failing);
        failing.allreduce(data);
      }
      r.rig.synchronize(r.stream);
      r.world.barrier();
    }
    const auto reuse = [&] { r.gpu.allreduce(data.view().slice(0, 5), r.stream); };
    reuse();  // which must not hide it
    EXPECT_THAT(errorOf<MismatchError>([&] { data.waitAsync(); }), HasSubstr("rank 0"));
    EXPECT_THAT(errorOf<MismatchError>([&] { data.waitAsync(); }), HasSubstr("rank 0"));
    reuse();  // the caller has been told, and goes on
    EXPECT_NO_THROW(data.waitAsync());
  });
}

TEST_P(CudaPromises, LetWaitAsyncCoverTheCallsOnAView) {
  if (GetParam().size == 1) GTEST_SKIP() << "needs a peer";
  runOnGpus(GetParam(), [](Rank& r) {
    Floats data = holding(std::vector<float>(8), r.stream);
    Floats bystander = holding(std::vector<float>(8), r.stream);
    r.world.barrier();
    r.rig.copyLater(*data, *data, sizeof(float), 50ms, r.stream);
    r.gpu.allgather(data.view().slice(1, r.size), r.stream);
    data.waitAsync();
    EXPECT_EQ(cudaStreamQuery(r.stream), cudaSuccess);

    r.world.barrier();
    const std::jthread order = r.holdBack(0, r.gpu);
    r.gpu.allreduce(data.view().slice(1, r.rank == 0 ? 5 : 6), r.stream);
    EXPECT_THAT(errorOf<MismatchError>([&] { data.waitAsync(); }), HasSubstr("rank 0"));
    EXPECT_NO_THROW(bystander.waitAsync());
  });
}

TEST_P(CudaPromises, SurviveAFreeAndAFirstLaunchWhileTheyWait) {
  if (!GetParam().isProcesses) GTEST_SKIP() << "threads would block each other's launches";
  runOnGpus(GetParam(), [](Rank& r) {
    const Array counter = r.put(std::vector<int>{41});
    const cudaStream_t other = r.rig.newStream();
    for (const bool frees : {true, false}) {
      const Array data = r.put(patternOf<float>(r.rank, 1001));
      void* spare = nullptr;
      if (frees) cudaMalloc(&spare, 64 << 20);
      r.world.barrier();
      if (r.rank != 0) std::this_thread::sleep_for(100ms);
      r.gpu.allreduce(data, r.stream);
      EXPECT_EQ(
          frees ? cudaFree(spare) : launchIncrement(static_cast<int*>(counter.view.data()), other),
          cudaSuccess);
      EXPECT_EQ(r.get<float>(data), sumOfPatterns<float>(r.size, 1001));
    }
    r.rig.synchronize(other);
    EXPECT_EQ(r.get<int>(counter)[0], 42);
  });
}

TEST_P(CudaPromises, ReduceMoreThanFourBillionElements) {
  const Setting& setting = GetParam();
  if (setting.name != "Threads" && setting.name != "Processes") GTEST_SKIP() << "too slow here";
  constexpr std::size_t kLow = std::size_t{1} << 32;
  cudaDeviceProp properties{};
  ASSERT_EQ(cudaGetDeviceProperties(&properties, 0), cudaSuccess);
  if (properties.totalGlobalMem < 4 * kLow) GTEST_SKIP() << "needs 16 GiB of GPU memory";
  runOn(setting, [](Rank& r) {
    auto data = CudaDevicePointer<std::uint8_t>::allocate(kLow + 5, r.stream);
    cudaMemsetAsync(*data, 1 + r.rank, kLow, r.stream);
    cudaMemsetAsync(*data + kLow, 10 * (1 + r.rank), 5, r.stream);
    r.world.barrier();
    r.gpu.allreduce(data);
    EXPECT_THAT(r.get<std::uint8_t>(data.view().slice(kLow - 2, 7)),
                testing::ElementsAre(3, 3, 30, 30, 30, 30, 30));
    EXPECT_THAT(r.get<std::uint8_t>(data.view().slice(0, 8)), testing::Each(3));
  });
}

}  // namespace
}  // namespace wigwag::test
