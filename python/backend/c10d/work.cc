#include "python/backend/c10d/work.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>

#include "python/backend/c10d/future.h"
#include "python/backend/common.h"
#include "python/backend/interpreter/errors.h"
#include "python/backend/interpreter/interpreter.h"

namespace wigwag::python {
namespace {

class CombinedWork final : public OrderedWork {
 public:
  CombinedWork(int rank, std::vector<WorkPtr> parts)
      : OrderedWork(rank, c10d::OpType::COALESCED), parts_(std::move(parts)) {}

  bool isCompleted() override {
    return std::ranges::all_of(parts_, [](const WorkPtr& part) { return part->isCompleted(); });
  }

  bool isSuccess() const override { return exception() == nullptr; }

  std::exception_ptr exception() const override {
    for (const WorkPtr& part : parts_) {
      if (std::exception_ptr error = part->exception()) return error;
    }
    return nullptr;
  }

  void synchronize() override {
    for (const WorkPtr& part : parts_) part->synchronize();
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const WaitLimit limit(timeout);
    for (const WorkPtr& part : parts_) part->wait(limit.left());
    return true;
  }

  std::vector<at::Tensor> result() override {
    std::vector<at::Tensor> all;
    for (const WorkPtr& part : parts_) std::ranges::move(part->result(), std::back_inserter(all));
    return all;
  }

  FuturePtr getFuture() override {
    const auto join = std::make_shared<Join>();
    at::Device device = at::kCPU;
    for (const WorkPtr& part : parts_) {
      const FuturePtr& future = join->parts.emplace_back(part->getFuture());
      if (!future->devices().empty()) device = future->devices().front();
    }
    join->whole = makeFuture(device);
    join->remaining = parts_.size() + 1;
    for (const FuturePtr& part : join->parts) {
      part->addCallback([join](c10::ivalue::Future&) { join->arrive(); }, /*uses_future=*/false);
    }
    join->arrive();
    return join->whole;
  }

  // The callbacks count as the last part's, whose wait is also the last.
  std::optional<FutureSource> futureSource() override {
    std::vector<std::optional<FutureSource>> sources;
    for (const WorkPtr& part : parts_) {
      auto* const ordered = dynamic_cast<OrderedWork*>(part.get());
      sources.push_back(ordered != nullptr ? ordered->futureSource() : std::nullopt);
    }
    std::optional<FutureSource> source = FutureSource::ofAll(sources);
    if (source) source->mayEndEarly = false;
    if (source && sources.back()) source->state->callbacks = sources.back()->state->callbacks;
    return source;
  }

  FuturePtr getFutureResult() override {
    c10::List<FuturePtr> results(c10::FutureType::create(c10::IntType::get()));
    for (const WorkPtr& part : parts_) results.push_back(part->getFutureResult());
    const auto firstFailure = [results](c10::ivalue::Future&) -> c10::IValue {
      for (const FuturePtr& result : results.vec()) {
        if (result->value().toInt() != workResultOf(nullptr)) return result->value();
      }
      return workResultOf(nullptr);
    };
    return c10::collectAll(results)->then(firstFailure, c10::IntType::get());
  }

 private:
  struct Join {
    void arrive() {
      if (--remaining > 0) return;
      std::vector<at::Tensor> all;
      for (const FuturePtr& part : parts) {
        part->wait();  // only orders the current stream, on which `whole` then completes
        if (part->hasError()) return whole->setError(part->exception_ptr());
        std::ranges::move(part->value().toTensorVector(), std::back_inserter(all));
      }
      whole->markCompleted(std::move(all));
    }

    std::vector<FuturePtr> parts;
    FuturePtr whole;
    std::atomic<std::size_t> remaining;
  };

  const std::vector<WorkPtr> parts_;
};

class FinishedWork final : public OrderedWork {
 public:
  FinishedWork(int rank, c10d::OpType type, std::vector<at::Tensor> results)
      : OrderedWork(rank, type),
        future_(makeFuture(results.empty() ? at::kCPU : results.front().device())) {
    future_->markCompleted(std::move(results));
    finish();
  }

