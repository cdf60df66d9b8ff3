#pragma once

#include <wigwag/communicator.h>

#include <atomic>
#include <memory>

#include "python/backend/channel.h"
#include "python/backend/host_work.h"

namespace wigwag::python {

// Operations on CPU tensors. Those that are not asynchronous run on the caller's thread, unless
// they must take their place among a DDP hook's.
class HostChannel final : public Channel {
 public:
  HostChannel(Communicator communicator, std::chrono::milliseconds timeout);
  ~HostChannel() override { order_->close(); }

  Communicator& communicator() noexcept { return communicator_; }
  std::chrono::milliseconds timeout() const noexcept { return timeout_; }

  WorkPtr run(Operation&& operation) override;
  bool isIdle() override { return ledger_->isIdle(); }
  bool mayBeWaitedFor() override { return ledger_->anyIsRunning(); }
  void drain() override { ledger_->drain(); }
  void check() override { communicator_.check(); }
  void abort(std::string_view reason) override { communicator_.abort(reason); }
  void setTimeout(std::chrono::milliseconds timeout) override;

  // Counted from now, no asynchronous call in flight may stall for longer than `longest`.
  void limitCallsInFlight(std::chrono::milliseconds longest) { ledger_->limit(longest); }

 private:
  std::atomic<std::chrono::milliseconds> timeout_;
  const std::shared_ptr<HookOrder> order_ = std::make_shared<HookOrder>(communicator_, timeout_);
  const std::shared_ptr<HostLedger> ledger_ = std::make_shared<HostLedger>(order_);
  Communicator communicator_;  // last, so that its calls end before the ledger frees their tensors
};

}  // namespace wigwag::python
