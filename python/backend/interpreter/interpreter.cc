#include "python/backend/interpreter/interpreter.h"

#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/engine.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <optional>
#include <utility>

namespace wigwag::python::interpreter {
namespace {

// How many threads are running callbacks. It turns from 0 to kStopped for good.
constexpr int kStopped = -1;
std::atomic<int> runningCallbacks = 0;
thread_local bool isCallback = false;

// A forked child has none of the other threads.
[[maybe_unused]] const int forkHandler = pthread_atfork(nullptr, nullptr, [] {
  if (runningCallbacks != kStopped) runningCallbacks = isCallback ? 1 : 0;
});

}  // namespace

// The functions of the module `signal` are written in Python, and calling one would run handlers.
void checkForCtrlC() {
  if (!isMainThread() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  const auto signals = pybind11::reinterpret_borrow<pybind11::object>(
      PyDict_GetItemString(PyImport_GetModuleDict(), "_signal"));
  if (!signals || !signals.attr("getsignal")(SIGINT).is(signals.attr("default_int_handler")) ||
      PyOS_InterruptOccurred() == 0) {
    return;
  }
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  throw pybind11::error_already_set();
}

bool holdsGil() noexcept { return Py_IsInitialized() != 0 && PyGILState_Check() != 0; }

bool isMainThread() noexcept { return gettid() == getpid(); }

bool isInBackward() noexcept { return torch::autograd::get_current_graph_task_id() != -1; }

void withoutGil(const std::function<void()>& action) {
  std::optional<pybind11::gil_scoped_release> released;
  if (holdsGil()) released.emplace();
  action();
}

bool waitUntil(const std::function<bool()>& isMet, Deadline deadline) {
  bool wasMet = false;
  withoutGil([&] {
    const WaitScope waiting;
    wasMet = detail::waitUntil(isMet, deadline, checkForCtrlC);
  });
  return wasMet;
}

// Futures go on being completed meanwhile, since a callback may be waiting for one.
void beginExit() {
  detail::waitUntil([] {
    int running = 0;
    return runningCallbacks.compare_exchange_strong(running, kStopped) || running == kStopped;
  });
}

bool hasExitBegun() noexcept { return runningCallbacks == kStopped; }

WaitScope::WaitScope() noexcept : beganBeforeExit_(!hasExitBegun()) {}

WaitScope::~WaitScope() {
  const bool mustStayOut = hasExitBegun() && (beganBeforeExit_ || Py_IsInitialized() == 0);
  while (mustStayOut && !isMainThread()) pause();
}

void runCallbacks(bool beganBeforeExit, std::function<void()> complete) {
  int running = runningCallbacks;
  while (running != kStopped && !runningCallbacks.compare_exchange_weak(running, running + 1)) {
  }
  if (running == kStopped && beganBeforeExit) {
    static_cast<void>(new auto(std::move(complete)));  // freeing its tensors would take the GIL
    return;
  }
  const bool wasCallback = std::exchange(isCallback, true);
  const auto leave = c10::make_scope_exit([&] {
    complete = nullptr;
    isCallback = wasCallback;
    if (running != kStopped) --runningCallbacks;
  });
  complete();
}

bool isInCallback() noexcept { return isCallback; }

}  // namespace wigwag::python::interpreter
