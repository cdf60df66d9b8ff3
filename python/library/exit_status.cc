#include "python/library/exit_status.h"

#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>

#include "core/lost_errors.h"

namespace wigwag::python {
namespace {

std::atomic<pid_t> failingProcess = 0;

}  // namespace

// Python does not tell its exit handlers the status, and the C library does.
void failAtExit() noexcept {
  const auto handler = [](int status, void*) {
    if (status != 0) return;
    std::fflush(nullptr);
    std::_Exit(1);
  };
  on_exit(handler, nullptr);
  failingProcess = getpid();
}

bool failsAtExit() noexcept { return failingProcess == getpid(); }

void closeCommunicator(std::optional<Communicator>& communicator) noexcept {
  const auto before = detail::lostCallErrors;
  communicator.reset();
  if (detail::lostCallErrors != before) failAtExit();
}

}  // namespace wigwag::python
