#include "python/library/exit_status.h"

#include <cstdio>
#include <cstdlib>
#include <memory>

#include "communicator/group.h"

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
  std::shared_ptr<const detail::fault::GroupHealth> health;
  try {
    if (communicator)
      health = detail::communicator::Group::of(*communicator).health().shared_from_this();
  } catch (const std::exception&) {  // in a forked child, whose parent has the calls
  }
  communicator.reset();
  if (health && health->hasLostCallError()) failAtExit();
}

}  // namespace wigwag::python
