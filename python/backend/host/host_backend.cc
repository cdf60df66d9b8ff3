#include "python/backend/host/host_backend.h"

#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>

#include <utility>

#include "python/backend/interpreter/errors.h"
#include "python/backend/interpreter/interpreter.h"

namespace wigwag::python::host {

HostBackend::HostBackend(Communicator communicator, std::chrono::milliseconds timeout)
    : order_(std::make_shared<CallOrder>(communicator_, timeout, *errors_)),
      communicator_(std::move(communicator)) {
  communicator_.setTimeout(timeout);
}

WorkPtr HostBackend::run(TorchOp&& operation) try {
  registry_->freeEnded();
  const bool isOrdered = !operation.isMessage() && order_->ordersThisThread();
  if (!isOrdered) operation.carryOriginOfCallback();
  const bool isQueued = isOrdered && order_->isInUse();
  if (operation.async) {
    if (!Callback::current()) checkAtEndOfBackward();
    return registry_->start(communicator_, std::move(operation), isQueued);
  }

  // Works end in the order of their calls. A call without one could return while the library's
  // thread still copies an earlier one's outputs, which a program may read after a barrier.
  if (isQueued || operation.hasOwnTimeout() || registry_->hasCollectivesInFlight()) {
    const WorkPtr work = registry_->start(communicator_, std::move(operation), isQueued);
    interpreter::withoutGil([&work] { work->wait(); });
  } else {
    runWithoutWork(operation);
  }
  return nullptr;
} catch (const MismatchError&) {
  errors_->record(std::current_exception());  // so that, once raised, it stands for later calls too
  throw;
} catch (const Error&) {
  recordIfInCallback(std::current_exception());
  throw;
}

void HostBackend::recordIfInCallback(const std::exception_ptr& error) {
  if (Callback::current() && !interpreter::isAbortBy(communicator_.rank(), error))
    errors_->record(error);
}

void HostBackend::runWithoutWork(const TorchOp& operation) {
  const at::TensorList held = operation.staging.held();
  RECORD_FUNCTION(operation.name, std::vector<c10::IValue>(held.begin(), held.end()));
  const std::shared_ptr<Callback>& caller = Callback::current();
  const Counter::Token inFlight = caller ? caller->collectivesInFlight.take() : Counter::Token();
  for (const OwnedCollectiveOp& op : operation.collectives) {
    const ScopedCallLabel label(op.label);
    communicator_.run(op);
  }
  operation.staging.writeBack();
  operation.recorded.complete();
}

// A DDP hook may learn that its call has ended in a way that does not tell it of the error. The
// check is queued twice, so that it comes after DDP's wait for the hooks' futures.
void HostBackend::checkAtEndOfBackward() {
  const int backward = torch::autograd::get_current_graph_task_id();
  if (backward == -1 || checkedBackward_.exchange(backward) == backward) return;
  torch::autograd::Engine& engine = torch::autograd::Engine::get_default_engine();
  engine.queue_callback([&engine, errors = errors_] {
    engine.queue_callback([errors] {
      if (const std::exception_ptr error = errors->unseen())
        std::rethrow_exception(interpreter::forTorch(error));
    });
  });
}

void HostBackend::setTimeout(std::chrono::milliseconds timeout) {
  communicator_.setTimeout(timeout);
  order_->setTimeout(timeout);
}

}  // namespace wigwag::python::host
