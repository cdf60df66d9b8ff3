#pragma once

// What all files of the backend use. Of core/, only the headers that need no linking may be used.

#include <c10/util/StringUtil.h>
#include <pthread.h>
#include <wigwag/error.h>

#include "core/clock.h"
#include "core/mutex.h"
#include "core/timing.h"
#include "core/wait.h"

// Refuses a call as the library would. The parts of the message are evaluated only then.
#define WIGWAG_REQUIRE(condition, ...) \
  ((condition) ? void() : throw ::wigwag::ArgumentError(::c10::str(__VA_ARGS__)))

namespace wigwag::python {

using detail::Clock;
using detail::ConditionVariable;
using detail::Deadline;
using detail::Mutex;
using detail::MutexLock;
namespace timing = detail::timing;

// This process's only `T`. It is never destroyed, since other threads may outlive static
// destructors. A forked child gets a new one, so it never finds a mutex of its parent's locked.
template <class T>
T& processLocal() {
  static T* instance = new T;
  [[maybe_unused]] static const int kForkHandler =
      pthread_atfork(nullptr, nullptr, [] { instance = new T; });
  return *instance;
}

}  // namespace wigwag::python
