#pragma once

#include <wigwag/export.h>

#include <chrono>
#include <cstddef>
#include <exception>
#include <functional>
#include <memory>

namespace wigwag::detail::progress {
class Completion;
}

namespace wigwag {

/// What a receive took in.
struct Received {
  int source = -1;
  std::size_t count = 0;  ///< elements; a message may be shorter than the buffer
};

/// A call in flight. It moves on by itself; its buffers are the library's until it is done.
class [[nodiscard, gnu::visibility("default")]] Request {
 public:
  /// A request that is already done.
  Request() noexcept = default;
  explicit Request(std::shared_ptr<detail::progress::Completion> completion) noexcept;
  Request(Request&&) noexcept = default;
  Request& operator=(Request&& other) noexcept;

  /// Waits for the call, so that unwinding never frees a buffer in use. A receive that has met no
  /// message is withdrawn instead. An error is not lost: if it has failed the communicator, the
  /// next call throws it, and the communicator's destructor prints one that nobody was given.
  ~Request();

  /// Whether the call has ended, well or badly. Never waits or throws.
  bool isDone() const noexcept;

  /// Waits until the call has ended, and throws its error if it has one.
  void wait() const;

  /// Like `wait`, but gives false once `limit` has passed. The call goes on.
  bool waitFor(std::chrono::milliseconds limit) const;

  /// Gives this call a timeout of its own in place of `Options::timeout`, counted from now. The
  /// communicator fails once nothing has moved for so long, even if nobody waits. Without one, a
  /// send or a receive times out only while a thread waits for it, counted from the wait's start.
  void setTimeout(std::chrono::milliseconds timeout) const;

  /// Waits for a receive, and tells what it took in.
  Received received() const;

  /// Runs `callback` once when the call ends, with its error or null: at once if it has ended,
  /// otherwise on the progress thread or on a thread that waits, before `wait` returns. What it
  /// throws is dropped. It may make further calls and wait for them. The callbacks of one
  /// communicator's collectives run in call order, each once the one before has returned, or has
  /// begun to wait for that very call.
  void onDone(std::function<void(std::exception_ptr)> callback) const;

 private:
  std::shared_ptr<detail::progress::Completion> completion_;
};

}  // namespace wigwag
