#pragma once

#include <chrono>
#include <string_view>

#include "python/backend/operation.h"

namespace wigwag::python {

// Runs one group's operations on one kind of device. Any thread may call.
class Channel {
 public:
  virtual ~Channel() = default;

  // Returns null if the operation is not asynchronous, which torch takes as "already waited for".
  virtual WorkPtr run(Operation&& operation) = 0;

  // Whether `drain` has nothing to wait for.
  virtual bool isIdle() = 0;

  // Whether a wait outside this module may be for one of these operations. Never calls CUDA, which
  // could block behind that wait.
  virtual bool mayBeWaitedFor() = 0;

  // Waits for the collectives and sends so far, and throws the first error. Receives may never be
  // matched, so they are not waited for.
  virtual void drain() = 0;

  virtual void check() = 0;
  virtual void abort(std::string_view reason) = 0;
  virtual void setTimeout(std::chrono::milliseconds timeout) = 0;
};

}  // namespace wigwag::python
