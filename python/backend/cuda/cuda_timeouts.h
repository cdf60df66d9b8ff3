#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>
#include <wigwag/cuda/communicator.h>

#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#include "python/backend/common.h"

namespace wigwag::python::cuda {

// Gives CUDA calls timeouts of their own. A group's GPU calls run one after the other under one
// timeout, so a thread changes that for as long as such a call has not ended.
class CudaTimeouts {
 public:
  // `group` must outlive this.
  CudaTimeouts(CudaCommunicator& group, std::chrono::milliseconds usual);
  ~CudaTimeouts();

  void setUsual(std::chrono::milliseconds usual);

  // For the calls that have been enqueued on `stream`, which is not being captured.
  void limit(std::chrono::milliseconds timeout, c10::Stream stream);

 private:
  struct Limited {
    bool hasEnded() const;

    std::uint64_t* flag;  // the stream sets it to `number` after the call
    std::uint64_t number;
    std::chrono::milliseconds timeout;
    Deadline deadline;
  };

  void apply() WIGWAG_REQUIRES(mutex_);
  void watch();

  CudaCommunicator& group_;
  at::Tensor flags_;  // used in turn; pinned beforehand, since pinning may block behind a call
  Mutex mutex_;
  ConditionVariable wake_;
  std::chrono::milliseconds usual_ WIGWAG_GUARDED_BY(mutex_);
  std::chrono::milliseconds applied_ WIGWAG_GUARDED_BY(mutex_){0};
  std::uint64_t callsSoFar_ WIGWAG_GUARDED_BY(mutex_) = 0;
  std::vector<Limited> running_ WIGWAG_GUARDED_BY(mutex_);
  bool isStopping_ WIGWAG_GUARDED_BY(mutex_) = false;
  std::jthread watcher_ WIGWAG_GUARDED_BY(mutex_);  // last, so that it is joined first
};

}  // namespace wigwag::python::cuda
