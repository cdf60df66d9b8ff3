#pragma once

#include <torch/csrc/utils/pybind.h>
#include <wigwag/request.h>

#include <atomic>
#include <chrono>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "python/backend/c10d/torch_op.h"
#include "python/backend/host/call_order.h"

namespace wigwag::python {

using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

// A future of a list of tensors on `device`.
FuturePtr makeFuture(at::Device device);

// What a work and Python's handles on its future tell each other.
struct FutureState {
  Counter callbacks;  // of the work's future, and of those that follow from it, until they return
  std::atomic<bool> isSeenToEnd = false;
};

struct FutureSource;

// A work whose future may have a source.
class OrderedWork : public c10d::Work {
 public:
  using Work::Work;

  virtual std::optional<FutureSource> futureSource() = 0;
  FuturePtr getFutureResult() override;

  // For a message: the program has begun to wait for it, or is learning that it has ended.
  virtual void startTimeout() {}
  virtual void noteEndSeen() {}
  // Waits for a message so that the job's status shows the wait. It does not throw its error.
  virtual void awaitEnd() {}
};

// What the future of CPU calls, or of a callback on such a future, waits for.
struct FutureSource {
  // Of the future that ends when all of `parts` have, of which those with no source are torch's
  // own. Nothing if all are.
  static std::optional<FutureSource> ofAll(const std::vector<std::optional<FutureSource>>& parts);

  // Throws if the wait could never end, and otherwise starts the timeouts that run only in a wait.
  void beginWait() const;

  std::shared_ptr<host::CallOrder> order{};
  bool isOrdered = false;  // whether it waits for that order's collectives and callbacks alone
  std::vector<std::weak_ptr<host::OrderEntry>> entries{};
  std::vector<c10::intrusive_ptr<OrderedWork>> messages{};
  std::shared_ptr<FutureState> state;
  bool mayEndEarly = false;  // before all of `messages` have, as `collect_all` does at an error
};

// Throws if a callback is about to wait for what can only start once it has returned.
void requireNotBehind(const std::vector<std::weak_ptr<host::OrderEntry>>& entries);

// What `getFutureResult` gives for a work that has failed with `error`, which may be null.
int workResultOf(const std::exception_ptr& error);

// The time that `Work::wait` has left. Running out of it is an error that leaves the call running.
class WaitLimit {
 public:
  // Unlimited unless `limit` is positive.
  WaitLimit(std::chrono::milliseconds limit = kNoTimeout)
      : limit_(limit), deadline_(isEndless() ? Deadline::max() : detail::deadlineAfter(limit)) {}

  bool isEndless() const noexcept { return limit_.count() <= 0; }
  // As the limit of a further wait, so never 0.
  std::chrono::milliseconds left() const;
  void wait(const Request& request) const;
  void waitUntil(const std::function<bool()>& isMet) const;

 private:
  [[noreturn]] void fail() const;

  std::chrono::milliseconds limit_;
  Deadline deadline_;
};

// One work that ends when all of `parts` have: what a coalescing block returns.
WorkPtr combineWorks(int rank, std::vector<WorkPtr> parts);

void bindCombinedWork(pybind11::module_& module);

// A work that has ended, with `results` ready on the current stream.
WorkPtr finishedWork(int rank, c10d::OpType type, std::vector<at::Tensor> results);

}  // namespace wigwag::python
