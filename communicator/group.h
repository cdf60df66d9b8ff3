#pragma once

#include <wigwag/communicator.h>
#include <wigwag/options.h>

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "algorithms/selection.h"
#include "communicator/call.h"
#include "communicator/memory_budget.h"
#include "communicator/monitor.h"
#include "core/file_descriptor.h"
#include "core/shared_memory.h"

namespace wigwag::detail {

class CallQueue;
class Mailbox;
class Membership;
struct Agreement;
struct Founding;

// What is behind a Communicator: one rank's share of one group.
class Group {
 public:
  static Communicator form(const Founding& founding, const Options& options);

  // Throws if the communicator was moved from, or belongs to the parent of a forked process.
  static Group& of(const Communicator& communicator) {
    Group* group = communicator.group_.get();
    if (group == nullptr || group->isInherited()) refuseUse(group);
    return *group;
  }

  Group(Agreement agreement, Options options);
  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  // `roster().member(r)` tells, by hostKey and processKey, who shares a host or a process.
  const Roster& roster() const noexcept { return monitor_->roster(); }
  int rank() const noexcept { return roster().rank; }
  int size() const noexcept { return roster().size(); }

  // Here ranks are on one host only if they may share memory, so never under WIGWAG_TRANSPORT=tcp.
  const Topology& topology() const noexcept { return topology_; }

  // The timeout in force is the monitor's.
  const Options& options() const noexcept { return options_; }

  Monitor& monitor() const noexcept { return *monitor_; }
  MemoryBudget& budget() const noexcept;
  Rdma& rdma() const noexcept;
  CallMaker callMaker() const noexcept { return {rank(), size()}; }
  CallQueue& calls() const noexcept { return *calls_; }
  Mailbox& mailbox() const noexcept { return *mailbox_; }
  bool isInherited() const noexcept { return generation_ != forkGeneration(); }

  // Waits for the calls in flight, and withdraws the receives that have met no message.
  void drain() noexcept;

  // As Communicator describes them.
  std::optional<Communicator> split(int colour, int key);
  Communicator subgroup(std::span<const int> ranks);
  Communicator shrink();

  // A collective. The same ranks, with a call order of their own. It fails when this group does.
  Communicator duplicate();

  // A collective. Maps one block of zeros in all ranks of each host of `topology()`, as large as
  // the host's first rank asks. The caller holds a grant for its share. If one rank cannot, all
  // throw.
  SharedMemory shareOnHost(std::size_t bytes);

 private:
  [[noreturn]] static void refuseUse(const Group* group);
  std::vector<int> allRanks() const;
  Options currentOptions() const;

  std::shared_ptr<Membership> membership_;
  std::shared_ptr<Monitor> monitor_;
  Options options_;
  Topology topology_;
  MemoryBudget::Grant grant_;
  std::shared_ptr<CallQueue> calls_;
  std::shared_ptr<Mailbox> mailbox_;
  Monitor::Subscription parentFailure_;
  std::uint64_t blocksShared_ = 0;
  unsigned generation_ = forkGeneration();
};

}  // namespace wigwag::detail
