#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "communicator/group.h"
#include "communicator/setup.h"

namespace wigwag::detail {
namespace {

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
    attempts.push_back(next);

    Monitor& monitor = *next->monitor();
    const auto exchange = [&](const std::string& part) {
      auto parts = failed.recovery().exchange(part, deadlineAfter(options.timeout), [&] {
        whileWaiting();
        return monitor.hasFailed();
      });
      if (parts) return std::move(*parts);
      monitor.abort("another rank was lost while the survivors formed their group");
      throw PeerError("shrink: a survivor was lost");
    };
    try {
      return form({exchange, monitor.roster().rank, monitor.roster().size(), next->context(), next},
                  options);
    } catch (const Error&) {
      whileWaiting();
      if (!monitor.hasFailed()) throw;
    }
  }
}

}  // namespace wigwag::detail
