#pragma once

#include <wigwag/request.h>

#include <chrono>
#include <functional>
#include <vector>

#include "python/backend/operation.h"

namespace wigwag::python {

using FuturePtr = c10::intrusive_ptr<c10::ivalue::Future>;

// A future of a list of tensors on `device`.
FuturePtr makeFuture(at::Device device);

// The time that `Work::wait` has left. Running out of it is an error that leaves the call running.
class WaitLimit {
 public:
  // Unlimited unless `limit` is positive.
  explicit WaitLimit(std::chrono::milliseconds limit);

  bool isEndless() const noexcept { return limit_.count() <= 0; }
  void wait(const Request& request) const;
  void throwIfPassed() const;

 private:
  [[noreturn]] void fail() const;

  std::chrono::milliseconds limit_;
  std::chrono::steady_clock::time_point start_;
};

// Polls until `isDone`, so that Ctrl-C and `limit` can end the wait.
void pollUntil(const std::function<bool()>& isDone, const WaitLimit& limit = WaitLimit(kNoTimeout));

// One work that ends when all of `parts` have: what a coalescing block returns.
WorkPtr combineWorks(int rank, std::vector<WorkPtr> parts);

// A work that has ended, with `results` ready on the current stream.
WorkPtr finishedWork(int rank, c10d::OpType type, std::vector<at::Tensor> results);

}  // namespace wigwag::python
