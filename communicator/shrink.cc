#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "communicator/group.h"
#include "communicator/setup/setup.h"
#include "core/wait.h"

namespace wigwag::detail::communicator {
namespace {

// Every survivor derives the same group from the decision, with no further message.
std::shared_ptr<setup::Membership> successorOf(const setup::Membership& failed,
                                               const std::vector<int>& survivors,
                                               const Options& options) {
  const setup::Roster& roster = failed.health()->roster();
  std::uint64_t seed = mix(roster.id, 0);
  std::vector<connect::Endpoint> members;
  for (const int rank : survivors) {
    seed = mix(seed, roster.member(rank).id);
    members.push_back(roster.member(rank));
  }
  const auto place =
      static_cast<int>(std::ranges::find(survivors, roster.rank) - survivors.begin());
  return std::make_shared<setup::Membership>(failed.context(), seed, place, std::move(members),
                                             roster.label.ofSurvivors(survivors), options);
}

// A link that stays down costs one of its ends at the link timeout, which fails the group. If the
// deadline comes first, nothing says whom to leave out, so all ranks give up.
void awaitLinks(fault::GroupHealth& health, Deadline deadline,
                const std::function<void()>& whileWaiting) {
  for (Waiter waiter(deadline, {}, timing::kFlushPoll); !health.hasFailed(); waiter.pause()) {
    const std::optional<std::string> outage = health.describeLinkOutage();
    if (!outage) return;
    if (waiter.expired())
      health.fail({fault::Failure::Kind::kLink, {health.roster().rank}, *outage});
    whileWaiting();
  }
}

}  // namespace

// If another rank is lost while the survivors form their group, some of them may have finished and
// some not. The group exists on the control connections from the decision on, so either way it is
// that group which fails, and both kinds go on to shrink it.
Communicator Group::shrink() {
  if (health_->hasLeft()) health_->check("shrink");
  const Options options = currentOptions();
  health_->markErrorsReported();
  health_->failIfAnyDied();
  health_->abort("it called shrink");  // after another failure, this only ends the calls in flight
  const fault::ControlRouter::ShrinkScope scope(context().router());
  std::vector<std::shared_ptr<setup::Membership>> attempts{membership_};
  const auto whileWaiting = [&] {
    for (const auto& attempt : attempts) attempt->health()->shrinkAgreement().checkNotFenced();
    if (options.interruptCheck) options.interruptCheck();
  };

  std::optional<std::uint64_t> finished;
  for (const Deadline linkDeadline = deadlineAfter(options.timeout);;) {
    fault::GroupHealth& failed = *attempts.back()->health();
    const fault::ShrinkAgreement::Decision decision = failed.shrinkAgreement().agree(
        failed.history().finished(), failed.failure().value().overdue, options.timeout,
        whileWaiting);
    finished = finished.value_or(decision.finished);
    const std::shared_ptr<setup::Membership> next =
        attempts.emplace_back(successorOf(*attempts.back(), decision.survivors, options));
    fault::GroupHealth& health = *next->health();
    // A survivor that has given up since it voted answers this with a goodbye.
    for (const int other : health.roster().neighbours()) health.watch(other);
    awaitLinks(health, linkDeadline, whileWaiting);

    // The agreement that follows an abort finds the rank that has stopped answering.
    Deadline deadline;
    const auto whileForming = [&] {
      whileWaiting();
      if (Clock::now() >= deadline) health.abort("the survivors did not form their group in time");
      health.check("shrink");
    };
    const auto exchange = [&](const std::string& part) {
      deadline = deadlineAfter(options.linkTimeout) + timing::kShrinkOverdueLimit;
      return health.allgather(part, "shrink", whileForming);
    };
    try {
      health.check("shrink");
      Communicator group = form({exchange, health.roster().rank, health.roster().size(),
                                 next->context(), next, whileForming},
                                options);
      whileWaiting();
      of(group).finishedBeforeShrink_ = health_->history().numberOf(*finished);
      return group;
    } catch (const Error&) {
      // All survivors come here together. If a death caused the error, the dead rank cannot take
      // part in one more round, which then ends with the failure of the group.
      try {
        if (!health.hasFailed()) exchange({});
      } catch (const Error&) {
        if (!health.hasFailed()) throw;
      }
      whileWaiting();
      if (!health.hasFailed()) throw;
      if (health.failure().value().kind == fault::Failure::Kind::kLink) health.check("shrink");
    }
  }
}

}  // namespace wigwag::detail::communicator
