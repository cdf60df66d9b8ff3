#include "python/backend/host/callback.h"

#include <c10/util/hash.h>

#include <atomic>
#include <utility>

#include "python/backend/interpreter/interpreter.h"

namespace wigwag::python::host {
namespace {

thread_local std::shared_ptr<Callback> currentCallback;
thread_local int callbackDepth = 0;
std::atomic<std::uint64_t> jobNumber = 0;

}  // namespace

Callback::Scope::Scope(std::shared_ptr<Callback> callback) noexcept
    : outer_(std::exchange(currentCallback, std::move(callback))) {
  ++callbackDepth;
}

Callback::Scope::~Scope() {
  --callbackDepth;
  currentCallback = std::move(outer_);
}

int Callback::depth() noexcept { return callbackDepth; }

const std::shared_ptr<Callback>& Callback::current() noexcept { return currentCallback; }

// Under Join, one rank runs a hook on the main thread, and another on one of autograd's.
Callback::Counts& Callback::countsOfThisThread() {
  using CountsOfJob = std::pair<std::uint64_t, Counts>;
  static CountsOfJob ofMainThread;
  thread_local CountsOfJob ofOtherThread;
  auto& [job, counts] =
      interpreter::isMainThread() || interpreter::isInBackward() ? ofMainThread : ofOtherThread;
  if (std::exchange(job, jobNumber.load()) != jobNumber) counts.clear();
  return counts;
}

std::shared_ptr<Callback> Callback::add(const std::string& function) {
  Callback* const parent = currentCallback.get();
  const std::uint64_t count = ++(parent ? parent->added_ : countsOfThisThread())[function];
  return std::make_shared<Callback>(c10::get_hash(function, count, parent ? parent->origin_ : 0));
}

const MessageOrder::Position* Callback::currentPosition() noexcept {
  return currentCallback && currentCallback->position_ ? &*currentCallback->position_ : nullptr;
}

void Callback::restartCounts() noexcept { ++jobNumber; }

Callback::Callback(std::uint64_t identity) noexcept
    : origin_(c10::twang_mix64(identity) % UINT32_MAX + 1) {}

}  // namespace wigwag::python::host
