// The NVTX ranges, as a profiler gets them. Ranks with host buffers make the same as any other.

#include <dlfcn.h>
#include <gmock/gmock.h>
#include <wigwag/cuda.h>

#include <cstdlib>
#include <map>
#include <string>

#include "test/support/ranks.h"

namespace wigwag::test {
namespace {

using Ranges = std::map<std::string, int>;
using testing::Gt;
using testing::Pair;
using testing::UnorderedElementsAre;

// Of two ranks together.
Ranges rangesOf(Placement placement, const std::function<void(CudaCommunicator&)>& calls) {
  setenv("NVTX_INJECTION64_PATH", WIGWAG_NVTX_RECORDER, 1);  // read at the first range
  void* const recorder = dlopen(WIGWAG_NVTX_RECORDER, RTLD_NOW);
  if (recorder == nullptr) throw std::runtime_error(dlerror());
  runRanks(2, placement, [&](Communicator& world) {
    CudaCommunicator gpu = CudaCommunicator::onHost(world);
    calls(gpu);
  });
  Ranges ranges;
  reinterpret_cast<void (*)(Ranges*)>(dlsym(recorder, "takeRanges"))(&ranges);
  return ranges;
}

TEST(Nvtx, HasARangeForEachCallWithItsSlicesInside) {
  const Ranges ranges = rangesOf(Placement::kOneHost, [](CudaCommunicator& gpu) {
    std::vector<float> values(8);
    const std::span data(values);
    gpu.allreduce(data, nullptr);
    gpu.allreduce(data, nullptr);
    gpu.broadcast(data, 0, nullptr);
    gpu.rank() == 0 ? gpu.send(data, 1, nullptr) : gpu.receive(data, 0, nullptr);
  });
  EXPECT_THAT(ranges,
              UnorderedElementsAre(Pair("wigwag:allreduce", 4), Pair("wigwag:allreduce/slice", 8),
                                   Pair("wigwag:broadcast", 2), Pair("wigwag:broadcast/slice", 4),
                                   Pair("wigwag:send", 1), Pair("wigwag:send/slice", Gt(0)),
                                   Pair("wigwag:receive", 1), Pair("wigwag:receive/slice", Gt(0))));
}

TEST(Nvtx, HasARangeForEachSliceOfTheProxy) {
  const Ranges ranges = rangesOf(Placement::kTcp, [](CudaCommunicator& gpu) {
    std::vector<float> values(1 << 20);  // 8 slices
    gpu.allreduce(std::span(values), nullptr);
  });
  EXPECT_THAT(ranges, UnorderedElementsAre(Pair("wigwag:allreduce", 2),
                                           Pair("wigwag:allreduce/slice", Gt(16)),
                                           Pair("wigwag:proxy slice", 16)));
}

}  // namespace
}  // namespace wigwag::test
