#include "gloo_cuda/api/status.h"

#include <algorithm>
#include <map>
#include <shared_mutex>

#include "gloo_cuda/group/cuda_group.h"

namespace wigwag::detail::gpu::api {
namespace {

struct RegistryIndex {
  std::shared_mutex mutex;  // guards the rest; shared, since every call of every rank looks here
  std::multimap<std::uintptr_t, BufferRegistry*> all;
  std::size_t longest = 0;  // they may overlap, so a search starts this far back
};

// Never destroyed: a buffer may be a static of the program's.
RegistryIndex& registryIndex() {
  static auto* const instance = new RegistryIndex;
  return *instance;
}

}  // namespace

void CudaStatus::attach(group::CudaGroup& group) {
  const MutexLock lock(mutex_);
  group_ = &group;
}

std::exception_ptr CudaStatus::detach() {
  const MutexLock lock(mutex_);
  try {
    std::exchange(group_, nullptr)->checkDevice();
    settle();
  } catch (const Error&) {
    error_ = std::current_exception();
  }
  hasEnded_ = true;
  return isSettled_ ? nullptr : error_;
}

void CudaStatus::check() const try {
  const MutexLock lock(mutex_);
  if (group_ != nullptr) group_->checkDevice();
  if (error_) std::rethrow_exception(error_);
} catch (...) {
  settle();
  throw;
}

// The user's check runs outside the lock: it may need a lock that a caller of isIdle holds.
void CudaStatus::checkForInterrupt() const {
  MutexLock lock(mutex_);
  const std::function<void()> check = group_ != nullptr ? group_->interruptCheck() : nullptr;
  lock.unlock();
  try {
    if (check) check();
  } catch (...) {
    const MutexLock again(mutex_);
    if (group_ != nullptr) group_->abortOnInterrupt();
    throw;
  }
}

bool CudaStatus::isIdle() const {
  const MutexLock lock(mutex_);
  return group_ == nullptr || group_->isIdle();
}

BufferRegistry::BufferRegistry(const void* data, std::size_t bytes)
    : start_(reinterpret_cast<std::uintptr_t>(data)), bytes_(bytes) {
  RegistryIndex& index = registryIndex();
  const std::lock_guard lock(index.mutex);
  index.all.emplace(start_, this);
  index.longest = std::max(index.longest, bytes);
}

BufferRegistry::~BufferRegistry() {
  RegistryIndex& index = registryIndex();
  const std::lock_guard lock(index.mutex);
  auto entry = index.all.lower_bound(start_);
  while (entry->second != this) ++entry;
  index.all.erase(entry);
}

void BufferRegistry::addAt(const void* address, const Status& status, bool isCaptured) {
  const auto at = reinterpret_cast<std::uintptr_t>(address);
  RegistryIndex& index = registryIndex();
  const std::shared_lock lock(index.mutex);
  for (auto entry = index.all.lower_bound(at - std::min(at, index.longest));
       entry != index.all.end() && entry->first <= at; ++entry) {
    if (at - entry->first < entry->second->bytes_) entry->second->add(status, isCaptured);
  }
}

void BufferRegistry::add(const Status& status, bool isCaptured) {
  const MutexLock lock(mutex_);
  hasNewCalls_ = true;
  isInGraph_ = isInGraph_ || isCaptured;
  std::erase_if(statuses_, [](const Status& other) { return other->isSettled(); });
  if (std::ranges::find(statuses_, status) == statuses_.end()) statuses_.push_back(status);
}

std::vector<BufferRegistry::Status> BufferRegistry::statuses() const {
  const MutexLock lock(mutex_);
  return statuses_;
}

void BufferRegistry::setMarked(bool isCaptured) {
  const MutexLock lock(mutex_);
  hasNewCalls_ = false;
  isInGraph_ = isInGraph_ || isCaptured;
}

bool BufferRegistry::isMarked() const {
  const MutexLock lock(mutex_);
  return !hasNewCalls_ && !isInGraph_;
}

}  // namespace wigwag::detail::gpu::api
