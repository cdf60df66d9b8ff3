// Finds the cause of a stall in the graph of who waits for whom.

#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <map>
#include <set>

#include "communicator/status/findings.h"
#include "core/names.h"

namespace wigwag::detail::status {
namespace {

using Rank = JobReport::Rank;
using Wait = JobReport::Wait;

// `waiter` is in `wait`, which needs `awaited`.
struct Edge {
  const Rank* waiter;
  const Wait* wait;
  const Rank* awaited;
};

std::string describeCall(const Wait& wait) {
  return fmt::format("{} of {}", wait.call, wait.group->name);
}

std::string describeFirst(const Wait& wait) {
  return fmt::format("{} {} waited {} in {}", describeRanks(numbersOf(wait.waiters)),
                     wait.waiters.size() == 1 ? "has" : "have", describeTime(wait.seconds),
                     describeCall(wait));
}

// ", which waits in ... for rank 3, which waits in ... for rank 5"
std::string describeChain(std::span<const Edge> edges) {
  constexpr std::size_t kShownAtEachEnd = 3;
  std::string text;
  for (std::size_t i = 0; i < edges.size(); ++i) {
    if (i < kShownAtEachEnd || i + kShownAtEachEnd >= edges.size()) {
      text += fmt::format(", which waits in {} for rank {}", describeCall(*edges[i].wait),
                          edges[i].awaited->rank);
    } else if (i + kShownAtEachEnd + 1 == edges.size()) {
      text += fmt::format(", which waits through {} more for rank {}", i - kShownAtEachEnd,
                          edges[i].awaited->rank);
    }
  }
  return text;
}

class WaitGraph {
 public:
  // If a wait has lasted `seconds`, it starts from all that are about as long, and follows those of
  // `shortest` or more.
  WaitGraph(const JobReport& job, double seconds, double shortest)
      : job_(job), waits_(job.waits(shortest)) {
    std::vector<const Wait*> starts;
    bool isAnyLong = false;
    for (const Wait& wait : waits_) {
      if (wait.takesAnySource) continue;
      if (wait.seconds >= seconds / 2) starts.push_back(&wait);
      isAnyLong = isAnyLong || wait.seconds >= seconds;
      for (const Rank* rank : wait.waiters) waitsOf_[rank].push_back(&wait);
    }
    if (!isAnyLong) return;
    // The chain that is shown begins where most ranks wait.
    std::ranges::stable_sort(starts, std::greater(),
                             [](const Wait* wait) { return wait->waiters.size(); });
    for (const Wait* start : starts) searchFrom(*start);
  }

  // A rank that does not answer, or a link that is down, also makes ranks seem to wait in a cycle.
  std::optional<Finding> conclude() const {
    if (reached_.empty()) return std::nullopt;
    if (!roots_.empty() && roots_.rbegin()->first != RankState::kRunning) return blameRoots();
    if (std::optional<Finding> finding = blameLink()) return finding;
    if (std::optional<Finding> finding = blameCycle()) return finding;
    return roots_.empty() ? blameNobody() : blameRoots();
  }

 private:
  void reach(const Wait& wait, const Rank* through) {
    if (enteredBy_.try_emplace(&wait, through).second) reached_.push_back(&wait);
  }

  // Breadth first, so that the chain to each root is a shortest one.
  void searchFrom(const Wait& start) {
    std::size_t next = reached_.size();
    for (reach(start, nullptr); next < reached_.size(); ++next) {
      const Wait* const wait = reached_[next];
      for (const Rank* rank : wait->awaited) {
        if (!cameFrom_.try_emplace(rank, wait).second) continue;
        const auto own = waitsOf_.find(rank);
        if (own == waitsOf_.end()) {
          roots_[rank->numbers.state].push_back(rank);
          continue;
        }
        for (const Wait* further : own->second) reach(*further, rank);
      }
    }
  }

  // From one of the long waits to `root`.
  std::vector<Edge> chainTo(const Rank* root) const {
    std::vector<Edge> chain;
    for (const Rank* rank = root; rank != nullptr; rank = chain.back().waiter)
      chain.push_back({enteredBy_.at(cameFrom_.at(rank)), cameFrom_.at(rank), rank});
    std::ranges::reverse(chain);
    return chain;
  }

  // Of the roots that wait for anybody, and of the ranks on the way that may not be waiting at all.
  std::string describeDoubts(const std::vector<const Rank*>& roots) const {
    std::vector<const Rank*> receiving;
    std::vector<const Rank*> unblocked;
    const std::set<const Rank*> isRoot(roots.begin(), roots.end());
    for (const Wait& wait : waits_) {
      if (wait.takesAnySource && isRoot.contains(wait.waiters[0]))
        receiving.push_back(wait.waiters[0]);
      for (const Rank* rank : wait.unblocked) {
        if (cameFrom_.contains(rank) && waitsOf_.at(rank).size() == 1) unblocked.push_back(rank);
      }
    }
    std::string text;
    if (!receiving.empty())
      text += fmt::format("; a receive from any of several ranks has no sender on {}",
                          describeRanks(numbersOf(receiving)));
    if (!unblocked.empty())
      text += fmt::format("; {} may be busy too, having made a call without blocking in it",
                          describeRanks(numbersOf(unblocked)));
    return text;
  }

