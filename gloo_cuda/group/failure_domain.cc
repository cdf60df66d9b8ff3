#include "gloo_cuda/group/failure_domain.h"

#include <wigwag/cuda/failure_domain.h>
#include <wigwag/error.h>

#include <algorithm>
#include <utility>

#include "core/wait.h"
#include "gloo_cuda/runtime/platform.h"

namespace wigwag {
namespace detail::gpu::group {

FailureDomain::FailureDomain()
    : file_(os::SharedMemory::createFile(sizeof(protocol::DomainPage))), memory_(file_) {}

Word FailureDomain::add(std::shared_ptr<const api::CudaStatus> status) {
  const MutexLock lock(mutex_);
  return insert(std::move(status));
}

// `error` reads only the causes of this epoch and the last, and a group that has ended cannot
// become one any more.
Word FailureDomain::insert(std::shared_ptr<const api::CudaStatus> status) {
  std::erase_if(members_, [this](const auto& member) {
    return member.second->hasEnded() && member.first != loadWord(page().causeOf(epoch())) &&
           member.first != loadWord(page().causeOf(epoch() - 1));
  });
  members_.emplace(++lastNumber_, std::move(status));
  return lastNumber_;
}

Word FailureDomain::epoch() const noexcept { return loadWord(page().epoch); }

// Acquires: pairs with the fence in KernelLoop::failEpoch.
Word FailureDomain::failedEpochs() const noexcept {
  const Word current = epoch();
  return current + (loadWord(page().causeOf(current)) != 0 ? 1 : 0);
}

const Word* FailureDomain::failureFlag(Word epoch) {
  std::call_once(pinOnce_, [this] {
    const auto mapping = std::make_shared<os::SharedMemory>(file_);
    const std::shared_ptr<std::byte> pinned =
        runtime::pin({mapping, mapping->data()}, sizeof(protocol::DomainPage));
    onDevice_ = std::reinterpret_pointer_cast<protocol::DomainPage>(pinned);
  });
  return &onDevice_->causeOf(epoch);
}

std::exception_ptr FailureDomain::error() {
  MutexLock lock(mutex_);
  const Word failed = failedEpochs();
  if (failed == 0) return nullptr;
  const std::shared_ptr<const api::CudaStatus> cause =
      members_.at(loadWord(page().causeOf(failed - 1)));
  reportedEpochs_ = failed;
  lock.unlock();
  // Where two calls ran at once, one may write to the page while the other is still reporting.
  try {
    for (Waiter waiter(Deadline::max());; waiter.pause()) cause->check();
  } catch (...) {
    return std::current_exception();
  }
}

void FailureDomain::fail(Word epoch, std::exception_ptr error) {
  const MutexLock lock(mutex_);
  if (epoch < failedEpochs()) return;
  failAs(insert(std::make_shared<api::CudaStatus>(std::move(error))), epoch);
}

void FailureDomain::failAs(Word number, Word epoch) {
  if (loadWord(page().causeOf(epoch)) != 0) return;
  storeWord(page().holdOf(epoch), 1);
  Word none = 0;
  std::atomic_ref(page().causeOf(epoch)).compare_exchange_strong(none, number);
}

void FailureDomain::addHolder(const void* holder, NeedsHold needsHold) {
  const MutexLock lock(holdersMutex_);
  holders_.emplace(holder, std::move(needsHold));
}

void FailureDomain::removeHolder(const void* holder) {
  const MutexLock lock(holdersMutex_);
  holders_.erase(holder);
}

// No holder can come to need it after the epoch has failed, since it takes no more of its calls.
void FailureDomain::clearHoldUnlessNeeded(Word epoch) {
  if (epoch >= failedEpochs()) return;
  const MutexLock lock(holdersMutex_);
  if (std::ranges::none_of(holders_, [&](const auto& holder) { return holder.second(epoch); }))
    storeWord(page().holdOf(epoch), 0);
}

void FailureDomain::advanceFrom(Word epoch) {
  const MutexLock lock(mutex_);
  if (epoch != this->epoch() || epoch == failedEpochs()) return;
  storeWord(page().causeOf(epoch + 1), 0);
  storeWord(page().holdOf(epoch + 1), 0);
  storeWord(page().epoch, epoch + 1);
}

bool FailureDomain::isIdle() const {
  MutexLock lock(mutex_);
  for (auto next = members_.begin(); next != members_.end();) {
    const auto [number, status] = *next;
    lock.unlock();
    if (!status->isIdle()) return false;
    lock.lock();
    next = members_.upper_bound(number);
  }
  return true;
}

}  // namespace detail::gpu::group

CudaFailureDomain::CudaFailureDomain()
    : state_(std::make_shared<detail::gpu::group::FailureDomain>()) {}

CudaFailureDomain::Epoch CudaFailureDomain::epoch() const noexcept { return state_->epoch(); }

std::uint64_t CudaFailureDomain::failedEpochs() const noexcept { return state_->failedEpochs(); }

const std::uint64_t* CudaFailureDomain::failureFlag(Epoch epoch) const {
  return state_->failureFlag(epoch);
}

std::exception_ptr CudaFailureDomain::error() const { return state_->error(); }

void CudaFailureDomain::fail(Epoch epoch, std::exception_ptr error) const {
  if (!error || epoch > state_->epoch()) {
    throw ArgumentError("CudaFailureDomain::fail needs an error, and an epoch that has begun");
  }
  state_->fail(epoch, std::move(error));
}

void CudaFailureDomain::advanceFrom(Epoch epoch) const { state_->advanceFrom(epoch); }

bool CudaFailureDomain::isIdle() const { return state_->isIdle(); }

}  // namespace wigwag
