#pragma once

#include <sys/epoll.h>

#include <cstdint>
#include <functional>
#include <unordered_map>
#include <vector>

#include "core/clock.h"
#include "core/os/file_descriptor.h"

namespace wigwag::detail::connect {

// Calls a function for each descriptor that is ready, for as long as it is. The owner locks around
// everything but `wait`.
class Poller {
 public:
  // Keeps one descriptor watched. It must end before the descriptor does, and may end in a
  // callback.
  class Watch {
   public:
    Watch(Poller& poller, int descriptor, std::function<void()> onReady);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

    // Whether room to write counts as ready, as well as something to read.
    void wantRoom(bool wanted) noexcept {
      want(wanted ? EPOLLIN | EPOLLOUT : std::uint32_t{EPOLLIN});
    }
    // Whether it counts in place of that.
    void wantOnlyRoom(bool wanted) noexcept { want(wanted ? EPOLLOUT : EPOLLIN); }

   private:
    void want(std::uint32_t events) noexcept;

    Poller& poller_;
    int descriptor_;
    std::uint64_t token_;
    std::uint32_t events_ = EPOLLIN;
  };

  Poller();

  // Whether it has found all that are ready.
  bool wait(Deadline deadline) noexcept;
  // Makes the calls for what `wait` found.
  void dispatch();

 private:
  os::FileDescriptor epoll_;
  // By token and not by descriptor, whose number may be reused between `wait` and `dispatch`.
  std::unordered_map<std::uint64_t, std::function<void()>> callbacks_;
  std::uint64_t nextToken_ = 0;
  std::vector<epoll_event> events_;
  int ready_ = 0;
};

}  // namespace wigwag::detail::connect
