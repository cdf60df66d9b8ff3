#include "communicator/status/json_text.h"
#include "communicator/status/render.h"

namespace wigwag::detail::status {
namespace {

JsonObject jsonOf(const JobReport& job, const JobReport::Group& group) {
  std::vector<JsonObject> ranks;
  for (const auto& [index, member] : group.members) {
    const GroupReport::Numbers& numbers = member.report->numbers;
    ranks.emplace_back()
        .add("rank", member.rank->rank)
        .add("group_rank", index)
        .add("state", nameOf(member.rank->numbers.state))
        .add("calls_entered", numbers.numberOf(numbers.entered))
        .add("calls_finished", numbers.numberOf(numbers.finished))
        .add("latest_call", member.report->call)
        .add("delay_caused_seconds", numbers.delay.inAll)
        .add("delay_caused_lately_seconds", numbers.delay.lately);
  }
  std::vector<JsonObject> waits;
  std::vector<const JobReport::Rank*> awaited;
  for (const JobReport::Wait& wait : job.longWaitsIn(group)) {
    awaited.insert(awaited.end(), wait.awaited.begin(), wait.awaited.end());
    waits.emplace_back()
        .add("call", wait.call)
        .add("seconds", wait.seconds)
        .add("ranks", numbersOf(wait.waiters))
        .add("waiting_for", numbersOf(wait.awaited));
  }
  return JsonObject()
      .add("id", fmt::format("{:016x}", group.id))
      .add("name", group.name)
      .add("size", group.size)
      .add("failure", group.failure)
      .add("waiting_for", numbersOf(awaited))
      .add("waits", waits)
      .add("ranks", ranks);
}

JsonObject jsonOf(const JobReport::Rank& rank) {
  const RankReport::Numbers& numbers = rank.numbers;
  JsonObject json;
  json.add("rank", rank.rank)
      .add("host", rank.hostName)
      .add("pid", numbers.pid)
      .add("state", nameOf(numbers.state));
  if (!rank.isRunning()) return json;
  return json.add("lately_seconds", numbers.window)
      .add("in_calls_lately_seconds", numbers.inCalls)
      .add("delay_caused_seconds", rank.delayInAll())
      .add("delay_caused_lately_seconds", rank.delayLately())
      .add("memory_bytes", numbers.memoryHeld)
      .add("memory_limit_bytes", numbers.memoryLimit)
      .add("process_peak_bytes", numbers.peakResident);
}

JsonObject jsonOf(const JobReport::Link& link) {
  const LinkReport::Numbers& numbers = link.report->numbers;
  JsonObject json;
  json.add("rank", link.rank->rank)
      .add("peer", link.peer->rank)
      .add("transport", link.report->transport)
      .add("sent_bytes", numbers.bytesSent)
      .add("received_bytes", numbers.bytesReceived)
      .add("resent_bytes", numbers.faults.resentBytes)
      .add("breaks", numbers.faults.linkBreaks)
      .add("control_breaks", numbers.faults.controlBreaks)
      .add("why_down", link.report->whyDown);
  if (numbers.rate.bytesPerSecond > 0)
    json.add("receive_bytes_per_second", numbers.rate.bytesPerSecond);
  return json;
}

}  // namespace

std::string renderJson(const Snapshot& snapshot) {
  const JobReport& job = snapshot.job;
  std::vector<JsonObject> findings;
  std::vector<JsonObject> groups;
  std::vector<JsonObject> ranks;
  std::vector<JsonObject> links;
  for (const Finding& finding : snapshot.findings)
    findings.emplace_back()
        .add("kind", nameOf(finding.kind))
        .add("ranks", finding.ranks)
        .add("text", finding.text);
  for (const JobReport::Group& group : job.groups) groups.push_back(jsonOf(job, group));
  for (const JobReport::Rank& rank : job.ranks) ranks.push_back(jsonOf(rank));
  for (const JobReport::Link& link : job.links) links.push_back(jsonOf(link));
  return JsonObject()
      .add("verdict", snapshot.verdict())
      .add("culprits", snapshot.culprits())
      .add("findings", findings)
      .add("unheard_ranks", job.unheardRanks)
      .add("groups", groups)
      .add("ranks", ranks)
      .add("links", links)
      .text();
}

}  // namespace wigwag::detail::status
