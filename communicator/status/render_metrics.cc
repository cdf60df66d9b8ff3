#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <set>

#include "communicator/status/render.h"
#include "core/escape.h"

namespace wigwag::detail::status {
namespace {

// Prometheus wants the samples of one metric together, after its description.
class Metrics {
 public:
  // A name that ends in "_total" is a counter's.
  template <class Number>
  void add(std::string_view name, std::string_view help, std::string_view labels, Number value) {
    std::string& text = byName_[name];
    if (text.empty()) {
      text = fmt::format("# HELP wigwag_{0} {1}\n# TYPE wigwag_{0} {2}\n", name, help,
                         name.ends_with("_total") ? "counter" : "gauge");
    }
    // Two processes have one rank for as long as a group is kept that a shrink has replaced.
    if (const std::string series = fmt::format("wigwag_{}{{{}}}", name, labels);
        series_.insert(series).second)
      text += fmt::format("{} {}\n", series, value);
  }

  std::string text() const {
    std::string all;
    for (const auto& [name, text] : byName_) all += text;
    return all;
  }

 private:
  std::map<std::string_view, std::string> byName_;
  std::set<std::string> series_;
};

void addRanks(Metrics& metrics, const Snapshot& snapshot, std::string_view ofJob) {
  const std::vector<int> culprits = snapshot.culprits();
  for (const JobReport::Rank& rank : snapshot.job.ranks) {
    const std::string labels =
        fmt::format("{},rank=\"{}\",host={}", ofJob, rank.rank, quoteForPrometheus(rank.hostName));
    metrics.add("rank_up", "Whether the rank has answered.", labels, int{rank.isRunning()});
    metrics.add("rank_blamed", "Whether the verdict names the rank.", labels,
                int{std::ranges::binary_search(culprits, rank.rank)});
    if (!rank.isRunning()) continue;
    const RankReport::Numbers& numbers = rank.numbers;
    metrics.add("rank_in_calls_ratio",
                "The share of the last minute that the rank has spent in calls.", labels,
                rank.shareInCalls());
    metrics.add("rank_memory_bytes", "The memory that Wigwag holds for the rank.", labels,
                numbers.memoryHeld);
    metrics.add("rank_memory_limit_bytes", "WIGWAG_MEMORY_LIMIT.", labels, numbers.memoryLimit);
  }
}

void addGroups(Metrics& metrics, const JobReport& job, std::string_view ofJob) {
  for (const JobReport::Group& group : job.groups) {
    const std::string labels = fmt::format("{},group_id=\"{:016x}\",group={}", ofJob, group.id,
                                           quoteForPrometheus(group.name));
    double longest = 0;
    for (const JobReport::Wait& wait : job.waitsIn(group, 0))
      longest = std::max(longest, wait.seconds);
    metrics.add("group_waiting_seconds",
                "The longest present wait in the group, with nothing moving.", labels, longest);
    metrics.add("group_failed", "Whether the group has failed.", labels,
                int{!group.failure.empty()});
    for (const auto& [index, member] : group.members) {
      if (!member.rank->isRunning()) continue;
      const GroupReport::Numbers& numbers = member.report->numbers;
      const std::string ofMember = fmt::format("{},rank=\"{}\"", labels, member.rank->rank);
      metrics.add("calls_total", "The collectives that the rank has finished.", ofMember,
                  numbers.numberOf(numbers.finished));
      metrics.add("delay_caused_seconds_total",
                  "How long the others have waited for the rank to come.", ofMember,
                  numbers.delay.inAll);
    }
  }
}

void addLinks(Metrics& metrics, const JobReport& job, std::string_view ofJob) {
  for (const auto& [rank, peer, report] : job.links) {
    const std::string labels =
        fmt::format("{},rank=\"{}\",peer=\"{}\",transport={}", ofJob, rank->rank, peer->rank,
                    quoteForPrometheus(report->transport));
    const LinkReport::Numbers& numbers = report->numbers;
    metrics.add("link_up", "Whether the link works.", labels, int{report->whyDown.empty()});
    metrics.add("link_sent_bytes_total", "What the rank has sent to the peer.", labels,
                numbers.bytesSent);
    metrics.add("link_received_bytes_total", "What it has received from the peer.", labels,
                numbers.bytesReceived);
    metrics.add("link_resent_bytes_total", "What it has sent again after a break.", labels,
                numbers.faults.resentBytes);
    metrics.add("link_breaks_total", "How often the link has broken and been made again.", labels,
                numbers.faults.linkBreaks);
    if (numbers.rate.bytesPerSecond > 0) {
      metrics.add("link_receive_bytes_per_second", "The link's rate while the rank waits for it.",
                  labels, numbers.rate.bytesPerSecond);
    }
  }
}

}  // namespace

// Prometheus keeps the label "job" for itself.
std::string renderMetrics(std::span<const Snapshot* const> snapshots) {
  Metrics metrics;
  for (const Snapshot* snapshot : snapshots) {
    const JobReport& job = snapshot->job;
    if (job.groups.empty()) {
      const JobReport::Rank& only = job.ranks.front();
      metrics.add(
          "process_up", "Whether a process whose job is not known has answered.",
          fmt::format("host={},pid=\"{}\"", quoteForPrometheus(only.hostName), only.numbers.pid),
          int{only.isRunning()});
      continue;
    }
    const std::string ofJob = fmt::format("job_id=\"{:016x}\"", job.groups.front().id);
    metrics.add("job_findings", "How many things the verdict finds wrong.", ofJob,
                snapshot->findings.size());
    addRanks(metrics, *snapshot, ofJob);
    addGroups(metrics, job, ofJob);
    addLinks(metrics, job, ofJob);
  }
  return metrics.text();
}

}  // namespace wigwag::detail::status
