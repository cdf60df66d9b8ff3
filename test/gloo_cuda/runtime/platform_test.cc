#include <gmock/gmock.h>

#include <atomic>
#include <numeric>
#include <thread>

#include "test/gloo_cuda/runtime/on_gpu.h"
#include "test/gloo_cuda/runtime/sources.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

using Platform = OnGpu;
using Descriptors = OnGpu;

void replayCaptured(const CudaStream& stream, int times, const std::function<void()>& enqueue) {
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t runnable = nullptr;
  ASSERT_EQ(cudaStreamBeginCapture(*stream, cudaStreamCaptureModeGlobal), cudaSuccess);
  enqueue();
  ASSERT_EQ(cudaStreamEndCapture(*stream, &graph), cudaSuccess);
  ASSERT_EQ(cudaGraphInstantiateWithFlags(&runnable, graph, 0), cudaSuccess);
  for (int i = 0; i < times; ++i) EXPECT_EQ(cudaGraphLaunch(runnable, *stream), cudaSuccess);
  stream.synchronize();
  cudaGraphExecDestroy(runnable);
  cudaGraphDestroy(graph);
}

TEST_F(Platform, DescribesItsDevices) {
  cudaDeviceProp properties{};
  ASSERT_EQ(cudaGetDeviceProperties(&properties, 0), cudaSuccess);
  EXPECT_EQ(platform.whyNoDevices(), "");
  EXPECT_EQ(platform.name(0), properties.name);
  EXPECT_EQ(platform.attribute(0, cudaDevAttrMultiProcessorCount), properties.multiProcessorCount);
  EXPECT_THROW(platform.name(platform.deviceCount()), ArgumentError);
  EXPECT_THROW(platform.allocate(-1, 8), ArgumentError);
}

TEST_F(Platform, CopiesAtOffsetsThroughEveryKindOfMemory) {
  const CudaStream stream;
  std::vector<char> text = {'a', 'b', 'c', 'd', 'e', 'f'};
  const CudaDeviceBuffer device = platform.allocate(0, 10);
  const CudaDeviceBuffer elsewhere = platform.allocate(platform.deviceCount() - 1, 10);
  const CudaManagedBuffer managed = platform.allocateManaged(0, 10);
  CudaStreamBuffer ordered = platform.allocateOnStream(0, 10, *stream);
  const CudaPinnedBuffer pinned = platform.allocatePinned(0, 6);
  platform.copy(device.view(), 3, std::span(text), 1, 5, *stream);
  platform.copy(elsewhere.view(), 6, device.view(), 4, 4, *stream);
  platform.copy(managed.view(), 0, elsewhere.view(), 6, 4, *stream);
  platform.copy(ordered.view(), 7, managed.view(), 1, 3, *stream);
  platform.copy(pinned.view(), 2, ordered.view(), 7, 3, *stream);
  ordered = {};
  stream.synchronize();
  EXPECT_EQ(std::string(static_cast<char*>(managed.data()), 4), "cdef");
  EXPECT_EQ(std::string(static_cast<char*>(pinned.data()), 6), std::string("\0\0def\0", 6));
}

TEST_F(Platform, FreesWhatItsOwnersHold) {
  const auto isAllocated = [](const void* address) {
    cudaPointerAttributes attributes{};
    return cudaPointerGetAttributes(&attributes, address) == cudaSuccess &&
           attributes.type != cudaMemoryTypeUnregistered;
  };
  const auto check = [&](auto owner) {
    const void* const address = owner.data();
    auto heir = std::move(owner);
    owner = {};
    EXPECT_TRUE(isAllocated(address));
    heir = {};
    EXPECT_FALSE(isAllocated(address));
  };
  check(platform.allocate(0, 100));
  check(platform.allocatePinned(0, 100));
  check(platform.allocateManaged(0, 100));

  const auto bytesInPool = [&] {
    platform.synchronize(0);
    cudaMemPool_t pool = nullptr;
    std::uint64_t bytes = 0;
    EXPECT_EQ(cudaDeviceGetMemPool(&pool, 0), cudaSuccess);
    EXPECT_EQ(cudaMemPoolGetAttribute(pool, cudaMemPoolAttrUsedMemCurrent, &bytes), cudaSuccess);
    return bytes;
  };
  CudaStreamBuffer ordered = platform.allocateOnStream(0, 4096, nullptr);
  EXPECT_GE(bytesInPool(), 4096U);
  ordered = {};
  EXPECT_EQ(bytesInPool(), 0U);
}

