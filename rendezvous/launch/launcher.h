#pragma once

// rendezvous/launch/ serves Communicator::fromEnvironment. It reads the launcher's variables into a
// `Job`, and opens the job's built-in store: rank 0 serves it, and the others connect. A
// `JobIdentity` keeps two jobs at one address apart. All of it runs on the calling thread, except
// that a port which is opened late is opened by the store's thread.

#include <wigwag/options.h>
#include <wigwag/store.h>

#include <memory>

namespace wigwag::detail::launch {

struct Launch {
  int rank = 0;
  int size = 1;
  // The caller drops it once the communicator is set up. On the rank that
  // serves it, that waits until the others have read what they need.
  std::shared_ptr<Store> store;
};

// Reads what mpirun, srun, torchrun or the user left in the environment. Throws SetupError.
Launch launchFromEnvironment(const Options& options);

}  // namespace wigwag::detail::launch
