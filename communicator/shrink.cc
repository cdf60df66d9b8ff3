#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "communicator/group.h"
#include "communicator/setup.h"

namespace wigwag::detail {
namespace {

constexpr std::chrono::seconds kWordOfDeath{1};

// The ranks that the others have already waited a whole timeout for.
std::vector<int> overdueIn(const Monitor& monitor) {
  const std::optional<Failure> failure = monitor.failure();
  return failure && failure->kind == Failure::Kind::kTimeout ? failure->ranks : std::vector<int>();
}

// Every survivor derives the same group from the decision, with no further message.
std::shared_ptr<Membership> successorOf(const Membership& failed, const std::vector<int>& survivors,
                                        const Options& options) {
  const Roster& roster = failed.monitor()->roster();
  std::uint64_t seed = mix(roster.id, 0);
  std::vector<Endpoint> members;
  for (const int rank : survivors) {
    seed = mix(seed, roster.member(rank).id);
    members.push_back(roster.member(rank));
  }
  const auto place =
      static_cast<int>(std::ranges::find(survivors, roster.rank) - survivors.begin());
  return std::make_shared<Membership>(failed.context(), seed, place, std::move(members), options);
}

}  // namespace

// If another rank is lost while the survivors form their group, some of them may have finished and
// some not. The group exists on the control channel from the decision on, so either way it is that
// group which fails, and both kinds meet again in shrinking it.
Communicator Group::shrink() {
  const Options options = currentOptions();
  if (!monitor_->hasFailed()) monitor_->abort("it called shrink");
  std::vector<std::shared_ptr<Membership>> attempts{membership_};
  const auto whileWaiting = [&] {
    for (const auto& attempt : attempts) attempt->monitor()->recovery().checkNotFenced();
    if (options.interruptCheck) options.interruptCheck();
  };

  for (;;) {
    Monitor& failed = *attempts.back()->monitor();
    const std::vector<int> survivors =
        failed.recovery().agree(overdueIn(failed), deadlineAfter(options.timeout), whileWaiting);
    const std::shared_ptr<Membership> next = successorOf(*attempts.back(), survivors, options);
    Monitor& monitor = *next->monitor();
    for (const auto& attempt : attempts)
      attempt->monitor()->recovery().fenceAllBut(monitor.roster());
    attempts.push_back(next);

    const Deadline deadline = deadlineAfter(options.timeout);
    const auto whileForming = [&] {
      whileWaiting();
      if (Clock::now() >= deadline) monitor.abort("the survivors did not form their group in time");
      if (const std::optional<int> absentee = monitor.recovery().findAbsentee()) {
        monitor.fail({Failure::Kind::kTimeout,
                      {*absentee},
                      monitor.roster().identify({*absentee}) +
                          " fell silent while the survivors formed their group"});
      }
      monitor.check("shrink");
    };
    const auto exchange = [&](const std::string& part) {
      return failed.recovery().exchange(part, whileForming);
    };
    try {
      Communicator group = form({exchange, monitor.roster().rank, monitor.roster().size(),
                                 next->context(), next, whileForming},
                                options);
      whileWaiting();
      return group;
    } catch (const Error&) {
      // Word of a death that caused this may still be on its way.
      for (const Deadline limit = deadlineAfter(kWordOfDeath);
           !monitor.hasFailed() && Clock::now() < limit;)
        next->context()->awaitNews();
      whileWaiting();
      if (!monitor.hasFailed()) throw;
    }
  }
}

}  // namespace wigwag::detail
