#pragma once

#include <wigwag/request.h>

#include <memory>
#include <optional>

#include "python/binding/operands.h"
#include "python/library/gpu_group.h"

namespace wigwag::binding {

// An asynchronous call, and the arrays that it uses.
struct PendingCall {
  PendingCall(const char* name, Place place, OpenCommunicator& user)
      : operands(std::in_place, name, place, user) {}

  // Withdraws a receive that has met no message, and waits for any other call. A call on the GPU
  // must have ended.
  ~PendingCall();

  // Calls `action` with whichever request the call has.
  template <class Action>
  auto visit(Action action) const {
    return onGpu ? action(*onGpu) : action(request);
  }

  bool isDone() const {
    return visit([](const auto& any) { return any.isDone(); });
  }
  void wait() const {
    visit([](const auto& any) { any.wait(); });
  }

  // Whether the call has ended. If so, it gives its arrays back.
  bool releaseIfDone();

  std::optional<Operands> operands;
  bool isReleased = false;
  Request request;
  python::GpuGroup::Started onGpu;
};

// `wigwag.Request`. The communicator shares the call, unless it is a receive on the host. So when
// Python drops the request, such a receive is withdrawn, and any other call goes on.
class RequestHandle {
 public:
  explicit RequestHandle(std::shared_ptr<PendingCall> call) : call_(std::move(call)) {}
  RequestHandle(RequestHandle&&) noexcept = default;
  ~RequestHandle() {
    if (call_) call_->releaseIfDone();
  }

  PendingCall& call() const { return *call_; }

 private:
  std::shared_ptr<PendingCall> call_;
};

}  // namespace wigwag::binding
