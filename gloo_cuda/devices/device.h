#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

#include "gloo_cuda/gpu.h"

struct CUstream_st;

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
  bool canRunNccl = false;
};

struct StreamState {
  std::uint64_t id = 0;       // unique for the life of the process; 0 during a capture
  std::uint64_t capture = 0;  // likewise; 0 outside one
  bool isShared = false;      // every thread of the process means the same stream by this name
};

// All that the collectives ask of a GPU: CUDA, a rank with host buffers, or the tests' simulation.
// Calls with a stream only enqueue. Any may throw Error.
class Device {
 public:
  enum class Reach : std::uint8_t { kDirect, kByCopy, kNone };

  virtual ~Device() = default;

  virtual const DeviceInfo& info() const = 0;

  // Zeroed memory of the device.
  virtual Memory allocate(std::size_t bytes) = 0;
  // The device's view of host memory, which it keeps alive.
  virtual Memory pin(Memory host, std::size_t bytes) = 0;
  // Lets another context on the same GPU use what `allocate` gave.
  virtual std::string exportMemory(const Memory& memory) = 0;
  virtual Memory importMemory(const std::string& handle) = 0;
  virtual Reach reach(const void* address) = 0;

  // What a capture allocates is not mapped until its graph runs, so `reach` does not know it.
  virtual bool isAllocatedByCapture(const void* /*address*/, Stream /*stream*/) { return false; }

  // Throws ArgumentError if the stream is not this device's.
  virtual StreamState inspect(Stream stream) = 0;

  virtual void launch(const KernelLaunch& launch, int blocks, Stream stream) = 0;
  // These two are for a user's reduction. The first throws ArgumentError if it cannot run here.
  virtual void requireRunnable(const KernelPlan& plan) = 0;
  virtual void runReduceTask(const protocol::ReduceTask* task, const KernelPlan& plan, int blocks,
                             Stream stream) = 0;
  // Takes the words now, and writes them when the stream comes to it.
  virtual void upload(Word* to, std::span<const Word> words, Stream stream) = 0;
  virtual void copy(void* to, const void* from, std::size_t bytes, Stream stream) = 0;

  // Gets `stream` a hardware queue of its own, as best it can, while other threads may be
  // launching.
  virtual void claimQueue(Stream /*stream*/) {}

  // These hold the stream without occupying the GPU, and have no deadline.
  virtual void awaitZero(const Word* word, Stream stream) = 0;
  virtual void awaitAtLeast(const Word* word, Word value, Stream stream) = 0;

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
