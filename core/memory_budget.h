#pragma once

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <utility>

#include "core/mutex.h"

namespace wigwag::detail {

// Divides Options::memoryLimit among the groups and the transports of one rank. Thread-safe.
class MemoryBudget {
  struct Account {
    Mutex mutex;
    std::size_t granted WIGWAG_GUARDED_BY(mutex) = 0;
  };

 public:
  // The right to hold some bytes, returned on destruction. It may outlive the budget.
  class Grant {
   public:
    Grant() = default;
    Grant(Grant&& other) noexcept { *this = std::move(other); }
    Grant& operator=(Grant&& other) noexcept {
      shrinkTo(0);
      account_ = std::move(other.account_);
      bytes_ = std::exchange(other.bytes_, 0);
      return *this;
    }
    ~Grant() { shrinkTo(0); }

    std::size_t bytes() const noexcept { return bytes_; }

    // Returns the excess, once the ranks have agreed on the smallest of their grants.
    void shrinkTo(std::size_t bytes) noexcept {
      if (bytes >= bytes_) return;
      const MutexLock lock(account_->mutex);
      account_->granted -= std::exchange(bytes_, bytes) - bytes;
    }

   private:
    friend class MemoryBudget;
    std::shared_ptr<Account> account_;
    std::size_t bytes_ = 0;
  };

  explicit MemoryBudget(std::size_t limit) : limit_(limit) {}

  // Halves `preferred` until it is at most what is left over `divisor`, so that later groups still
  // get some. Throws ResourceError if not even `least` is left.
  Grant grant(std::size_t preferred, std::size_t least, std::size_t divisor) {
    Grant grant;
    grant.account_ = account_;
    const MutexLock lock(account_->mutex);
    const std::size_t left = limit_ - account_->granted;
    if (left < least) {
      throw ResourceError(fmt::format(
          "another group needs {} bytes, but only {} of this rank's {} are left. Destroy groups "
          "that are no longer used, or raise WIGWAG_MEMORY_LIMIT.",
          least, left, limit_));
    }
    while (preferred > left / divisor) preferred /= 2;
    grant.bytes_ = std::max(preferred, least);
    account_->granted += grant.bytes_;
    return grant;
  }

  std::size_t granted() const {
    const MutexLock lock(account_->mutex);
    return account_->granted;
  }
  std::size_t limit() const { return limit_; }
  std::size_t left() const { return limit_ - granted(); }

 private:
  const std::size_t limit_;
  const std::shared_ptr<Account> account_ = std::make_shared<Account>();
};

}  // namespace wigwag::detail