TEST_F(Platform, RunsEachLanguageAndLoadsItOnce) {
  const CudaPinnedBuffer out = platform.allocatePinned(0, 3 * sizeof(float));
  float value = 0;
  for (const CudaSource& source : {cudaFill(), nvvmFill(), ptxFill()}) {
    const CudaKernel fill = platform.compile(0, source).kernel("fill");
    value += 10;
    platform.launch(fill, {1, 3}, deviceView(out.data()), value);
    EXPECT_THAT(fetch<float>(out.view()), ElementsAre(value, value + 1, value + 2));
    EXPECT_EQ(platform.compile(0, source).kernel("fill").function, fill.function);
  }
}

TEST_F(Platform, ServesManyThreadsAndGraphs) {
  CudaSource source = cudaFill();
  source.options = {"-DSTEP=2"};
  const auto use = [&](float value) {
    const CudaKernel fill = platform.compile(0, source).kernel("fill");
    const CudaDeviceBuffer out = platform.allocate(0, 2 * sizeof(float));
    platform.launch(fill, {1, 2, 64 << 10}, out.data(), value);
    EXPECT_THAT(fetch<float>(out.view()), ElementsAre(value, value + 2));
  };
  std::vector<std::jthread> threads;
  threads.reserve(8);
  for (int i = 0; i < 8; ++i) threads.emplace_back(use, static_cast<float>(i));
  threads.clear();

  const CudaModule module = platform.compile(0, source);
  const CudaStream stream;
  replayCaptured(stream, 3, [&] {
    const CudaStreamBuffer out = platform.allocateOnStream(0, sizeof(float), *stream);
    platform.launch(module.kernel("fill"), {.stream = *stream}, out.data(), 0.0F);
  });
  EXPECT_THAT(fetch<int>(module.variable("calls")), ElementsAre(8 + 3));
}

