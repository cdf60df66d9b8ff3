#pragma once

namespace wigwag::detail::gpu {

// An NVTX range in the domain "wigwag". Without a profiler it costs a few nanoseconds.
class TraceRange {
 public:
  explicit TraceRange(const char* name) noexcept;
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange();
};

}  // namespace wigwag::detail::gpu
