#include "python/library/exit_status.h"

#include <cstdio>
#include <cstdlib>

#include "core/lost_errors.h"

namespace wigwag::python {

// Python does not tell its exit handlers the status, and the C library does.
void failAtExit() noexcept {
  const auto handler = [](int status, void*) {
    if (status != 0) return;
    std::fflush(nullptr);
    std::_Exit(1);
  };
  on_exit(handler, nullptr);
}

void closeCommunicator(std::optional<Communicator>& communicator) noexcept {
  const auto before = detail::lostCallErrors;
  communicator.reset();
  if (detail::lostCallErrors != before) failAtExit();
}

}  // namespace wigwag::python
