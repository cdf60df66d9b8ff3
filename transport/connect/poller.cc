#include "transport/connect/poller.h"

#include <wigwag/error.h>

#include <cerrno>
#include <utility>

namespace wigwag::detail::connect {

Poller::Watch::Watch(Poller& poller, int descriptor, std::function<void()> onReady)
    : poller_(poller), descriptor_(descriptor), token_(poller.nextToken_++) {
  poller_.callbacks_.emplace(token_, std::move(onReady));
  epoll_event event{EPOLLIN, {.u64 = token_}};
  if (epoll_ctl(poller_.epoll_.get(), EPOLL_CTL_ADD, descriptor_, &event) == 0) return;
  const int error = errno;
  poller_.callbacks_.erase(token_);
  if (error == ENOSPC) {
    throw ResourceError("cannot watch a socket. Raise the sysctl fs.epoll.max_user_watches.");
  }
  errno = error;
  os::throwSystemError("cannot watch a socket");
}

Poller::Watch::~Watch() {
  epoll_ctl(poller_.epoll_.get(), EPOLL_CTL_DEL, descriptor_, nullptr);
  poller_.callbacks_.erase(token_);
}

void Poller::Watch::want(std::uint32_t events) noexcept {
  if (std::exchange(events_, events) == events) return;
  epoll_event event{events, {.u64 = token_}};
  epoll_ctl(poller_.epoll_.get(), EPOLL_CTL_MOD, descriptor_, &event);
}

Poller::Poller()
    : epoll_(os::FileDescriptor::open("cannot open an epoll descriptor",
                                      [] { return epoll_create1(EPOLL_CLOEXEC); })),
      events_(64) {}

bool Poller::wait(Deadline deadline) noexcept {
  do {
    const auto sleep =
        std::chrono::ceil<std::chrono::milliseconds>(Clock::sleepTimeUntil(deadline));
    ready_ = epoll_wait(epoll_.get(), events_.data(), static_cast<int>(events_.size()),
                        static_cast<int>(sleep.count()));
  } while (ready_ <= 0 && Clock::now() < deadline);
  return ready_ >= 0 && ready_ < std::ssize(events_);
}

void Poller::dispatch() {
  const int ready = std::exchange(ready_, 0);
  for (int index = 0; index < ready; ++index) {
    const std::uint64_t token = events_[static_cast<std::size_t>(index)].data.u64;
    const auto found = callbacks_.find(token);
    if (found == callbacks_.end()) continue;
    const std::function<void()> callback = found->second;  // the call may end its own watch
    callback();
  }
}

}  // namespace wigwag::detail::connect
