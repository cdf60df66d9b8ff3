#pragma once

#include <wigwag/options.h>
#include <wigwag/store.h>

#include <memory>

namespace wigwag::detail {

struct Launch {
  int rank = 0;
  int size = 1;
  // Where the ranks meet. The caller drops it once the communicator is set up; on the rank that
  // serves it, that waits until the others have read what they need.
  std::shared_ptr<Store> store;
};

// Reads what mpirun, srun, torchrun or the user left in the environment. Throws SetupError.
Launch launchFromEnvironment(const Options& options);

}  // namespace wigwag::detail
