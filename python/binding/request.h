#pragma once

#include <wigwag/request.h>

#include <memory>
#include <optional>

#include "python/binding/operands.h"

namespace wigwag::binding {

// An asynchronous call, and the arrays that it uses.
struct PendingCall {
  PendingCall(const char* name, Place place) : operands(std::in_place, name, place) {}

  // Withdraws a receive that has met no message, and waits for any other call.
  ~PendingCall();

  // Whether the call has ended. If so, it gives its arrays back.
  bool releaseIfDone();

  std::optional<Operands> operands;
  bool isReleased = false;
  Request request;
};

// `wigwag.Request`. The communicator shares the call, unless it is a receive. So when Python drops
// the request, a collective or a send goes on, and a receive is withdrawn.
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
