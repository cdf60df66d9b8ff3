#include "python/backend/c10d/future.h"

#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "python/backend/cuda/cuda_failures.h"
#include "python/backend/host/callback.h"
#include "python/backend/interpreter/errors.h"
#include "python/backend/interpreter/interpreter.h"

namespace wigwag::python {
namespace {

namespace py = pybind11;
using TorchFuture = torch::jit::PythonFutureWrapper;

// The CallOrder in which a callback that this thread adds has a place, or null.
std::shared_ptr<host::CallOrder> orderFor(const FutureSource& source) {
  if (!source.isOrdered) return nullptr;
  return host::Callback::current() ? host::Callback::current()->order : source.order;
}

// Completes `trigger`, which runs the one callback that torch has on it, once `future` is complete.
host::ThreadPool::Job jobFor(FuturePtr future, FuturePtr trigger,
                             std::shared_ptr<host::Callback> callback, const FutureSource& source) {
  return [future = std::move(future), trigger = std::move(trigger), callback = std::move(callback),
          messages = source.messages, pending = source.state->callbacks.take(),
          began = !interpreter::hasExitBegun()](const std::function<void()>& letNextStart) mutable {
    interpreter::runCallbacks(began, [&, future = std::move(future), trigger = std::move(trigger),
                                      messages = std::move(messages)] {
      const py::gil_scoped_acquire gil;  // first, or a thread would start for each job that is due
      letNextStart();
      const host::Callback::Scope running(callback);
      for (const auto& message : messages) message->noteEndSeen();
      callback->unreadError = future->exception_ptr();
      trigger->markCompleted();
      callback->unreadError = nullptr;  // freeing it may need the GIL
    });
    pending = {};
  };
}

void whenComplete(c10::ivalue::Future& future, std::function<void()> action) {
  future.addCallback([action = std::move(action)](c10::ivalue::Future&) { action(); },
                     /*uses_future=*/false);
}

// torch runs the callback of a complete future at once. But callbacks that each add the next would
// overflow the stack on a rank whose calls end quickly. A future that the program has not seen to
// end might as well be pending, so there such a chain moves to another thread.
bool mayRunAtOnce(const c10::ivalue::Future& future, bool isSeenToEnd) {
  constexpr int kMostNestedCallbacks = 16;
  return future.completed() && (isSeenToEnd || host::Callback::depth() < kMostNestedCallbacks);
}

// A program that knows the future to be complete may count on its callback having run. So there the
// caller waits for the callback's turn.
void runInTurn(c10::ivalue::Future& future, bool isSeenToEnd,
               const std::shared_ptr<host::CallOrder>& order,
               const host::CallOrder::EntryPtr& place) {
  const auto claim = [&] { return order->claimIfFirst(place); };
  const auto release = [order, place] { order->release(place); };
  if (mayRunAtOnce(future, isSeenToEnd) && claim()) return order->run(place);
  if (!future.completed() || !isSeenToEnd || host::CallOrder::isBehindThisThread(place))
    return whenComplete(future, release);
  try {
    interpreter::waitUntil(claim);
  } catch (...) {
    release();
    throw;
  }
  order->run(place);
}

// Completes `trigger` once `future` is complete and the callback on it has its turn. Gives the
// source of the callback's own future.
FutureSource addCallback(const FutureSource& source, const TorchFuture& future,
                         const TorchFuture& trigger, const std::string& function) {
  const std::shared_ptr<host::Callback> callback = host::Callback::add(function);
  if (source.isOrdered) callback->takePosition();
  host::ThreadPool::Job job = jobFor(future.fut, trigger.fut, callback, source);
  const std::shared_ptr<host::CallOrder> order =
      interpreter::hasExitBegun() ? nullptr : orderFor(source);
  FutureSource next = source;
  next.state = std::make_shared<FutureState>(source.state->callbacks);
  next.isOrdered = order != nullptr;
  if (order) {
    const host::CallOrder::EntryPtr place =
        order->reserve(callback, std::move(job), source.entries);
    next.entries = {place};
    runInTurn(*future.fut, source.state->isSeenToEnd, order, place);
  } else if (mayRunAtOnce(*future.fut, source.state->isSeenToEnd)) {
    job([] {});
  } else {
    whenComplete(*future.fut, [pool = source.order, job = std::move(job)]() mutable {
      pool->postCallback(std::move(job));
    });
  }
  return next;
}

void awaitFuture(const FutureSource& source, const TorchFuture& future) {
  if (!future.fut->completed()) {
    interpreter::withoutGil([&] {
      const interpreter::WaitScope waiting;
      source.beginWait();
      for (const auto& message : source.messages) {
        if (!source.mayEndEarly) message->awaitEnd();
      }
      future.fut->wait();
    });
  }
  source.state->isSeenToEnd = true;
  for (const auto& message : source.messages) message->noteEndSeen();
}

// A CUDA future is complete from the start, and waiting for it only orders the stream.
bool isOfCudaCall(const TorchFuture& future) {
  return !future.fut->devices().empty() && future.fut->completed();
}

void awaitIfUpdatingWeights(const TorchFuture& future) {
  if (!cuda::isUpdatingWeights || !isOfCudaCall(future)) return;
  future.fut->wait();
  cuda::awaitCudaCallsIfUpdating();
}

// Python is about to get the value of `future`, which is its error if it has one.
void noteRead(const TorchFuture& future) {
  awaitIfUpdatingWeights(future);
  const std::shared_ptr<host::Callback>& reader = host::Callback::current();
  if (reader && reader->unreadError && reader->unreadError == future.fut->exception_ptr())
    reader->unreadError = nullptr;
}

// A callback that completes another future must not turn its own future's error into a success.
bool passOnUnreadError(const TorchFuture& other) {
  const std::shared_ptr<host::Callback>& caller = host::Callback::current();
  const std::exception_ptr error = caller ? caller->unreadError : nullptr;
  if (!error || other.fut->completed()) return false;
  interpreter::withoutGil([&] { other.fut->setError(error); });
  return true;
}

// For a future with no source. All ranks run the callback of a CUDA future at the moment it is
// added, so it needs no origin. If `hasFuture`, the callback's result completes a future, as with
// `then`.
py::function withOrigin(const TorchFuture& future, const py::function& function,
                        const std::string& name, bool hasFuture) {
  awaitIfUpdatingWeights(future);
  if (isOfCudaCall(future)) return function;
  return py::cpp_function(
      [function, hasFuture, callback = host::Callback::add(name)](const py::object& done) {
        const host::Callback::Scope running(callback);
        const std::exception_ptr error = done.cast<const TorchFuture&>().fut->exception_ptr();
        if (error && interpreter::isFromCall(error)) callback->unreadError = error;
        const auto forget = c10::make_scope_exit([&] { callback->unreadError = nullptr; });
        py::object result = function(done);
        if (hasFuture && callback->unreadError) done.attr("value")();
        return result;
      });
}

}  // namespace

py::object futureForPython(FuturePtr future, std::optional<FutureSource> source) {
  const py::object plain = py::cast(std::make_shared<TorchFuture>(std::move(future)));
  if (!source) return plain;
  return py::module_::import("wigwag._futures").attr("Future")(plain, std::move(*source));
}

void bindFutures(py::module_& module) {
  py::class_<FutureSource>(module, "FutureSource")
      .def_static("of_all", &FutureSource::ofAll)
      .def("add_callback", &addCallback)
      .def("wait", &awaitFuture);
  module.def("share_future", [](TorchFuture& handle, const TorchFuture& plain) {
    handle.fut = plain.fut;
    handle.unwrap_func = plain.unwrap_func;
  });
  module.def("with_origin", &withOrigin);
  module.def("note_read", &noteRead);
  module.def("pass_on_unread_error", &passOnUnreadError);
  module.def("has_unread_error", [] { return host::Callback::current()->unreadError != nullptr; });
}

}  // namespace wigwag::python
