#include <fmt/core.h>

#include <algorithm>
#include <functional>
#include <set>
#include <tuple>

#include "communicator/status/render.h"
#include "core/escape.h"
#include "core/names.h"

namespace wigwag::detail::status {
namespace {

using Row = std::vector<std::string>;

std::string countOf(std::size_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

// If there are more `items` than `most`, it shows those of the greatest `weight`, in their order.
template <class Item, class Weight, class RowOf>
std::string table(Row heading, const std::vector<Item>& items, std::size_t most, Weight weight,
                  RowOf rowOf) {
  if (items.empty()) return {};
  std::multimap<decltype(weight(items[0])), const Item*, std::greater<>> byWeight;
  for (const Item& item : items) byWeight.emplace(weight(item), &item);
  std::set<const Item*> shown;
  for (auto next = byWeight.begin(); next != byWeight.end() && shown.size() < most; ++next)
    shown.insert(next->second);

  std::vector<Row> rows{std::move(heading)};
  for (const Item* item : shown) rows.push_back(rowOf(*item));
  std::vector<std::size_t> widths(rows[0].size());
  for (Row& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      row[column] = escapeForTerminal(row[column]);
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  std::string text = "\n";
  for (const Row& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column)
      text += fmt::format("{:{}}  ", row[column], widths[column]);
    text.erase(text.find_last_not_of(' ') + 1) += '\n';
  }
  if (shown.size() < items.size())
    text += fmt::format("... and {} more that matter less; --all lists them\n",
                        items.size() - shown.size());
  return text;
}

std::string describeProgress(const JobReport& job, const JobReport::Group& group) {
  if (!group.failure.empty()) return "has failed";
  const std::vector<JobReport::Wait> waits = job.longWaitsIn(group);
  if (waits.empty()) return {};
  const JobReport::Wait& longest = *std::ranges::max_element(waits, {}, &JobReport::Wait::seconds);
  return fmt::format(
      "{} in {}{}{}", describeTime(longest.seconds), longest.call,
      longest.awaited.empty() ? "" : " for " + describeRanks(numbersOf(longest.awaited)),
      waits.size() > 1 ? fmt::format(", and {}", countOf(waits.size() - 1, "other wait")) : "");
}

std::string groupTable(const JobReport& job, std::size_t most) {
  const auto finishedIn = [](const JobReport::Group& group) {
    std::set<std::uint64_t> counts;
    for (const auto& [index, member] : group.members) {
      const GroupReport::Numbers& numbers = member.report->numbers;
      if (member.rank->isRunning()) counts.insert(numbers.numberOf(numbers.finished));
    }
    return counts.empty() ? std::set<std::uint64_t>{0} : counts;
  };
  return table(
      {"Group", "Ranks", "Calls finished", "Waiting"}, job.groups, most,
      [&](const JobReport::Group& group) {
        return std::tuple(!describeProgress(job, group).empty(), group.size,
                          *finishedIn(group).begin());
      },
      [&](const JobReport::Group& group) -> Row {
        const std::set<std::uint64_t> counts = finishedIn(group);
        return {group.name, std::to_string(group.size),
                std::to_string(*counts.begin()) +
                    (counts.size() > 1 ? fmt::format(" to {}", *counts.rbegin()) : ""),
                describeProgress(job, group)};
      });
}

std::string rankTable(const Snapshot& snapshot, std::size_t most) {
  const std::vector<int> culprits = snapshot.culprits();
  return table(
      {"Rank", "Host", "Pid", "State", "In calls", "Delay caused lately", "in all", "Memory",
       "Process peak"},
      snapshot.job.ranks, most,
      [&](const JobReport::Rank& rank) {
        return std::tuple(!rank.isRunning(), std::ranges::binary_search(culprits, rank.rank),
                          rank.delayLately());
      },
      [](const JobReport::Rank& rank) {
        const RankReport::Numbers& numbers = rank.numbers;
        Row row{std::to_string(rank.rank), rank.hostName, std::to_string(numbers.pid),
                std::string(nameOf(numbers.state))};
        if (!rank.isRunning()) return row;
        row.insert(row.end(), {describeShare(rank.shareInCalls()), describeTime(rank.delayLately()),
                               describeTime(rank.delayInAll()),
                               fmt::format("{} of {}", describeBytes(numbers.memoryHeld),
                                           describeBytes(numbers.memoryLimit)),
                               describeBytes(numbers.peakResident)});
        return row;
      });
}

std::string linkTable(const JobReport& job, std::size_t most) {
  return table(
      {"Link", "Transport", "Received", "Rate", "Resent back", "Breaks", ""}, job.links, most,
      [](const JobReport::Link& link) {
        const LinkReport::Numbers& numbers = link.report->numbers;
        return std::tuple(!link.report->whyDown.empty(), numbers.faults.linkBreaks,
                          numbers.rate.secondsWaited, numbers.bytesReceived);
      },
      [](const JobReport::Link& link) -> Row {
        const LinkReport::Numbers& numbers = link.report->numbers;
        return {fmt::format("{} to {}", link.peer->rank, link.rank->rank),
                link.report->transport,
                describeBytes(numbers.bytesReceived),
                numbers.rate.bytesPerSecond > 0 ? describeBytes(numbers.rate.bytesPerSecond) + "/s"
                                                : "-",
                describeBytes(numbers.faults.resentBytes),
                std::to_string(numbers.faults.linkBreaks),
                link.report->whyDown.empty() ? "" : "down"};
      });
}

}  // namespace

std::string renderText(const Snapshot& snapshot, bool listsAll) {
  constexpr std::size_t kMostRanks = 16;
  constexpr std::size_t kMostOthers = 8;
  const JobReport& job = snapshot.job;
  if (job.groups.empty()) return snapshot.verdict() + "\n";
  const auto most = [&](std::size_t usually) { return listsAll ? SIZE_MAX : usually; };
  return fmt::format("A job of {} on {}{}\n{}{}{}\nVerdict: {}\n",
                     countOf(job.ranks.size(), "rank"), countOf(job.hosts.size(), "host"),
                     job.unheardRanks > 0
                         ? fmt::format(", and {} of which nothing was heard", job.unheardRanks)
                         : "",
                     groupTable(job, most(kMostOthers)), rankTable(snapshot, most(kMostRanks)),
                     linkTable(job, most(kMostOthers)), escapeForTerminal(snapshot.verdict()));
}

}  // namespace wigwag::detail::status
