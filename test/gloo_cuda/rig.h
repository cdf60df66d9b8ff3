#pragma once

// The same tests run on a simulated device, on a GPU, and on a rank with host buffers.

#include <gtest/gtest.h>
#include <wigwag/cuda.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <ostream>
#include <string>
#include <thread>
#include <vector>

#include "gloo_cuda/devices/device.h"
#include "test/gloo_cuda/floats.h"
#include "test/support/ranks.h"
#include "test/transport/verbs/model/model.h"

namespace wigwag::test {

// What a rank's program does besides the collectives.
class Rig {
 public:
  using Graph = std::function<void(cudaStream_t)>;

  virtual ~Rig() = default;

  // `domain` may be null.
  virtual CudaCommunicator join(Communicator& world, const CudaFailureDomain* domain) = 0;
  // These two are for a CudaP2p, which a rank with host buffers cannot have.
  virtual std::unique_ptr<detail::gpu::devices::Device> makeDevice() { return nullptr; }
  virtual std::shared_ptr<std::byte> allocatePinned(std::size_t bytes) {
    return allocate(bytes, false);
  }
  // `isElsewhere` asks for another GPU than the rank's, if there is one.
  virtual std::shared_ptr<std::byte> allocate(std::size_t bytes, bool isElsewhere) = 0;
  virtual cudaStream_t newStream() = 0;
  virtual void synchronize(cudaStream_t stream) = 0;

  // Blocks. Either side may be host memory.
  virtual void copyNow(void* to, const void* from, std::size_t bytes, cudaStream_t stream) = 0;
  // Enqueues a kernel that idles for `delay` and then copies.
  virtual void copyLater(void* to, const void* from, std::size_t bytes,
                         std::chrono::milliseconds delay, cudaStream_t stream) = 0;

  // Holds `stream` for as long as the result lives.
  virtual std::shared_ptr<void> block(cudaStream_t /*stream*/) { return nullptr; }

  // Makes `stream` wait for what is on `earlier` now.
  virtual void follow(cudaStream_t stream, cudaStream_t earlier) = 0;
  virtual Graph capture(cudaStream_t stream, const std::function<void()>& enqueue) = 0;
};

struct Setting {
  std::string name;
  int size = 2;
  std::string route;  // what rank 0 must get, on a machine with one GPU
  CudaPath path = CudaPath::kAuto;
  Placement placement = Placement::kOneHost;
  bool isProcesses = false;
  bool hasOwnGpus = false;    // or is told so, where there are too few
  bool isSerialised = false;  // calls block, and cannot be captured
  bool hasHostRank = false;   // the last one
  bool refusesIpc = false;
  std::size_t largestAllocation = SIZE_MAX;  // of rank 1's simulated device
  bool isOverVerbs = false;  // on the model of libibverbs, or on WIGWAG_TEST_RDMA_JOINED
  std::size_t memoryLimit = Options().memoryLimit;
  std::vector<std::string> environment;
  bool isReal = false;
};

inline std::ostream& operator<<(std::ostream& out, const Setting& setting) {
  return out << setting.name;
}

// How many of Wigwag's kernels this thread has launched on a simulated device.
inline thread_local int simulatedKernels = 0;

// What the simulated machines of this process hold.
inline std::atomic<std::size_t> simulatedBytes = 0;

class SimulatedMachine;
std::shared_ptr<SimulatedMachine> makeSimulatedMachine(const Setting& setting);
std::unique_ptr<Rig> makeSimulatedRig(std::shared_ptr<SimulatedMachine> machine, int rank);
std::unique_ptr<Rig> makeHostRig();
std::unique_ptr<Rig> makeCudaRig(int ordinal);

// Loads the model of libibverbs, in place of the library. Null if it was not built, or if
// WIGWAG_TEST_RDMA_JOINED names a device of this host's to use.
Model* verbsModel();

// Elements in a rank's own kind of memory.
struct Array {
  std::shared_ptr<std::byte> memory;
  Buffer view;

  operator Buffer() const { return view; }
  operator ConstBuffer() const { return view; }
};

// All that one rank of a test has.
struct Rank {
  const Setting& setting;
  Communicator& world;
  Rig& rig;
  CudaCommunicator gpu = join();
  cudaStream_t stream = rig.newStream();
  const int rank = world.rank();
  const int size = world.size();

  // A collective: another communicator.
  CudaCommunicator join();

  bool isHost() const { return setting.hasHostRank && rank == size - 1; }

  bool usesNccl() const;

  // `skew` bytes past an aligned address.
  Array put(ConstBuffer values, std::size_t skew = 0, bool isElsewhere = false);

  template <class T>
  Array put(const std::vector<T>& values, std::size_t skew = 0, bool isElsewhere = false) {
    return put(std::span(values), skew, isElsewhere);
  }

  // Waits for the rank's stream first.
  template <class T>
  std::vector<T> get(ConstBuffer array) {
    std::vector<T> values = vectorOf<T>(array.bytes() / sizeof(T));
    rig.copyNow(values.data(), array.data(), array.bytes(), stream);
    return values;
  }

  // A collective, before a call on `communicator`. On rank `late` it returns when the others' calls
  // are on their way to the stream, even if those block. Destroy the result before using `world`.
  [[nodiscard]] std::jthread holdBack(int late, const CudaCommunicator& communicator);

  // Whether an allreduce on `communicator` gives the right sums.
  bool sumsCorrectly(CudaCommunicator& communicator, std::size_t count = 1001);
};

// Runs `body` on the ranks of `setting`: on all as threads, or on this process's.
void runOn(const Setting& setting, const std::function<void(Rank&)>& body,
           bool isReproducible = false);

// One count for a single slice, and one for several slices or zero copies.
inline constexpr std::size_t kCounts[] = {100, 150'000};

// The tests that every setting must pass, and those for a real GPU only.
class Promises : public testing::TestWithParam<Setting> {};
class CudaPromises : public testing::TestWithParam<Setting> {};

// The one test that kills rank 1, and so has processes of its own.
class CudaKills : public testing::TestWithParam<Setting> {};

// Set for the processes that a test starts.
inline constexpr const char* kSettingVariable = "WIGWAG_TEST_SETTING";
inline constexpr const char* kRankVariable = "WIGWAG_TEST_RANK";
inline constexpr const char* kStoreVariable = "WIGWAG_TEST_STORE";

// The error of `call`, if it is of this kind.
template <class Kind>
std::string errorOf(const std::function<void()>& call) {
  try {
    call();
  } catch (const Kind& error) {
    return error.what();
  } catch (const std::exception& error) {
    ADD_FAILURE() << "another kind of error: " << error.what();
  }
  return "no error of the expected kind";
}

}  // namespace wigwag::test
