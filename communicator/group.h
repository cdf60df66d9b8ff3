#pragma once

#include <wigwag/communicator.h>
#include <wigwag/options.h>

#include <cstddef>
#include <memory>
#include <span>

#include "algorithms/selection.h"
#include "communicator/memory_budget.h"
#include "communicator/monitor.h"
#include "core/file_descriptor.h"
#include "core/shared_memory.h"

namespace wigwag::detail {

class CallQueue;
class Context;
class Mailbox;
struct Agreement;

// What is behind a Communicator: one rank's share of one group.
class Group {
 public:
  // Forms a group with the ranks that `exchange` reaches, on `context` or else on this thread's.
  static Communicator form(const Communicator::Exchange& exchange, int rank, int size,
                           const Options& options, std::shared_ptr<Context> context = nullptr);

  // Throws if the communicator was moved from, or belongs to the parent of a forked process.
  static Group& of(const Communicator& communicator);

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
  CallQueue& calls() const noexcept { return *calls_; }
  Mailbox& mailbox() const noexcept { return *mailbox_; }
  bool isInherited() const noexcept { return generation_ != forkGeneration(); }

  // A collective among `ranks`.
  Communicator subgroup(std::span<const int> ranks);

  // A collective. The same ranks, with a call order of their own. It fails when this group does.
  Communicator duplicate();

  // A collective. Maps one block of zeros in all ranks of each host of `topology()`, as large as
  // the host's first rank asks. The caller holds a grant for its share. If one rank cannot, all
  // throw.
  SharedMemory shareOnHost(std::size_t bytes);

 private:
  Communicator::Exchange exchangeAmong(std::span<const int> ranks);

  std::shared_ptr<Context> context_;
  Options options_;
  Topology topology_;
  MemoryBudget::Grant grant_;
  std::shared_ptr<Monitor> monitor_;
  std::shared_ptr<CallQueue> calls_;
  std::shared_ptr<Mailbox> mailbox_;
  Monitor::Subscription parentFailure_;
  unsigned generation_ = forkGeneration();
};

}  // namespace wigwag::detail
