#include "python/backend/interpreter.h"

#include <c10/util/ScopeExit.h>
#include <pybind11/pybind11.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <optional>
#include <thread>

namespace wigwag::python {
namespace {

// Sequentially consistent: either `beginExit` sees a callback, or the callback sees the exit.
std::atomic<bool> callbacksHaveStopped = false;
std::atomic<int> runningCallbacks = 0;
std::atomic<bool> waitsHaveStopped = false;
thread_local int callbackDepth = 0;

bool isMainThread() { return gettid() == getpid(); }

}  // namespace

void checkSignals() {
  if (!isMainThread() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

void withoutGil(const std::function<void()>& action) {
  std::optional<pybind11::gil_scoped_release> released;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
  action();
}

void beginExit() {
  callbacksHaveStopped = true;
  while (runningCallbacks > 0) std::this_thread::sleep_for(std::chrono::milliseconds(1));
  waitsHaveStopped = true;
}

bool hasExitBegun() noexcept { return waitsHaveStopped; }

WaitScope::WaitScope() noexcept : beganBeforeExit_(!hasExitBegun()) {}

WaitScope::~WaitScope() {
  const bool isOvertaken = hasExitBegun() && (beganBeforeExit_ || Py_IsInitialized() == 0);
  while (isOvertaken && !isMainThread()) pause();
}

void runCallbacks(bool beganBeforeExit, const std::function<void()>& complete) {
  ++runningCallbacks;
  ++callbackDepth;
  const auto leave = c10::make_scope_exit([] {
    --callbackDepth;
    --runningCallbacks;
  });
  // A callback that the exit is waiting for may itself wait for a future.
  if (!beganBeforeExit || !callbacksHaveStopped || callbackDepth > 1) complete();
}

bool isInCallback() noexcept { return callbackDepth > 0; }

}  // namespace wigwag::python
