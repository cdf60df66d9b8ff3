#pragma once

// A grow is the set-up of a new group through a store, by the members and the admitted newcomers.
//
// The members then agree in the old group on whether all of them have formed it, and only then tell
// the newcomers, by a barrier of the new group. So a newcomer never has a group of its own, and
// until it has finished set-up it can fail nothing but the grow. If a member dies just then, some
// of the others may go on in the old group and some in the new. Each counts as a rival in the group
// that it has left, so at most one of the two can shrink.
//
// The protocol reaches the two groups only through the functions below, so the simulation runs it
// as it is.

#include <wigwag/options.h>
#include <wigwag/store.h>

#include <cstdint>
#include <functional>
#include <memory>

#include "communicator/setup/step_votes.h"
#include "communicator/setup/store_setup.h"

namespace wigwag::detail::communicator {

// A member's side of the group that grows.
struct OldGroup {
  setup::StepVotes::Voter voter;
  // The same on all members after a vote, and never the same after two.
  std::function<std::uint64_t()> nonce;
  std::function<void()> abort;
  // This member goes over to the new group.
  std::function<void()> leave;
};

// A rank's side of the group that is to replace it.
struct NewGroup {
  // If this throws, the rank is not in the group.
  std::function<void(setup::StoreInitArgs)> form;
  std::function<void()> barrier;
  // This rank has formed the group, but will not use it.
  std::function<void(bool hasMovedOn)> leave;
};

// Each returns once this rank is in the new group for good. They throw as Communicator::grow and
// Communicator::join do.
void runGrow(const OldGroup& old, const NewGroup& grown, std::shared_ptr<Store> store, int count,
             const Options& options);
void runJoin(const NewGroup& grown, std::shared_ptr<Store> store, const Options& options);

}  // namespace wigwag::detail::communicator
