#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "benchmarks/contender.h"

namespace wigwag::bench {

// No time is reported as less, which keeps rates and ratios finite.
inline constexpr double kLeastSeconds = 1e-9;

// Calls that are made back to back. From one to the next, the buffers move on by `stride` bytes.
struct Batch {
  std::byte* input = nullptr;
  std::byte* output = nullptr;
  std::size_t stride = 0;
  std::size_t calls = 0;

  void run(Contender& contender, std::size_t call) const {
    contender.run(input + call * stride, output + call * stride);
  }

  friend bool operator==(const Batch&, const Batch&) = default;
};

// Where the buffers lie, and the clock that suits calls on them.
class Device {
 public:
  virtual ~Device() = default;

  virtual std::string name() const = 0;

  // Wigwag, on this kind of buffer.
  virtual Contender& wigwag() = 0;

  // As in Job.
  virtual void* stream() const { return nullptr; }

  // The size of the cache that cold buffers must overflow.
  virtual std::size_t cacheBytes() const = 0;

  // Memory for one workload, which lasts until the next call. No rank may be inside a collective.
  virtual std::byte* allocate(std::size_t bytes) = 0;

  // Lets host code write, or read, `bytes` of that memory.
  virtual void write(std::byte* data, std::size_t bytes,
                     const std::function<void(std::byte*)>& fill) = 0;
  virtual const std::byte* read(const std::byte* data, std::size_t bytes) = 0;

  // Starts on all ranks together, runs the batch to its end, and returns the seconds that it took.
  // With `eachCall`, it also reads the clock between the calls and appends the time of each.
  virtual double time(Contender& contender, const Batch& batch, std::vector<double>* eachCall) = 0;
};

std::unique_ptr<Device> makeHostDevice(Communicator& world);

// Only where Wigwag is built with CUDA. With `graph`, a batch is captured and then replayed. With
// `timesHost`, its time is what the host takes to enqueue it.
std::unique_ptr<Device> makeCudaDevice(Communicator& world, bool graph, bool timesHost);

}  // namespace wigwag::bench
