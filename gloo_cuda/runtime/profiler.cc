#include "gloo_cuda/runtime/profiler.h"

#include <cxxabi.h>
#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "gloo_cuda/runtime/driver.h"

namespace wigwag::detail::gpu::runtime {
namespace {

std::string nameOfKernel(cudaFunction_t function) {
  const char* name = nullptr;
  try {
    using GetName = CUresult (*)(const char**, CUfunction);
    require(reinterpret_cast<GetName>(driverFunction("cuFuncGetName"))(&name, function),
            "name a kernel");
  } catch (const CudaError&) {  // a driver before 12.3
    return fmt::format("kernel at {}", static_cast<void*>(function));
  }
  if (!std::string_view(name).starts_with("_Z")) return name;
  const std::unique_ptr<char, decltype(&std::free)> plain(
      abi::__cxa_demangle(name, nullptr, nullptr, nullptr), &std::free);
  return plain ? plain.get() : name;
}

}  // namespace

// Never destroyed: threads may still launch while the process exits.
Profiler& Profiler::of(int device) {
  static auto* const profilers = new std::vector<Profiler>(CudaPlatform::get().deviceCount());
  return profilers->at(device);
}

Profiler::Event Profiler::newEvent() {
  cudaEvent_t event = nullptr;
  require(cudaEventCreate(&event), "create an event");
  return {event, &cudaEventDestroy};
}

void Profiler::add(const Span& span, Totals& totals) {
  float milliseconds = 0;
  require(cudaEventElapsedTime(&milliseconds, span.start.get(), span.end.get()), "time a kernel");
  CudaKernelTime& time = totals[span.function];
  ++time.launches;
  time.total += std::chrono::round<std::chrono::nanoseconds>(
      std::chrono::duration<double, std::milli>(milliseconds));
}

void Profiler::time(cudaFunction_t function, cudaStream_t stream,
                    const std::function<void()>& launch) {
  cudaStreamCaptureStatus status{};
  require(cudaStreamIsCapturing(stream, &status), "query a stream");
  if (status != cudaStreamCaptureStatusNone) return launch();

  const CaptureModeGuard relaxed;
  Span span{function, newEvent(), newEvent()};
  require(cudaEventRecord(span.start.get(), stream), "record an event");
  launch();
  require(cudaEventRecord(span.end.get(), stream), "record an event");

  // Adding up what has ended keeps the events few, however long nobody takes the profile.
  const MutexLock lock(mutex_);
  running_.push_back(std::move(span));
  while (!running_.empty() && cudaEventQuery(running_.front().end.get()) == cudaSuccess) {
    add(running_.front(), totals_);
    running_.pop_front();
  }
}

// It waits without the lock: a timed kernel may be waiting for one that is yet to be launched.
std::vector<CudaKernelTime> Profiler::take() {
  MutexLock lock(mutex_);
  const std::deque<Span> running = std::exchange(running_, {});
  Totals totals = std::exchange(totals_, {});
  lock.unlock();

  const CaptureModeGuard relaxed;
  for (const Span& span : running) {
    require(cudaEventSynchronize(span.end.get()), "wait for a timed kernel");
    add(span, totals);
  }
  std::vector<CudaKernelTime> times;
  for (auto& [function, time] : totals) {
    time.name = nameOfKernel(function);
    times.push_back(std::move(time));
  }
  std::ranges::sort(times, std::greater(), &CudaKernelTime::total);
  return times;
}

}  // namespace wigwag::detail::gpu::runtime
