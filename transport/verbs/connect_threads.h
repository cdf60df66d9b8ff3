#pragma once

#include <cstddef>
#include <functional>
#include <list>
#include <memory>
#include <thread>
#include <vector>

#include "core/mutex.h"
#include "transport/verbs/device.h"

// Connects queue pairs in the background. On RoCE the kernel first resolves the peer's Ethernet
// address, which blocks for a second if nobody answers. Neither the mesh nor a link may wait so
// long.
namespace wigwag::detail::verbs {

struct ConnectRequest {
  std::shared_ptr<QueuePair> queue;
  PortPair ports;
  QueueAddress peer;
};

// The outcome of some requests. Destroying it cancels them and does not wait: a queue pair that is
// in the kernel then is destroyed by its thread. So the peer must not be told to write to a queue
// pair before `isDone`.
class PendingConnect {
 public:
  struct State;

  explicit PendingConnect(std::shared_ptr<State> state) : state_(std::move(state)) {}
  PendingConnect(const PendingConnect&) = delete;
  PendingConnect& operator=(const PendingConnect&) = delete;
  ~PendingConnect();

  bool isDone() const noexcept;
  // Once it is done: the errno of one request, or 0, and whether any has failed.
  int errorOf(std::size_t request) const noexcept;
  bool hasFailed() const noexcept;

 private:
  const std::shared_ptr<State> state_;
};

// One short-lived thread for each request, so that a dead port delays no other. Thread-safe.
class ConnectThreads {
 public:
  // Waits for the tries that are under way.
  ~ConnectThreads();

  // `onDone` is called on any thread, but not after the result is destroyed. It must not block.
  std::unique_ptr<PendingConnect> start(std::vector<ConnectRequest> requests,
                                        std::function<void()> onDone);

  bool isIdle();

 private:
  struct Worker {
    std::shared_ptr<PendingConnect::State> state;
    std::thread thread;
  };

  void joinFinished() WIGWAG_REQUIRES(mutex_);

  Mutex mutex_;  // taken after any other, but before that of a State
  std::list<Worker> workers_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::detail::verbs
