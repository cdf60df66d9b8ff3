#pragma once

#include <functional>

namespace wigwag::python {

// Runs Python's signal handlers and throws what they raise, such as KeyboardInterrupt. Does nothing
// off the main thread, which alone may run them.
void checkSignals();

bool holdsGil() noexcept;

// Whether a Python function of this name is on this thread's stack. Needs the GIL.
bool isCalledFrom(const char* function);

// Runs `action` with the GIL released, whether or not the caller holds it.
void withoutGil(const std::function<void()>& action);

// Python kills a thread that asks for the GIL while it shuts down, and that aborts the process if
// C++ frames are in the way. After this call, what began before it stays out of Python. It waits
// for the callbacks that are running, so it must not hold the GIL.
void beginExit();
bool hasExitBegun() noexcept;

// The scope of a wait. If the exit overtakes it on a daemon thread, the thread never leaves it.
class WaitScope {
 public:
  WaitScope() noexcept;
  WaitScope(const WaitScope&) = delete;
  WaitScope& operator=(const WaitScope&) = delete;
  ~WaitScope();

 private:
  const bool beganBeforeExit_;
};

// Runs and frees `complete`, which runs the callbacks of a future, unless the exit has overtaken
// its call.
void runCallbacks(bool beganBeforeExit, std::function<void()> complete);
bool isInCallback() noexcept;

}  // namespace wigwag::python
