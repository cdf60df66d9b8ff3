#include "communicator/memory_budget.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <mutex>
#include <utility>

namespace wigwag::detail {

struct MemoryBudget::Account {
  std::mutex mutex;
  std::size_t limit = 0;
  std::size_t granted = 0;
};

MemoryBudget::Grant::Grant(Grant&& other) noexcept
    : account_(std::move(other.account_)), bytes_(std::exchange(other.bytes_, 0)) {}

MemoryBudget::Grant& MemoryBudget::Grant::operator=(Grant&& other) noexcept {
  Grant taken(std::move(other));
  std::swap(account_, taken.account_);
  std::swap(bytes_, taken.bytes_);
  return *this;
}

MemoryBudget::Grant::~Grant() { shrinkTo(0); }

void MemoryBudget::Grant::shrinkTo(std::size_t bytes) noexcept {
  if (bytes >= bytes_) return;
  const std::lock_guard lock(account_->mutex);
  account_->granted -= std::exchange(bytes_, bytes) - bytes;
}

MemoryBudget::MemoryBudget(std::size_t limit) : account_(std::make_shared<Account>()) {
  account_->limit = limit;
}

MemoryBudget::Grant MemoryBudget::grant(std::size_t preferred, std::size_t least,
                                        std::size_t share) {
  const std::lock_guard lock(account_->mutex);
  const std::size_t left = account_->limit - account_->granted;
  if (left < least) {
    throw ResourceError(fmt::format(
        "another group needs {} bytes, but only {} of this rank's {} are left. Destroy groups that "
        "are no longer used, or raise WIGWAG_MEMORY_LIMIT.",
        least, left, account_->limit));
  }
  std::size_t bytes = preferred;
  while (bytes > left / share) bytes /= 2;
  Grant grant;
  grant.account_ = account_;
  grant.bytes_ = std::max(bytes, least);
  account_->granted += grant.bytes_;
  return grant;
}

std::size_t MemoryBudget::granted() const {
  const std::lock_guard lock(account_->mutex);
  return account_->granted;
}

}  // namespace wigwag::detail
