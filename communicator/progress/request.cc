#include <wigwag/error.h>
#include <wigwag/request.h>

#include <string>
#include <utility>

#include "communicator/progress/completion.h"

namespace wigwag {

// A callback may destroy its Request, so each method that may run one holds the completion itself.

Request::Request(std::shared_ptr<detail::progress::Completion> completion) noexcept
    : completion_(std::move(completion)) {}

Request& Request::operator=(Request&& other) noexcept {
  Request taken(std::move(other));
  std::swap(completion_, taken.completion_);
  return *this;
}

Request::~Request() {
  if (completion_) completion_->abandon();
}

bool Request::isDone() const noexcept { return !completion_ || completion_->poll(); }

void Request::wait() const { received(); }

bool Request::waitFor(std::chrono::milliseconds limit) const {
  const auto held = completion_;
  return !held || held->wait(detail::deadlineAfter(limit));
}

void Request::setTimeout(std::chrono::milliseconds timeout) const {
  if (timeout.count() <= 0) {
    throw ArgumentError("setTimeout: the timeout is " + std::to_string(timeout.count()) +
                        " ms, but must be above 0");
  }
  if (completion_) completion_->setTimeout(timeout);
}

Received Request::received() const {
  const auto held = completion_;
  return held && held->wait() ? held->received() : Received{};
}

void Request::onDone(std::function<void(std::exception_ptr)> callback) const {
  if (!callback) throw ArgumentError("onDone: the callback is empty");
  const auto held = completion_;
  held ? held->onDone(std::move(callback)) : callback(nullptr);
}

}  // namespace wigwag