  void synchronize() override { future_->wait(); }
  std::vector<at::Tensor> result() override { return future_->value().toTensorVector(); }
  FuturePtr getFuture() override { return future_; }
  std::optional<FutureSource> futureSource() override { return std::nullopt; }

 private:
  const FuturePtr future_;
};

}  // namespace

FuturePtr makeFuture(at::Device device) {
  std::vector<at::Device> devices;
  if (!device.is_cpu()) devices.push_back(device);
  return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
}

std::optional<FutureSource> FutureSource::ofAll(
    const std::vector<std::optional<FutureSource>>& parts) {
  FutureSource all{
      .isOrdered = true, .state = std::make_shared<FutureState>(), .mayEndEarly = true};
  for (const std::optional<FutureSource>& part : parts) {
    if (part && !all.order) all.order = part->order;
    all.isOrdered = all.isOrdered && part && part->isOrdered && part->order == all.order;
    if (!part) continue;
    std::ranges::copy(part->entries, std::back_inserter(all.entries));
    std::ranges::copy(part->messages, std::back_inserter(all.messages));
  }
  return all.order ? std::optional(std::move(all)) : std::nullopt;
}

void FutureSource::beginWait() const {
  requireNotBehind(entries);
  for (const auto& message : messages) message->startTimeout();
}

void requireNotBehind(const std::vector<std::weak_ptr<host::OrderEntry>>& entries) {
  WIGWAG_REQUIRE(
      std::ranges::none_of(entries, host::CallOrder::isBehindThisThread),
      "a future's callback cannot wait for a later call or callback of its group, which ",
      "starts only once the callback has returned. Add a callback to that one's future");
}

FuturePtr OrderedWork::getFutureResult() {
  const auto resultOf = [work = c10::intrusive_ptr<OrderedWork>::reclaim_copy(this)](
                            c10::ivalue::Future& ended) -> c10::IValue {
    work->noteEndSeen();
    return workResultOf(ended.exception_ptr());
  };
  return getFuture()->then(resultOf, c10::IntType::get());
}

int workResultOf(const std::exception_ptr& error) {
  using enum c10d::WorkResult;
  return static_cast<int>(!error ? SUCCESS : interpreter::isTimeout(error) ? TIMEOUT : COMM_ERROR);
}

std::chrono::milliseconds WaitLimit::left() const {
  using std::chrono::milliseconds;
  if (isEndless()) return limit_;
  return std::max(std::chrono::ceil<milliseconds>(deadline_ - detail::Clock::now()),
                  milliseconds(1));
}

void WaitLimit::wait(const Request& request) const {
  using std::chrono::milliseconds;
  const interpreter::WaitScope waiting;
  if (isEndless()) return request.wait();
  const auto left = std::chrono::ceil<milliseconds>(deadline_ - Clock::now());
  if (!request.waitFor(std::max(left, milliseconds::zero()))) fail();
}

void WaitLimit::waitUntil(const std::function<bool()>& isMet) const {
  if (!isMet() && !interpreter::waitUntil(isMet, deadline_)) fail();
}

void WaitLimit::fail() const {
  throw TimeoutError(c10::str("wait() timed out after ", limit_.count(),
                              " ms. The operation goes on, and can be waited for again"));
}

WorkPtr combineWorks(int rank, std::vector<WorkPtr> parts) {
  return c10::make_intrusive<CombinedWork>(rank, std::move(parts));
}

void bindCombinedWork(pybind11::module_& module) { bindWork<CombinedWork>(module, "CombinedWork"); }

WorkPtr finishedWork(int rank, c10d::OpType type, std::vector<at::Tensor> results) {
  return c10::make_intrusive<FinishedWork>(rank, type, std::move(results));
}

}  // namespace wigwag::python
