#include "core/os/system.h"

#include <fmt/core.h>
#include <pthread.h>
#include <sys/random.h>
#include <wigwag/error.h>

#include <cerrno>
#include <csignal>
#include <system_error>
#include <utility>

#include "core/os/file_descriptor.h"

namespace wigwag::detail::os {
namespace {

// A new thread inherits its creator's mask, so there is no moment at which it could take a signal.
class BlockedSignals {
 public:
  BlockedSignals() {
    sigset_t blocked;
    sigfillset(&blocked);
    for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&blocked, fault);
    pthread_sigmask(SIG_SETMASK, &blocked, &previous_);
  }
  BlockedSignals(const BlockedSignals&) = delete;
  BlockedSignals& operator=(const BlockedSignals&) = delete;
  ~BlockedSignals() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

 private:
  sigset_t previous_{};
};

}  // namespace

std::uint64_t randomId() {
  std::uint64_t id = 0;
  while (id == 0) {
    if (getrandom(&id, sizeof id, 0) < 0 && errno != EINTR) throwSystemError("getrandom");
  }
  return id;
}

std::thread startThread(const char* name, std::function<void()> body) {
  const BlockedSignals blocked;
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    throw ResourceError(
        fmt::format("cannot start a thread: {}. Check the limits on processes (ulimit -u) and "
                    "memory (ulimit -v).",
                    error.what()));
  }
}

}  // namespace wigwag::detail::os
