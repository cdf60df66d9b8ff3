#pragma once

// How a CudaDevicePointer learns of the calls on its memory, and of how they went.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <utility>
#include <vector>

#include "core/mutex.h"

namespace wigwag::detail::gpu::group {
class CudaGroup;
}

namespace wigwag::detail::gpu::api {

// What a buffer keeps of a communicator, to ask whether its calls went well. Thread-safe.
class CudaStatus {
 public:
  CudaStatus() = default;

  // For a failure that is no group's.
  // NOLINTNEXTLINE(bugprone-throw-keyword-missing): it is thrown by `check`
  explicit CudaStatus(std::exception_ptr error) : hasEnded_(true), error_(std::move(error)) {}

  // The group calls these at the start and the end of its life. The second gives the error of a
  // failed call, if it was never thrown.
  void attach(group::CudaGroup& group);
  std::exception_ptr detach();

  // Throws the group's error if a call has failed on the device.
  void check() const;
  void checkForInterrupt() const;

  // Whether it has no more to tell: the group has ended well, or its error has been thrown.
  bool isSettled() const { return isSettled_; }

  void settle() const { isSettled_ = true; }

  bool hasEnded() const { return hasEnded_; }

  // As CudaCommunicator describes it.
  bool isIdle() const;

 private:
  mutable std::atomic<bool> isSettled_ = false;
  std::atomic<bool> hasEnded_ = false;
  mutable Mutex mutex_;
  group::CudaGroup* group_ WIGWAG_GUARDED_BY(mutex_) = nullptr;  // until it ends
  std::exception_ptr error_ WIGWAG_GUARDED_BY(mutex_);           // from then on
};

// The communicators that have taken an address in some bytes while this object lived. One that is
// settled is forgotten when another takes them. Thread-safe.
class BufferRegistry {
 public:
  using Status = std::shared_ptr<const CudaStatus>;

  BufferRegistry(const void* data, std::size_t bytes);
  BufferRegistry(const BufferRegistry&) = delete;
  BufferRegistry& operator=(const BufferRegistry&) = delete;
  ~BufferRegistry();

  // Calls `add` on all whose bytes hold `address`.
  static void addAt(const void* address, const Status& status, bool isCaptured);
  void add(const Status& status, bool isCaptured);
  std::vector<Status> statuses() const;

  // The owner's event now lies behind all calls so far. Once a graph holds one, it never does.
  void setMarked(bool isCaptured);
  bool isMarked() const;

 private:
  const std::uintptr_t start_;
  const std::size_t bytes_;

  mutable Mutex mutex_;
  std::vector<Status> statuses_ WIGWAG_GUARDED_BY(mutex_);
  bool hasNewCalls_ WIGWAG_GUARDED_BY(mutex_) = false;
  bool isInGraph_ WIGWAG_GUARDED_BY(mutex_) = false;
};

}  // namespace wigwag::detail::gpu::api
