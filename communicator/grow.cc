// A grow is the set-up of a new group through a store, by the members and the admitted newcomers.
//
// The members then agree in the old group on whether all of them have formed it, and only then tell
// the newcomers, by a barrier of the new group. So a newcomer never has a group of its own, and
// until it has finished set-up it can fail nothing but the grow. If a member dies just then, some
// of the others may go on in the old group and some in the new. Each counts as a rival in the group
// that it has left, so at most one of the two can shrink.

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "communicator/admission.h"
#include "communicator/group.h"
#include "communicator/progress/call_queue.h"
#include "communicator/setup/step_votes.h"
#include "communicator/setup/store_setup.h"
#include "core/log.h"
#include "core/options_check.h"

namespace wigwag::detail::communicator {
namespace {

// The group gets `options`. Its set-up is interrupted as `waiting` says. All ranks are known to
// have come, so one that does not answer is not waited for longer than any other.
Communicator formWith(const Admission& admission, Admission::Place place,
                      std::shared_ptr<Context> context, const Options& options, Options waiting,
                      setup::GroupLabel label) {
  waiting.timeout =
      std::min(options.timeout, std::max(options.linkTimeout, timing::kSubgroupLeaderGrace));
  return Group::formAt({.store = admission.storeFor(place),
                        .rank = place.rank,
                        .size = place.size,
                        .waiting = std::move(waiting),
                        .context = std::move(context),
                        .isStoreFresh = true,
                        .label = std::move(label)},
                       options);
}

}  // namespace

Communicator Group::grow(std::shared_ptr<Store> store, int count) {
  if (!store) throw ArgumentError("grow needs a store, but got a null pointer");
  if (count < 1 || count > std::numeric_limits<int>::max() - size()) {
    throw ArgumentError(fmt::format("grow on {}: the count is {}, but must be from 1 to {}",
                                    roster().describeSelf(), count,
                                    std::numeric_limits<int>::max() - size()));
  }
  // The signature has the count, so that the members compare it.
  setup::StepVotes votes(roster(), [&](const CollectiveOp& op) {
    call::Call call = callBuilder().build(op);
    call.signature.form = call::Form::kGrow;
    call.signature.shape = static_cast<std::uint64_t>(count);
    calls_->run(call);
  });
  const auto allOrNone = [&](const std::function<void()>& step) {
    try {
      votes.run(step);
    } catch (const Error&) {
      throw;
    } catch (...) {
      health_->abort("it was interrupted in grow");
      throw;
    }
  };

  const Options options = currentOptions();
  Options waiting = options;
  waiting.interruptCheck = [&] {
    if (options.interruptCheck) options.interruptCheck();
    votes.throwIfAnyFailed();
  };
  std::optional<Admission> admission;
  allOrNone([&] { admission.emplace(std::move(store), waiting); });

  context().router().noteMovingOn();
  std::optional<Communicator> grown;
  try {
    allOrNone([&] {
      const Admission::Place place{rank(), size() + count,
                                   mix(roster().id, health_->history().finished())};
      admission.value().admit(place, count);
      grown = formWith(admission.value(), place, membership_->context(), options, waiting,
                       roster().label.ofGrown());
    });
  } catch (...) {
    if (grown) {
      of(*grown).health_->markErrorsReported();
      of(*grown).health_->leave(/*hasMovedOn=*/true);
    }
    throw;
  }

  drain();
  fault::GroupHealth& health = *of(grown.value()).health_;
  if (health_->areErrorsReported()) health.markErrorsReported();
  health_->leave(/*hasMovedOn=*/true);
  health_->abort("it called grow, and the result has replaced this communicator");
  try {
    grown->runForSetUp({.collective = Collective::kBarrier});
  } catch (const Error&) {  // the members are in the new group now, and its next call throws this
  }
  return std::move(grown.value());
}

// The context is new because a peer that was once lost stays lost, and this process may have been
// fenced out of the very job that it now joins.
Communicator Group::join(std::shared_ptr<Store> store, const Options& options) {
  if (!store) throw ArgumentError("join needs a store, but got a null pointer");
  checkOptions(options);
  const Admission admission(std::move(store), options);
  for (const Deadline deadline = deadlineAfter(options.timeout);;) {
    const auto waitOn = [&](const Error& error) {
      log(options.log, LogLevel::kWarn,
          "join: waiting for the next grow, since this one failed: {}", error.what());
    };
    const Admission::Place place = admission.awaitPlace(deadline);
    std::optional<Communicator> group;
    try {
      group = formWith(admission, place, Context::renewForThisThread(options), options, options,
                       setup::GroupLabel());
      group->runForSetUp({.collective = Collective::kBarrier});
      return std::move(*group);
    } catch (const setup::IndirectError& error) {
      waitOn(error);
    } catch (const Error& error) {
      if (!group) throw;
      waitOn(error);
    }
  }
}

}  // namespace wigwag::detail::communicator
