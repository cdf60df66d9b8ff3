#pragma once

#include <wigwag/communicator.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string_view>
#include <thread>

#include "python/backend/turn.h"
#include "python/backend/work.h"

namespace wigwag::python {

// The order in which one group's collectives on CPU tensors start while a DDP hook is at work.
//
// A hook such as PowerSGD calls collectives from its futures' callbacks. On one rank these run at
// once, because the future is complete, and on another after the next bucket's hook. So the
// callbacks of a future that a hook takes hold a place in a queue, and their calls go to that
// place. Calls behind it start once they have returned, which gives every rank the order of the
// first. No caller waits for that.
class HookOrder {
 public:
  // Those of one future.
  struct Callbacks;

  using Timeout = std::chrono::milliseconds;

  // Makes a call on the group, or fails it if that is null. It must not throw.
  using Start = std::function<void(Communicator*)>;

  // Whether a DDP hook or one of its callbacks runs on this thread. It may run Python's collector.
  static bool isInHook();

  // Neither is used after `close`.
  HookOrder(Communicator& group, const std::atomic<Timeout>& timeout);

  // That of a call: its own, if positive, or else the group's.
  Timeout timeoutOf(Timeout own) const noexcept { return own.count() > 0 ? own : timeout_.load(); }

  // Fails the calls that have not started.
  void close();

  // Holds a place for the callbacks of `future`, which a hook is taking and which is not complete.
  // `call` is what `enqueue` gave for its call, or 0. Unless the result is null, `settle` must
  // follow.
  std::shared_ptr<Callbacks> expect(const FuturePtr& future, std::uint64_t call);

  // On a lane. Runs `complete`, which runs the callbacks, and then gives up their place.
  void settle(const std::shared_ptr<Callbacks>& callbacks, const std::function<void()>& complete);

  // Whether this thread's next collective must go through `enqueue`.
  bool isInUse() const noexcept;

  // Runs `start` in its place, on whichever thread frees that. `timeout` is its own, if positive.
  std::uint64_t enqueue(Start start, Timeout timeout);

  // Of the calls that wait. Their time runs while those ahead of them stall.
  std::optional<Timeout> shortestOwnTimeout();

  // For a wait that ends before its call has started.
  void abort(std::string_view reason);

 private:
  // A call, or a place.
  struct Step {
    Start start{};
    Timeout timeout{};
    Turn::Clock::time_point madeAt{};
    Callbacks* holder = nullptr;
    std::uint64_t number = 0;  // from 1
  };
  using Steps = std::list<Step>;

  Steps::iterator placeOfThisThread();
  std::uint64_t numberOf(Steps::iterator place) const;
  void hold(Callbacks& callbacks, Steps::iterator before);
  void passPlace(Callbacks& callbacks);
  void release(Callbacks& callbacks);
  void releaseAll();
  void startWhatIsDue(std::unique_lock<std::mutex>& lock);
  bool isOverdue(const Step& step, Turn::Clock::time_point stalledSince) const;
  bool hasFailed() const;
  void watch(const std::stop_token& stop);

  const std::atomic<Timeout>& timeout_;
  std::atomic<bool> isInUse_ = false;
  std::mutex mutex_;  // guards the rest, and all Callbacks
  std::condition_variable_any changed_;
  Communicator* group_;
  Steps steps_;
  std::list<std::shared_ptr<Callbacks>> holders_;
  std::uint64_t stepsSoFar_ = 0;
  std::size_t waitingCalls_ = 0;
  std::multiset<Timeout> ownTimeouts_;  // of those
  bool isStarting_ = false;
  std::jthread watcher_;
};

}  // namespace wigwag::python
