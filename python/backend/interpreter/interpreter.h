#pragma once

// What the backend needs from the Python interpreter: the GIL and waits (here), Ctrl-C (ctrl_c.h),
// exceptions (errors.h), the errors that nobody has seen (`ErrorLog`) and the end of the program
// (exit.h). The folder's one thread, "wigwag-ctrl-c", sleeps until Ctrl-C is pressed.
//
// No thread asks for the GIL while it holds a mutex that a thread with the GIL could want.

#include <functional>

#include "python/backend/common.h"

namespace wigwag::python::interpreter {

// Throws KeyboardInterrupt if Ctrl-C is pending and that is what Python would do about it. It runs
// none of the program's signal handlers: they could see the tensors of a call that is half done, so
// they wait until the main thread is back in Python. Does nothing on other threads.
void checkForCtrlC();

bool holdsGil() noexcept;
bool isMainThread() noexcept;
bool isInBackward() noexcept;

// Runs `action` with the GIL released, whether or not the caller holds it.
void withoutGil(const std::function<void()>& action);

// Polls without the GIL until `isMet()`, or throws on Ctrl-C. False at the deadline.
bool waitUntil(const std::function<bool()>& isMet, Deadline deadline = Deadline::max());

// Python kills a thread that asks for the GIL while it shuts down, and that aborts the process if
// C++ frames are in the way. After this call, what began before it stays out of Python. It waits
// for the callbacks that are running, so it must not hold the GIL.
void beginExit();
bool hasExitBegun() noexcept;

// The scope of a wait. A daemon thread that is inside it at `beginExit` never leaves it.
class WaitScope {
 public:
  WaitScope() noexcept;
  WaitScope(const WaitScope&) = delete;
  WaitScope& operator=(const WaitScope&) = delete;
  ~WaitScope();

 private:
  const bool beganBeforeExit_;
};

// Runs and frees `complete`, which runs the callbacks of a future, unless its call began before
// `beginExit` and that has been called since.
void runCallbacks(bool beganBeforeExit, std::function<void()> complete);
bool isInCallback() noexcept;

}  // namespace wigwag::python::interpreter
