#pragma once

#include <unistd.h>
#include <wigwag/communicator.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string_view>
#include <thread>

#include "python/backend/counter.h"
#include "python/backend/host/callback.h"
#include "python/backend/host/thread_pool.h"
#include "python/backend/interpreter/error_log.h"

namespace wigwag::python::host {

// A call or a callback's place, while it is in a CallOrder.
struct OrderEntry;

// Starts one group's collectives on CPU tensors as if each callback of its futures had run at the
// moment it was added, although it runs once its future is complete.
//
// Adding a callback reserves a *place* in a queue. Later calls wait behind the place, without
// blocking their callers. The callback runs once its place is at the front, and what it calls or
// adds goes in just ahead of its place. Only a callback that it adds to the future of a later entry
// cannot run there, and goes in just behind that entry. So the order depends on the program alone,
// and is the same on all ranks. Any thread may call.
class CallOrder : public std::enable_shared_from_this<CallOrder> {
 public:
  using Timeout = std::chrono::milliseconds;
  using EntryPtr = std::shared_ptr<OrderEntry>;

  // Makes a call on the group, or fails it if that is null. It must not throw.
  using Start = std::function<void(Communicator*)>;

  // `group` and `errors` are not used after `close`.
  CallOrder(Communicator& group, Timeout timeout, interpreter::ErrorLog& errors);

  // Fails the calls that have not started. Callbacks still run.
  void close();
  bool isClosed() const noexcept { return isClosed_; }

  // True in a forked child, which has none of the threads.
  bool isInherited() const noexcept { return owner_ != getpid(); }

  void setTimeout(Timeout timeout) noexcept { timeout_ = timeout; }

  // That of a call: its own, if positive, or else the group's.
  Timeout timeoutOf(Timeout own) const noexcept { return own.count() > 0 ? own : timeout_.load(); }

  // Calls.

  // Whether this thread's calls are ordered here. Not so in a callback that has no place here.
  bool ordersThisThread() const noexcept;

  // Whether such a call must go through `enqueue`.
  bool isInUse() const noexcept;

  // Runs `start` in its turn, on whichever thread ends the turn before. `timeout` is its own, if
  // positive.
  EntryPtr enqueue(Start start, Timeout timeout);

  // Of the calls that wait. Their time runs while those ahead of them stall.
  std::optional<Timeout> shortestOwnTimeout();

  // For a wait that ends before its call has started.
  void abort(std::string_view reason);

  // Callbacks.

  // Gives a place to `callback`, whose future waits for `awaited`. Either `release` or a successful
  // `claimIfFirst` must follow.
  EntryPtr reserve(const std::shared_ptr<Callback>& callback, ThreadPool::Job job,
                   std::span<const std::weak_ptr<OrderEntry>> awaited);

  // Its future is complete, so its job goes to a thread once the place is at the front.
  void release(const EntryPtr& place);

  // If the place is at the front now, the caller must `run` it instead.
  bool claimIfFirst(const EntryPtr& place);
  void run(const EntryPtr& place, const std::function<void()>& letNextStart = [] {});

  // Whether `entry` can only have its turn after this thread's callback has returned.
  static bool isBehindThisThread(const std::weak_ptr<OrderEntry>& entry);

  // The threads for what the library's own threads must not do, since it may block. Completing a
  // future has its own threads, so that it never waits behind a job that waits for the GIL.
  void postCallback(ThreadPool::Job job);
  void postCompletion(std::function<void()> complete);

  // Counts the places and the jobs, and also the calls whose end will post a job.
  const Counter& activity() const noexcept { return activity_; }

 private:
  using Queue = std::list<EntryPtr>;
  friend struct OrderEntry;

  Queue::iterator positionOfThisThread() WIGWAG_REQUIRES(mutex_);
  std::optional<Queue::iterator> positionBehind(std::span<const std::weak_ptr<OrderEntry>> awaited)
      WIGWAG_REQUIRES(mutex_);
  EntryPtr insert(Queue::iterator before, OrderEntry entry) WIGWAG_REQUIRES(mutex_);
  bool hasOverdueCall(Clock::time_point stalledSince) const WIGWAG_REQUIRES(mutex_);
  void watch();

  // These two let go of the mutex in between.
  void advance() noexcept WIGWAG_REQUIRES(mutex_);
  void startFirstCall() WIGWAG_REQUIRES(mutex_);

  const pid_t owner_ = getpid();
  std::atomic<Timeout> timeout_;
  interpreter::ErrorLog& errors_;
  const Counter activity_;
  ThreadPool callbacks_{"wigwag-callback"};
  ThreadPool completions_{"wigwag-future"};
  std::atomic<bool> isInUse_ = false;
  std::atomic<bool> isClosed_ = false;

  Mutex mutex_;
  ConditionVariable changed_;
  Communicator* group_ WIGWAG_GUARDED_BY(mutex_);
  Queue queue_ WIGWAG_GUARDED_BY(mutex_);
  std::size_t waitingCalls_ WIGWAG_GUARDED_BY(mutex_) = 0;
  std::multiset<Timeout> ownTimeouts_ WIGWAG_GUARDED_BY(mutex_);  // of the waiting calls
  bool isStartingCalls_ WIGWAG_GUARDED_BY(mutex_) = false;
  bool hasFailed_ WIGWAG_GUARDED_BY(mutex_) = false;  // then the order no longer matters
  std::thread watcher_ WIGWAG_GUARDED_BY(mutex_);     // started when a call first has to wait
};

}  // namespace wigwag::python::host
