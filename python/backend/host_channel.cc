#include "python/backend/host_channel.h"

#include <ATen/record_function.h>

#include <utility>

#include "python/backend/host_calls.h"
#include "python/backend/interpreter.h"

namespace wigwag::python {

HostChannel::HostChannel(Communicator communicator, std::chrono::milliseconds timeout)
    : timeout_(timeout), communicator_(std::move(communicator)) {
  communicator_.setTimeout(timeout);
}

WorkPtr HostChannel::run(Operation&& operation) {
  ledger_->freeEnded();
  if (operation.async) return ledger_->start(communicator_, std::move(operation));
  if (order_->isInUse()) {
    const WorkPtr work = ledger_->start(communicator_, std::move(operation));
    withoutGil([&work] { work->wait(); });
    return nullptr;
  }
  const at::TensorList held = operation.staging.held();
  RECORD_FUNCTION(operation.name, std::vector<c10::IValue>(held.begin(), held.end()));
  const std::shared_ptr<Turn> caller = Turn::ofThisThread();
  const std::shared_ptr<void> kept = caller ? caller->keep() : nullptr;
  for (const Call& call : operation.calls) callBlocking(communicator_, call, operation.timeout);
  operation.staging.writeBack();
  return nullptr;
}

void HostChannel::setTimeout(std::chrono::milliseconds timeout) {
  communicator_.setTimeout(timeout);
  timeout_ = timeout;
}

}  // namespace wigwag::python