TEST_F(Platform, GivesEachLaunchItsSharedMemoryBesideTheStatic) {
  constexpr std::size_t kStatic = 40 << 10;
  const CudaKernel ends = platform
                              .compile(0, {R"(
      extern "C" __global__ void ends(int* out, unsigned long bytes) {
        __shared__ volatile char fixed[40 << 10];
        extern __shared__ volatile char dynamic[];
        fixed[bytes % 1000] = 3;
        dynamic[bytes - 1] = 4;
        atomicAdd(out, fixed[bytes % 1000] + dynamic[bytes - 1]);
      })"})
                              .kernel("ends");
  const std::size_t most = platform.attribute(0, cudaDevAttrMaxSharedMemoryPerBlockOptin) - kStatic;
  const CudaDeviceBuffer sum(sizeof(int));
  cudaMemset(sum.data(), 0, sizeof(int));
  const auto launch = [&](std::size_t bytes) {
    platform.launch(ends, {1, 1, bytes}, sum.data(), bytes);
  };
  launch(16 << 10);  // over 48 KiB only with the static
  {
    const std::jthread other([&] {
      for (int i = 0; i < 500; ++i) EXPECT_NO_THROW(launch(most - 1024));
    });
    for (int i = 0; i < 500; ++i) EXPECT_NO_THROW(launch(most));
  }
  EXPECT_THAT(fetch<int>(sum.view()), ElementsAre(7 * 1001));
  EXPECT_THAT([&] { launch(most + 1); },
              ThrowsMessage<ArgumentError>(HasSubstr(std::to_string(most) + " bytes")));
}

TEST_F(Platform, ExplainsWhatItRefuses) {
  CudaSource broken = ptxFill();
  broken.text.replace(broken.text.find("add.f32"), 3, "odd");
  EXPECT_THAT([&] { platform.compile(0, broken); },
              ThrowsMessage<CudaCompileError>(HasSubstr("odd")));
  EXPECT_THROW(platform.compile(0, {"not PTX at all", CudaLanguage::kPtx}), CudaCompileError);
  const CudaModule module = platform.compile(0, ptxFill());
  EXPECT_THROW(module.kernel("other"), ArgumentError);
  EXPECT_THROW(module.variable("other"), ArgumentError);
  EXPECT_THROW(platform.launch({}, {}), ArgumentError);
  EXPECT_THAT([&] { platform.launch(module.kernel("fill"), {1, 5000}, nullptr, 0.0F); },
              ThrowsMessage<CudaError>(HasSubstr("5000x1x1 threads")));
  EXPECT_THROW(platform.allocate(0, std::size_t{1} << 50), ResourceError);

  ArrayDescriptor onHost{};
  EXPECT_THROW(syncDescriptor(&onHost, {}, nullptr), ArgumentError);
  EXPECT_THROW(syncDescriptor(nullptr, {}, nullptr), ArgumentError);
  EXPECT_THROW(syncDescriptorToSymbol(onHost, {}, nullptr), CudaError);
  EXPECT_NO_THROW(platform.synchronize(0));
}

// A launch that waited would hold this thread until the flag's timeout, which sets `late`.
TEST_F(Platform, TimesKernelsWithoutWaitingForThem) {
  const CudaKernel fill = platform.compile(0, ptxFill()).kernel("fill");
  const CudaPinnedBuffer memory(3 * sizeof(std::uint64_t));
  auto* const flag = static_cast<std::uint64_t*>(memory.data());
  std::uint64_t* const late = flag + 1;
  const CudaStream stream;
  const auto launch = [&] { platform.launch(fill, {.stream = *stream}, flag + 2, 0.0F); };

  platform.setProfiling(true);
  waitFlag(flag, 1, *stream, {.timeout = 5s, .failed = late});
  for (int i = 0; i < 3; ++i) launch();
  std::this_thread::sleep_for(50ms);
  std::atomic_ref(*flag).store(1);
  replayCaptured(stream, 1, launch);
  platform.setProfiling(false);
  launch();

  const std::vector<CudaKernelTime> times = platform.takeProfile(0);
  EXPECT_EQ(*late, 0U);
  ASSERT_EQ(times.size(), 2U);
  EXPECT_THAT(times[0].name, HasSubstr("wigwagFlag("));
  EXPECT_GT(times[0].total, 25ms);
  EXPECT_EQ(times[1].name, "fill");
  EXPECT_EQ(times[1].launches, 3U);
  EXPECT_TRUE(platform.takeProfile(0).empty());
  stream.synchronize();
}

TEST_F(Descriptors, ReachKernelsInManagedMemoryByPointerAndBySymbol) {
  const CudaStream stream;
  const CudaPinnedBuffer matrix(6 * sizeof(float));
  const CudaDeviceBuffer row(6 * sizeof(float));
  auto* const elements = static_cast<float*>(matrix.data());
  std::iota(elements, elements + 6, 0.0F);
  const auto flattened = [&](const void* descriptor) {
    platform.launch(flattenKernel(), {1, 6, 0, *stream}, descriptor, row.data());
    return fetch<float>(row.view(), *stream);
  };

  const CudaManagedDescriptor managed(ArrayDescriptor::of(elements, {{2, 12}, {3, 4}}));
  EXPECT_THAT(flattened(managed.get()), ElementsAre(0, 1, 2, 3, 4, 5));
  std::swap(managed->dimensions[0], managed->dimensions[1]);
  EXPECT_THAT(flattened(managed.get()), ElementsAre(0, 3, 1, 4, 2, 5));

  const CudaDeviceBuffer copy(sizeof(ArrayDescriptor));
  ArrayDescriptor host = ArrayDescriptor::of(elements + 2, {{2, 12}, {3, -4}});
  replayCaptured(stream, 1, [&] {
    syncDescriptor(static_cast<ArrayDescriptor*>(copy.data()), host, *stream);
    host = ArrayDescriptor::of(elements + 5, {{2, -12}, {3, -4}});
  });
  EXPECT_THAT(flattened(copy.data()), ElementsAre(2, 1, 0, 5, 4, 3));

  syncDescriptorToSymbol(descriptorVariable(), host, *stream);
  EXPECT_THAT(flattened(nullptr), ElementsAre(5, 4, 3, 2, 1, 0));
}

}  // namespace
}  // namespace wigwag::test
