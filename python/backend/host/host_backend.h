#pragma once

// Calls on CPU tensors. A `HostBackend` makes one group's calls on its `Communicator`. The
// `WorkRegistry` owns the asynchronous ones, and the `CallOrder` holds back those that must wait
// for a future's `Callback`.
//
// A call starts on the caller's thread, or on the one that ends the callback ahead of it. It ends
// on whichever thread drives the library, which never takes the GIL for that. Futures are completed
// on the "wigwag-future" threads, Python's callbacks run on the "wigwag-callback" threads, and the
// "wigwag-order" thread times the calls that wait behind a callback.

#include <wigwag/communicator.h>

#include <atomic>
#include <memory>

#include "python/backend/c10d/device_backend.h"
#include "python/backend/host/host_work.h"

namespace wigwag::python::host {

class HostBackend final : public DeviceBackend {
 public:
  HostBackend(Communicator communicator, std::chrono::milliseconds timeout);
  ~HostBackend() override { order_->close(); }

  Communicator& communicator() noexcept { return communicator_; }
  std::chrono::milliseconds timeout() const noexcept { return order_->timeoutOf({}); }
  interpreter::ErrorLog& errors() noexcept { return *errors_; }
  WorkRegistry& works() noexcept { return *registry_; }
  bool isInherited() const noexcept { return order_->isInherited(); }

  // For an error that a call throws. If a callback raises it, the program may never see it.
  void recordIfInCallback(const std::exception_ptr& error);

  WorkPtr run(TorchOp&& operation) override;
  bool isIdle() override { return registry_->isIdle(); }
  bool mayBeWaitedFor() override { return registry_->anyIsRunning(); }
  void drain() override { registry_->drain(); }
  void check() override { communicator_.check(); }
  void abort(std::string_view reason) override { communicator_.abort(reason); }
  void setTimeout(std::chrono::milliseconds timeout) override;

 private:
  void runWithoutWork(const TorchOp& operation);
  void checkAtEndOfBackward();

  const std::shared_ptr<interpreter::ErrorLog> errors_ = interpreter::ErrorLog::make();
  const std::shared_ptr<CallOrder> order_;
  const std::shared_ptr<WorkRegistry> registry_ = std::make_shared<WorkRegistry>(order_, errors_);
  std::atomic<int> checkedBackward_ = -1;  // the latest pass that has its check
  Communicator communicator_;  // last, so that its calls end before their tensors are freed
};

}  // namespace wigwag::python::host
