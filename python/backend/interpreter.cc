#include "python/backend/interpreter.h"

#include <c10/util/ScopeExit.h>
#include <pthread.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <optional>
#include <thread>
#include <utility>

namespace wigwag::python {
namespace {

// How many threads are running callbacks. It turns from 0 to kStopped for good.
constexpr int kStopped = -1;
std::atomic<int> runningCallbacks = 0;
thread_local bool isCallback = false;

// A forked child has none of the other threads.
[[maybe_unused]] const int forkHandler = pthread_atfork(nullptr, nullptr, [] {
  if (runningCallbacks != kStopped) runningCallbacks = isCallback ? 1 : 0;
});

bool isMainThread() { return gettid() == getpid(); }

}  // namespace

void checkSignals() {
  if (!isMainThread() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

bool holdsGil() noexcept { return Py_IsInitialized() != 0 && PyGILState_Check() != 0; }

bool isCalledFrom(const char* function) {
  using pybind11::object;
  auto frame = pybind11::reinterpret_borrow<object>(reinterpret_cast<PyObject*>(PyEval_GetFrame()));
  for (; frame && !frame.is_none(); frame = frame.attr("f_back")) {
    const object name = frame.attr("f_code").attr("co_name");
    if (PyUnicode_CompareWithASCIIString(name.ptr(), function) == 0) return true;
  }
  return false;
}

void withoutGil(const std::function<void()>& action) {
  std::optional<pybind11::gil_scoped_release> released;
  if (holdsGil()) released.emplace();
  action();
}

// Futures go on being completed meanwhile, since a callback may be waiting for one.
void beginExit() {
  for (int running = 0; !runningCallbacks.compare_exchange_strong(running, kStopped); running = 0) {
    if (running == kStopped) return;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

bool hasExitBegun() noexcept { return runningCallbacks == kStopped; }

WaitScope::WaitScope() noexcept : beganBeforeExit_(!hasExitBegun()) {}

WaitScope::~WaitScope() {
  const bool isOvertaken = hasExitBegun() && (beganBeforeExit_ || Py_IsInitialized() == 0);
  while (isOvertaken && !isMainThread()) pause();
}

void runCallbacks(bool beganBeforeExit, std::function<void()> complete) {
  int running = runningCallbacks;
  while (running != kStopped && !runningCallbacks.compare_exchange_weak(running, running + 1)) {
  }
  if (running == kStopped && beganBeforeExit) {
    // NOLINTNEXTLINE(clang-analyzer-cplusplus.NewDeleteLeaks): freeing its tensors takes the GIL
    static_cast<void>(new auto(std::move(complete)));
    return;
  }
  isCallback = true;
  const auto leave = c10::make_scope_exit([&] {
    complete = nullptr;
    isCallback = false;
    if (running != kStopped) --runningCallbacks;
  });
  complete();
}

bool isInCallback() noexcept { return isCallback; }

}  // namespace wigwag::python
