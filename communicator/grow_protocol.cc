#include "communicator/grow_protocol.h"

#include <wigwag/error.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "communicator/admission.h"
#include "core/log.h"

namespace wigwag::detail::communicator {
namespace {

// All ranks are known to have come, so one that does not answer is not waited for longer than any
// other.
void formWith(const NewGroup& grown, const Admission& admission, Admission::Place place,
              Options waiting) try {
  waiting.timeout =
      std::min(waiting.timeout, std::max(waiting.linkTimeout, timing::kSubgroupLeaderGrace));
  grown.form({.store = admission.storeFor(place),
              .rank = place.rank,
              .size = place.size,
              .waiting = std::move(waiting),
              .isStoreFresh = true});
} catch (const PeerError& error) {  // of the new group, so a member must not shrink the old one
  throw setup::IndirectError(error.what(), error.ranks());
}

}  // namespace

void runGrow(const OldGroup& old, const NewGroup& grown, std::shared_ptr<Store> store, int count,
             const Options& options) {
  setup::StepVotes votes(old.voter);
  const auto allOrNone = [&](const std::function<void()>& step) {
    try {
      votes.run(step);
    } catch (const Error&) {
      throw;
    } catch (...) {
      old.abort();
      throw;
    }
  };

  Options waiting = options;
  waiting.interruptCheck = [&] {
    if (options.interruptCheck) options.interruptCheck();
    votes.throwIfAnyFailed();
  };
  std::optional<Admission> admission;
  allOrNone([&] { admission.emplace(std::move(store), waiting); });

  bool isFormed = false;
  try {
    allOrNone([&] {
      const Admission::Place place{old.voter.rank, old.voter.size + count, old.nonce()};
      admission.value().admit(place, count);
      formWith(grown, admission.value(), place, waiting);
      isFormed = true;
    });
  } catch (...) {
    if (isFormed) grown.leave(/*hasMovedOn=*/true);
    throw;
  }

  old.leave();
  try {
    grown.barrier();
  } catch (const Error&) {  // the members are in the new group now, and its next call throws this
  }
}

void runJoin(const NewGroup& grown, std::shared_ptr<Store> store, const Options& options) {
  const Admission admission(std::move(store), options);
  const auto waitOn = [&](const Error& error) {
    log(options.log, LogLevel::kWarn, "join: waiting for the next grow, since this one failed: {}",
        error.what());
  };
  for (const Deadline deadline = deadlineAfter(options.timeout);;) {
    try {
      formWith(grown, admission, admission.awaitPlace(deadline), options);
    } catch (const setup::IndirectError& error) {
      waitOn(error);
      continue;
    }
    try {
      return grown.barrier();
    } catch (const Error& error) {
      waitOn(error);
      grown.leave(/*hasMovedOn=*/false);
    }
  }
}

}  // namespace wigwag::detail::communicator
