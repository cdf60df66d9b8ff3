#pragma once

#include <wigwag/communicator.h>

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "communicator/fault/group_health.h"
#include "core/mutex.h"
#include "gloo_cuda/group/failure_domain.h"
#include "gloo_cuda/group/workspace.h"
#include "gloo_cuda/nccl/call_comparison.h"

namespace wigwag::detail::gpu::nccl {

// A rank's calls on the NCCL path, from when they are posted until they have ended on the GPU. Its
// thread compares them with the other ranks', in order, and raises NcclProgress::verified.
// Thread-safe. Nothing here calls CUDA.
class CallVerifier {
 public:
  // One run of a call.
  struct Run {
    std::shared_ptr<const PostedCall> call;
    Word number;  // as NcclProgress counts
    std::uint64_t
        sequence;  // in the group's history, of its last collective or of the one before it
    bool isPostedByHost;
  };

  // `domain` may be null.
  CallVerifier(Communicator& ranks, const group::Workspace& workspace,
               group::FailureDomain* domain);
  CallVerifier(const CallVerifier&) = delete;
  CallVerifier& operator=(const CallVerifier&) = delete;
  // No call may be in flight, unless the group has failed.
  ~CallVerifier();

  // For the thread that enqueues.

  // Whether a call must be posted by a kernel, to keep its place behind those that are.
  bool expectsDoorbell() const;
  // Gives the call's number, or 0 if it has failed and must not be enqueued.
  Word post(std::shared_ptr<const PostedCall> call);
  // Gives the value with which a kernel posts the call: once, or in every replay of `capture`.
  Word prepareDoorbell(std::shared_ptr<const PostedCall> call, std::uint64_t capture);
  void forgetCapture(std::uint64_t capture);

  // For the watchdog.

  // Forgets the runs that have ended, and gives those of them and the one that has begun, if any.
  std::vector<Run> takeProgress();
  // The call that is being captured, if NCCL has not returned from it. It may be connecting.
  std::shared_ptr<const PostedCall> unlaunchedCapture() const;
  // Fails the group if one of its calls waits behind a failure elsewhere in the domain.
  void failIfHeld();
  // The group has failed. So has every call that has not ended, and none is verified from now on.
  // Any thread may call it.
  void stop();
  // All ranks have stopped. Lets the held calls run, and gives false once none is left.
  bool releaseHeld();

  // "allreduce #7". Empty if every call has ended.
  std::string nameOfOldest() const;

 private:
  struct Expected {
    std::shared_ptr<const PostedCall> call;
    std::uint64_t capture;
  };

  void serve() noexcept;
  std::optional<Run> takeNext();
  Run& add(std::shared_ptr<const PostedCall> call, bool isPostedByHost) WIGWAG_REQUIRES(mutex_);
  bool isHeld(const Run& run) const;
  void failOnHost(const Run& run) WIGWAG_REQUIRES(mutex_);

  Communicator& ranks_;
  fault::GroupHealth& health_;
  const group::Workspace& workspace_;
  protocol::NcclProgress& progress_;
  group::FailureDomain* const domain_;

  mutable Mutex mutex_;  // the group's health takes its lock under it
  ConditionVariable woken_;
  std::deque<Run> runs_ WIGWAG_GUARDED_BY(mutex_);
  std::map<Word, Expected> expected_ WIGWAG_GUARDED_BY(mutex_);  // by doorbell
  Word doorbells_ WIGWAG_GUARDED_BY(mutex_) = 0;
  std::uint64_t sequence_ WIGWAG_GUARDED_BY(mutex_) = 0;  // without the calls of the set-up
  std::string failedCall_ WIGWAG_GUARDED_BY(mutex_);
  bool isStopped_ WIGWAG_GUARDED_BY(mutex_) = false;
  bool haveAllStopped_ WIGWAG_GUARDED_BY(mutex_) = false;
  std::atomic<Word> posted_ = 0;         // written under the mutex
  std::atomic<bool> isClosing_ = false;  // likewise
  Word taken_ = 0;                       // the thread's own
  std::thread thread_;
};

}  // namespace wigwag::detail::gpu::nccl