  Finding blameRoots() const {
    const auto& [gravest, gravestRoots] = *roots_.rbegin();
    Finding finding{kindOf(gravest)};
    std::vector<const Rank*> all;
    for (auto state = roots_.rbegin(); state != roots_.rend(); ++state) {
      finding.cause += (finding.cause.empty() ? "" : "; ") + describeState(state->second);
      all.insert(all.end(), state->second.begin(), state->second.end());
    }
    finding.ranks = numbersOf(all);
    const std::vector<Edge> chain = chainTo(gravestRoots.front());
    const Wait& first = *chain.front().wait;
    const std::vector<const Rank*> awaited =
        chain.size() > 1 ? std::vector{chain.front().awaited} : first.awaited;
    finding.text =
        fmt::format("{} for {}{}; {}{}", describeFirst(first), describeRanks(numbersOf(awaited)),
                    describeChain(std::span(chain).subspan(1)), finding.cause, describeDoubts(all));
    return finding;
  }

  std::optional<Finding> blameLink() const {
    for (const JobReport::Link& link : job_.links) {
      if (link.report->whyDown.empty() || !waitsOf_.contains(link.rank)) continue;
      const auto [low, high] = std::minmax(link.rank, link.peer);
      const std::string cause =
          fmt::format("the link between {} and {} is down", low->identify(), high->identify());
      return Finding{
          Finding::Kind::kLinkDown, numbersOf({low, high}),
          fmt::format("{}; {}: {}", describeFirst(*reached_.front()), cause, link.report->whyDown),
          cause};
    }
    return std::nullopt;
  }

  // Depth first. A wait is no longer `left` once it is known to lead into no cycle.
  std::vector<Edge> findCycle() const {
    std::set<const Wait*> left(reached_.begin(), reached_.end());
    std::map<const Wait*, std::size_t> triedOf;
    const auto onwardFrom = [&](const Wait* wait) -> std::optional<Edge> {
      for (std::size_t& tried = triedOf[wait]; tried < wait->awaited.size(); ++tried) {
        const Rank* const rank = wait->awaited[tried];
        const auto own = waitsOf_.find(rank);
        if (own == waitsOf_.end()) continue;
        for (const Wait* next : own->second) {
          if (left.contains(next)) return Edge{rank, next, nullptr};
        }
      }
      return std::nullopt;
    };
    std::vector<Edge> path;
    std::map<const Wait*, std::size_t> placeOf;
    for (const Wait* start : reached_) {
      if (!left.contains(start)) continue;
      path = {{nullptr, start, nullptr}};
      placeOf = {{start, 0}};
      while (!path.empty()) {
        const std::optional<Edge> next = onwardFrom(path.back().wait);
        if (!next) {
          left.erase(path.back().wait);
          path.pop_back();
          continue;
        }
        path.back().awaited = next->waiter;
        const auto [place, isNew] = placeOf.try_emplace(next->wait, path.size());
        if (isNew) {
          path.push_back(*next);
          continue;
        }
        path.erase(path.begin(), path.begin() + static_cast<std::ptrdiff_t>(place->second));
        path.front().waiter = next->waiter;
        return path;
      }
    }
    return {};
  }

  std::optional<Finding> blameCycle() const {
    std::vector<Edge> cycle = findCycle();
    if (cycle.empty()) return std::nullopt;
    std::ranges::rotate(cycle, std::ranges::min_element(cycle, {}, &Edge::waiter));
    std::vector<const Rank*> ranks;
    std::vector<const Rank*> unblocked;
    double seconds = 0;
    for (const auto& [waiter, wait, awaited] : cycle) {
      ranks.push_back(waiter);
      if (std::ranges::count(wait->unblocked, waiter) > 0) unblocked.push_back(waiter);
      seconds = std::max(seconds, wait->seconds);
    }
    const std::string cause = fmt::format("deadlock of {}", describeRanks(numbersOf(ranks)));
    std::string text =
        fmt::format("{} for {}: {} waits in {} for rank {}{}", cause, describeTime(seconds),
                    cycle[0].waiter->identify(), describeCall(*cycle[0].wait),
                    cycle[0].awaited->rank, describeChain(std::span(cycle).subspan(1)));
    if (!unblocked.empty()) {
      text += fmt::format("; it may yet end, since {} made the call without blocking in it",
                          describeRanks(numbersOf(unblocked)));
    }
    return Finding{Finding::Kind::kDeadlock, numbersOf(ranks), text, cause};
  }

  Finding blameNobody() const {
    const Wait& last =
        **std::ranges::find_if(reached_, [](const Wait* wait) { return wait->awaited.empty(); });
    const std::string cause =
        last.unheardMembers > 0
            ? fmt::format("nothing was heard of {} of that group's ranks", last.unheardMembers)
        : last.group->members.begin()->second.report->numbers.isForGpu
            ? "every rank has made that call, but it has not ended"
            : "every rank has made that call, but no data moves";
    return {Finding::Kind::kStuck, {}, fmt::format("{}; {}", describeFirst(last), cause), cause};
  }

  const JobReport& job_;
  const std::vector<Wait> waits_;
  std::map<const Rank*, std::vector<const Wait*>> waitsOf_;
  std::vector<const Wait*> reached_;
  std::map<const Wait*, const Rank*> enteredBy_;  // null for one of the long waits
  std::map<const Rank*, const Wait*> cameFrom_;
  std::map<RankState, std::vector<const Rank*>> roots_;  // they are awaited, and wait for nobody
};

}  // namespace

std::optional<Finding> findStall(const JobReport& job, double seconds) {
  return WaitGraph(job, seconds, std::min(seconds, secondsOf(timing::kShortestStall)) / 2)
      .conclude();
}

}  // namespace wigwag::detail::status
