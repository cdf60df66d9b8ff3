#pragma once

// communicator/ turns the calls of a `Communicator` into bytes on links or in shared memory. A
// `Group` is behind each Communicator, and the groups that one thread makes with the same network
// and memory options share a `Context`.
//
//   setup/     forms a group               call/      checks a call's arguments
//   progress/  queues and drives calls     engines/   runs a collective
//   p2p/       matches messages            mux/       puts all groups on one link to each peer
//   fault/     finds and names failures    control/   the protocols of setup/ and fault/
//   status/    reports on the job
//
// A blocking call is driven by its caller. The context has two threads: the progress thread, for
// asynchronous and stalled calls, and the mesh's, for control messages.

#include <wigwag/communicator.h>
#include <wigwag/options.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "algorithms/cost/selection.h"
#include "communicator/call/call.h"
#include "communicator/fault/group_health.h"
#include "core/memory_budget.h"
#include "core/os/file_descriptor.h"
#include "core/os/shared_memory.h"

namespace wigwag::detail::progress {
class CallQueue;
}

namespace wigwag::detail::p2p {
class TagMatcher;
}

namespace wigwag::detail::setup {
class Membership;
struct GroupResources;
struct GroupInitArgs;
struct StoreInitArgs;
}  // namespace wigwag::detail::setup

namespace wigwag::detail::communicator {

class Context;

// What is behind a Communicator: one rank's side of one group.
class Group {
 public:
  static Communicator form(const setup::GroupInitArgs& args, const Options& options);
  static Communicator formAt(const setup::StoreInitArgs& args, const Options& options);

  // Throws if the communicator was moved from, or belongs to the parent of a forked process.
  static Group& of(const Communicator& communicator) {
    Group* group = communicator.group_.get();
    if (group == nullptr || group->isInherited()) refuseUse(group);
    return *group;
  }

  Group(setup::GroupResources resources, Options options);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  // `roster().member(r)` tells, by hostKey and processKey, who shares a host or a process.
  const setup::Roster& roster() const noexcept { return health_->roster(); }
  int rank() const noexcept { return roster().rank; }
  int size() const noexcept { return roster().size(); }

  // Here ranks are on one host only if they may share memory, so never under WIGWAG_TRANSPORT=tcp.
  const cost::Topology& topology() const noexcept { return topology_; }

  // The timeout in force is that of `health()`.
  const Options& options() const noexcept { return options_; }

  fault::GroupHealth& health() const noexcept { return *health_; }
  MemoryBudget& budget() const noexcept;
  Context& context() const noexcept;
  // The name of the provider of the link to another rank, such as "tcp".
  std::string_view transportTo(int other) const;
  call::CallBuilder callBuilder() const noexcept { return {rank(), size(), globalRank_}; }
  progress::CallQueue& calls() const noexcept { return *calls_; }
  p2p::TagMatcher& tagMatcher() const noexcept { return *tagMatcher_; }
  bool isInherited() const noexcept { return generation_ != os::forkGeneration(); }

  // Waits for the calls in flight, and withdraws the receives that have met no message.
  void drain() noexcept;

  // As Communicator describes them.
  std::optional<Communicator> split(int colour, int key);
  Communicator subgroup(std::span<const int> ranks);
  Communicator shrink();
  Communicator grow(std::shared_ptr<Store> store, int count);
  static Communicator join(std::shared_ptr<Store> store, const Options& options);
  std::uint64_t finishedBeforeShrink() const noexcept { return finishedBeforeShrink_; }

  // A collective. The same ranks, with a call order of their own for the GPU. It fails when this
  // group does, and its errors are its owner's to report: see GroupHealth::markErrorsReported.
  Communicator duplicate();

  // A collective. Maps one block of zeros in all ranks of each host of `topology()`, as large as
  // the host's first rank asks. The caller holds a grant for its part. If one rank cannot, all
  // throw.
  os::SharedMemory shareOnHost(std::size_t bytes);

 private:
  [[noreturn]] static void refuseUse(const Group* group);
  std::vector<int> allRanks() const;
  Communicator formAmong(std::span<const int> ranks, setup::GroupLabel label);
  Options currentOptions() const;

  std::shared_ptr<setup::Membership> membership_;
  std::shared_ptr<fault::GroupHealth> health_;
  int globalRank_ = roster().globalRank();
  Options options_;
  cost::Topology topology_;
  MemoryBudget::Grant grant_;
  std::vector<std::shared_ptr<const void>> reservations_;
  std::shared_ptr<progress::CallQueue> calls_;
  std::shared_ptr<p2p::TagMatcher> tagMatcher_;
  fault::GroupHealth::Subscription parentFailure_;
  std::uint64_t blocksShared_ = 0;
  std::uint64_t finishedBeforeShrink_ = 0;
  unsigned generation_ = os::forkGeneration();
};

}  // namespace wigwag::detail::communicator
