#pragma once

#include <chrono>
#include <string_view>

#include "python/backend/c10d/torch_op.h"

namespace wigwag::python {

// The half of a Backend that serves one kind of device. Any thread may call.
class DeviceBackend {
 public:
  virtual ~DeviceBackend() = default;

  // Returns null if the operation is not asynchronous, which torch takes as "already waited for".
  virtual WorkPtr run(TorchOp&& operation) = 0;

  // Whether `drain` has nothing to wait for.
  virtual bool isIdle() = 0;

  // Whether a wait outside this module may be for one of these operations. Never calls CUDA, which
  // could block behind that wait.
  virtual bool mayBeWaitedFor() = 0;

  // Waits for the collectives and sends so far. A receive may never be matched, so it counts only
  // if the program has made a stream wait for it. It may throw the error of a call that it has seen
  // end, and of no other.
  virtual void drain() = 0;

  virtual void check() = 0;
  virtual void abort(std::string_view reason) = 0;
  virtual void setTimeout(std::chrono::milliseconds timeout) = 0;
};

}  // namespace wigwag::python
