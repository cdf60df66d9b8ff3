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

// The ranks that the others have already waited a whole timeout for.
std::vector<int> overdueIn(const fault::GroupHealth& health) {
  const std::optional<fault::Failure> failure = health.failure();
  return failure && failure->kind == fault::Failure::Kind::kTimeout ? failure->ranks
                                                                    : std::vector<int>();
}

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
                                             options);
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
  const Options options = currentOptions();
  health_->markErrorsReported();
  health_->failIfAnyDied();
  health_->abort("it called shrink");  // after another failure, this only ends the calls in flight
  std::vector<std::shared_ptr<setup::Membership>> attempts{membership_};
  const auto whileWaiting = [&] {
    for (const auto& attempt : attempts) attempt->health()->shrinkAgreement().checkNotFenced();
    if (options.interruptCheck) options.interruptCheck();
  };

  for (const Deadline linkDeadline = deadlineAfter(options.timeout);;) {
    fault::GroupHealth& failed = *attempts.back()->health();
    const std::vector<int> survivors = failed.shrinkAgreement().agree(
        overdueIn(failed), deadlineAfter(options.timeout), whileWaiting);
    const std::shared_ptr<setup::Membership> next =
        successorOf(*attempts.back(), survivors, options);
    fault::GroupHealth& health = *next->health();
    for (const auto& attempt : attempts)
      attempt->health()->shrinkAgreement().fenceAllBut(health.roster());
    attempts.push_back(next);

    const Deadline deadline = deadlineAfter(options.timeout);
    awaitLinks(health, linkDeadline, whileWaiting);
    const auto whileForming = [&] {
      whileWaiting();
      if (Clock::now() >= deadline) health.abort("the survivors did not form their group in time");
      if (const std::optional<int> silent = health.shrinkAgreement().findSilentMember()) {
        health.fail({fault::Failure::Kind::kTimeout,
                     {*silent},
                     health.roster().identify({*silent}) +
                         " fell silent while the survivors formed their group"});
      }
      health.check("shrink");
    };
    const auto exchange = [&](const std::string& part) {
      return failed.shrinkAgreement().exchange(part, [&](bool isPartLost) {
        if (isPartLost) health.failIfAnyDied();
        whileForming();
      });
    };
    try {
      health.check("shrink");
      Communicator group = form({exchange, health.roster().rank, health.roster().size(),
                                 next->context(), next, whileForming},
                                options);
      whileWaiting();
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
