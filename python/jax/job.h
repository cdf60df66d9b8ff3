#pragma once

// jax/ is the library that XLA loads in place of MPI for its CPU collectives. mpi_abi.cc has the
// functions that XLA calls, on its own threads, and python_api.cc those that wigwag/_jax/ calls.
// Both work on the one `Job`. No thread runs here.

#include <wigwag/communicator.h>
#include <wigwag/error.h>

#include <memory>
#include <string_view>
#include <vector>

#include "core/mutex.h"

namespace wigwag::jax {

// The error for a group that XLA uses although nobody announced it.
ArgumentError unknownGroup();

// This process's end of a JAX job, in which a rank is a process index. Any thread may call.
class Job {
 public:
  explicit Job(Communicator world);

  // The job of JAX's present CPU client. `current` throws if there is none.
  static std::shared_ptr<Job> current();
  static void makeCurrent(std::shared_ptr<Job> job);

  Communicator& world() { return *world_; }

  // Says which ranks XLA's next group has, in their order there. XLA does not tell MPI that, so
  // wigwag/_jax/groups.py announces each group and then makes XLA ask for it.
  void announceGroup(std::vector<int> ranks);

  // Connects the announced group, in which this rank must have the position `rank`. No two of XLA's
  // groups share a communicator, even if they have the same ranks: they are then on other devices
  // of those processes, and XLA does not order the calls of different devices.
  std::shared_ptr<Communicator> takeGroup(int rank);

  // Fails every group on every rank. XLA cannot recover one, so no peer is left waiting.
  void abort(std::string_view reason);

 private:
  const std::shared_ptr<Communicator> world_;
  detail::Mutex mutex_;
  bool isWorldTaken_ WIGWAG_GUARDED_BY(mutex_) = false;
  std::vector<int> announced_ WIGWAG_GUARDED_BY(mutex_);
  std::vector<std::weak_ptr<Communicator>> subgroups_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::jax
