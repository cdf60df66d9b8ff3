#pragma once

// What the binding needs from the interpreter. Every call of the library that can wait or take a
// lock runs without the GIL, since a thread inside the library may ask for it to look for Ctrl-C.

#include <nanobind/nanobind.h>

namespace wigwag::binding {

namespace nb = nanobind;

// Releases the GIL for its lifetime. A daemon thread that wants it back while Python shuts down
// sleeps for good: Python would end that thread, which aborts a process that has C++ frames on it.
class GilRelease {
 public:
  GilRelease() noexcept : state_(PyEval_SaveThread()) {}
  GilRelease(const GilRelease&) = delete;
  GilRelease& operator=(const GilRelease&) = delete;
  ~GilRelease();

 private:
  PyThreadState* state_;
};

template <class Action>
decltype(auto) withoutGil(Action&& action) {
  const GilRelease released;
  return action();
}

// Becomes KeyboardInterrupt. It holds no Python object, so any thread may destroy it.
struct Interrupted : std::exception {
  const char* what() const noexcept override { return "it was interrupted"; }
};

// For `Options::interruptCheck`. Throws `Interrupted` if Ctrl-C is pending and Python's own handler
// is in place. The program's handlers could see an array that is half done, so they run later.
// Ctrl-C stays pending until the exception reaches Python, since a destructor that waits drops it.
void checkForCtrlC();

}  // namespace wigwag::binding
