#include "communicator/fault/control_exchange.h"

#include <utility>

#include "communicator/fault/control_handler.h"

namespace wigwag::detail::fault {

void ControlExchange::onMessage(int sender, WireReader& body) {
  const MutexLock lock(mutex_);
  allgather_.receive(sender, body.getString());
  changed_.notifyAll();
}

void ControlExchange::noteEnd(int other) {
  const MutexLock lock(mutex_);
  ended_.insert(other);
  changed_.notifyAll();
}

std::vector<std::string> ControlExchange::run(
    std::string part, const std::function<void(std::optional<int>)>& whileWaiting) {
  MutexLock lock(mutex_);
  const Clock::time_point start = Clock::now();
  allgather_.start(std::move(part));
  for (bool hasChecked = false;; hasChecked = !hasChecked) {
    for (const auto& [to, bytes] : allgather_.advance()) {
      roster_.peer(to).sendControl(
          startControlMessage(roster_.id, ControlMessage::kParts).putString(bytes).bytes());
    }
    const std::optional<int> awaited = allgather_.awaited();
    if (!awaited) return allgather_.takeParts();
    const bool hasEnded = ended_.contains(*awaited);
    if (hasChecked && !hasEnded) {
      changed_.waitUntil(lock, Clock::now() + timing::kExchangePoll.after(Clock::now() - start));
    } else {
      lock.unlock();
      whileWaiting(hasEnded ? awaited : std::nullopt);
      lock.lock();
    }
  }
}

}  // namespace wigwag::detail::fault
