#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "core/mutex.h"
#include "core/os/shared_memory.h"
#include "gloo_cuda/api/status.h"
#include "gloo_cuda/gpu.h"

namespace wigwag::detail::gpu::group {

// What is behind a CudaFailureDomain: a page that the kernels of all its groups read and write, and
// the errors that the numbers on that page stand for. Thread-safe.
class FailureDomain {
 public:
  FailureDomain();

  // Each group maps the page anew, since CUDA registers a mapping only once.
  os::SharedMemory mapPage() const { return os::SharedMemory(file_); }

  // Gives the number, never 0, that the group's kernels write to the page when they fail.
  Word add(std::shared_ptr<const api::CudaStatus> status);

  // As CudaFailureDomain describes them.
  Word epoch() const noexcept;
  Word failedEpochs() const noexcept;
  const Word* failureFlag(Word epoch);
  std::exception_ptr error();
  void fail(Word epoch, std::exception_ptr error);
  void advanceFrom(Word epoch);
  bool isIdle() const;

  // For a failure that the host finds in the calls of the group with that number.
  void failAs(Word number, Word epoch);

  // NCCL's kernels cannot ask whether their input may be a failed call's output. So their stream
  // waits while the epoch's *hold* is set, as it is from a failure on. A group says whether it
  // needs that: it does if it has such a call, until its peers know that the call has failed.
  using NeedsHold = std::function<bool(Word epoch)>;
  void addHolder(const void* holder, NeedsHold needsHold);
  void removeHolder(const void* holder);
  void clearHoldUnlessNeeded(Word epoch);

  // Whether `error` has been called since the latest epoch failed.
  bool isReported() const noexcept { return reportedEpochs_ >= failedEpochs(); }

 private:
  Word insert(std::shared_ptr<const api::CudaStatus> status) WIGWAG_REQUIRES(mutex_);

  protocol::DomainPage& page() const {
    return *reinterpret_cast<protocol::DomainPage*>(memory_.data());
  }

  const os::FileDescriptor file_;
  const os::SharedMemory memory_;
  std::atomic<Word> reportedEpochs_ = 0;
  std::once_flag pinOnce_;
  std::shared_ptr<protocol::DomainPage> onDevice_;

  // Also held for the host's writes to the page, but never while a status is asked: that may wait.
  mutable Mutex mutex_;
  Word lastNumber_ WIGWAG_GUARDED_BY(mutex_) = 0;
  std::map<Word, std::shared_ptr<const api::CudaStatus>> members_ WIGWAG_GUARDED_BY(mutex_);

  Mutex holdersMutex_;  // the holders take their own locks under it
  std::map<const void*, NeedsHold> holders_ WIGWAG_GUARDED_BY(holdersMutex_);
};

}  // namespace wigwag::detail::gpu::group
