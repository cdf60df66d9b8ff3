#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "communicator/control/agreement.h"
#include "communicator/fault/control_handler.h"
#include "communicator/setup/roster.h"
#include "core/mutex.h"

namespace wigwag::detail::fault {

// Runs a control::Agreement on a group's control connections. Thread-safe.
class ShrinkAgreement {
 public:
  struct Decision {
    std::vector<int> survivors;
    std::uint64_t finished = 0;  // the last collective that all of them have finished
  };

  ShrinkAgreement(const setup::Roster& roster, Clock::duration linkTimeout)
      : roster_(roster), agreement_(roster.rank, roster.size(), linkTimeout) {}

  // On the mesh thread, which answers for this rank also before the rank has asked to shrink.
  void onMessage(int sender, WireReader& body);
  void noteEntered(int other);
  void noteGoodbye(int other, const Goodbye& goodbye);
  void noteLoss(int other, const mesh::Loss& loss);
  Deadline onTick(Clock::time_point now);

  // Blocks until the survivors are known. The arguments are those of control::Agreement::join.
  // Throws PeerError if this rank is left out or lacks a majority, and ResourceError if it has lost
  // a peer for lack of resources. `whileWaiting` may throw.
  Decision agree(std::uint64_t finished, const std::vector<int>& overdue,
                 std::chrono::milliseconds timeout, const std::function<void()>& whileWaiting);

  // Set-up has ended, so all ranks have entered the group.
  void noteFormed();
  bool hasDecision() const;
  bool hasExcluded(int other) const;
  // Throws PeerError if the others go on without this rank.
  void checkNotFenced() const;

 private:
  Deadline advance(Clock::time_point now) WIGWAG_REQUIRES(mutex_);
  void throwIfFenced() const WIGWAG_REQUIRES(mutex_);

  const setup::Roster& roster_;
  mutable Mutex mutex_;
  ConditionVariable ended_;
  std::string shortage_ WIGWAG_GUARDED_BY(mutex_);
  control::Agreement agreement_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::detail::fault
