#pragma once

// devices/ stands between the collectives and CUDA. `Device` is all that they use. cuda_device.cc
// implements it with CUDA, and `HostDevice` by running the kernels' code on the caller's thread. No
// thread runs here.

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "gloo_cuda/gpu.h"
#include "gloo_cuda/protocol/message_copy.h"

struct CUstream_st;

namespace wigwag::detail::gpu::nccl {
struct NcclApi;
}

namespace wigwag::detail::gpu::devices {

using Stream = CUstream_st*;

// An address that a device can use, until the last copy of this pointer is gone.
using Memory = std::shared_ptr<std::byte>;

// What the ranks tell each other of their devices.
struct DeviceInfo {
  std::array<char, 16> gpu{};  // the same in every process
  std::uint64_t context = 0;   // equal where ranks can use each other's addresses
  std::uint64_t process = 0;
  int multiprocessors = 1;
  int queues = 1;  // how many streams of the context can make progress independently
  int gpusInProcess = 1;
  bool isHost = false;
};

struct StreamState {
  std::uint64_t id = 0;       // unique for the life of the process; 0 during a capture
  std::uint64_t capture = 0;  // likewise; 0 outside one
  bool isShared = false;      // every thread of the process means the same stream by this name
};

// What a stream can do to a pinned word with no kernel. A wait holds the stream without occupying
// the GPU, and has no deadline.
struct WordOperation {
  enum class Kind : std::uint8_t { kAwaitEqual, kAwaitAtLeast, kWrite };

  Kind kind;
  const Word* word;
  Word value;
};

// Runs a function with a device as the thread's current one. It may outlive the Device.
using DeviceScope = std::function<void(const std::function<void()>&)>;

// All that the collectives ask of a GPU: CUDA, a rank with host buffers, or the tests' simulation.
// Calls with a stream only enqueue. Any may throw Error.
class Device {
 public:
  enum class Reach : std::uint8_t { kDirect, kByCopy, kNone };

  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;

  // Zeroed memory of the device.
  virtual Memory allocate(std::size_t bytes) = 0;
  // Not zeroed, and so it waits for no stream.
  virtual Memory allocateUninitialised(std::size_t bytes) { return allocate(bytes); }
  // Memory for the work that is enqueued on `stream` while the result lives.
  virtual Memory allocateOnStream(std::size_t bytes, Stream /*stream*/) { return allocate(bytes); }
  // The device's view of host memory, which it keeps alive.
  virtual Memory pin(Memory host, std::size_t bytes) = 0;
  // The same for host memory that is pinned already.
  virtual std::byte* viewOf(std::byte* pinned) { return pinned; }
  // Lets another context on the same GPU use what `allocate` gave.
  virtual std::string exportMemory(const Memory& memory) = 0;
  virtual Memory importMemory(const std::string& handle) = 0;
  virtual Reach reach(const void* address) = 0;

  // What a capture allocates is not mapped until its graph runs, so `reach` does not know it.
  virtual bool isAllocatedByCapture(const void* /*address*/, Stream /*stream*/) { return false; }

  // Throws ArgumentError if the stream is not this device's.
  virtual StreamState inspect(Stream stream) = 0;

  virtual void launch(const KernelLaunch& launch, int blocks, Stream stream) = 0;
  virtual void copyMessage(const protocol::MessageCopy& copy, int blocks, Stream stream) = 0;
  // These two are for a user's reduction. The first throws ArgumentError if it cannot run here.
  virtual void requireRunnable(const KernelPlan& plan) = 0;
  virtual void runReduceTask(protocol::ReduceTask* task, const KernelPlan& plan, int blocks,
                             Stream stream) = 0;
  // Takes the words now, and writes them when the stream comes to it.
  virtual void upload(Word* to, std::span<const Word> words, Stream stream) = 0;
  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) = 0;

  // Gets `stream` a hardware queue of its own, as best it can, while other threads may be
  // launching.
  virtual void claimQueue(Stream /*stream*/) {}

  static constexpr std::size_t kMostWordOperations = 3;
  virtual void runOnWords(std::span<const WordOperation> operations, Stream stream) = 0;

  // Loads NCCL. Throws Error if this device cannot use it.
  virtual const nccl::NcclApi& loadNccl() = 0;
  virtual std::shared_ptr<Stream> makeStream() { return std::make_shared<Stream>(); }
  virtual DeviceScope scope() const {
    return [](const std::function<void()>& work) { work(); };
  }
  // Runs a launch of NCCL's in that scope, if need be under CudaShared's mutex.
  virtual void runLaunch(const std::function<void()>& launch, bool /*holdsSharedMutex*/) {
    launch();
  }

  // Within one capture: makes `stream` wait for the point that was marked last.
  virtual void markCapture(Stream stream) = 0;
  virtual void awaitCaptureMark(Stream stream) = 0;
  // Calls `onRelease` once no graph from this capture is left. It must not call CUDA or block.
  virtual void attachToCapture(Stream stream, std::function<void()> onRelease) = 0;

  virtual bool isIdle(Stream stream) = 0;
  // Whether a fault has ended all work on the device for good.
  virtual bool isLost() noexcept = 0;
};

}  // namespace wigwag::detail::gpu::devices
