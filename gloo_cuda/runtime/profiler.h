#pragma once

#include <wigwag/cuda/platform.h>

#include <atomic>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "core/mutex.h"

namespace wigwag::detail::gpu::runtime {

// Times the launches on one device, which must be current. Thread-safe.
class Profiler {
 public:
  static inline std::atomic<bool> isOn = false;

  static Profiler& of(int device);

  // Runs `launch` between two events, unless the stream is being captured. Never waits.
  void time(cudaFunction_t function, cudaStream_t stream, const std::function<void()>& launch);

  std::vector<CudaKernelTime> take();

 private:
  using Event = std::unique_ptr<CUevent_st, decltype(&cudaEventDestroy)>;
  using Totals = std::map<cudaFunction_t, CudaKernelTime>;

  struct Span {
    cudaFunction_t function;
    Event start;
    Event end;
  };

  static Event newEvent();
  static void add(const Span& span, Totals& totals);

  Mutex mutex_;
  std::deque<Span> running_ WIGWAG_GUARDED_BY(mutex_);
  Totals totals_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::detail::gpu::runtime
