#include <fmt/core.h>
#include <unistd.h>
#include <wigwag/communicator.h>
#include <wigwag/error.h>
#include <wigwag/status.h>

#include <algorithm>
#include <cctype>
#include <fstream>
#include <set>

#include "communicator/group.h"
#include "communicator/status/client.h"
#include "communicator/status/render.h"

namespace wigwag {
namespace detail::status {
namespace {

// 0 if the process has none, or has ended.
int parentOf(int pid) {
  std::ifstream status(fmt::format("/proc/{}/status", pid));
  int parent = 0;
  for (std::string line; std::getline(status, line);) {
    if (line.starts_with("PPid:")) parent = std::stoi(line.substr(5));
  }
  return parent;
}

std::vector<connect::Endpoint> meshesOf(std::optional<int> pid) {
  std::vector<connect::Endpoint> meshes = connect::Endpoint::ofThisHost();
  if (!pid) return meshes;
  const bool isRank = std::ranges::count(meshes, *pid, &connect::Endpoint::pid) > 0;
  std::erase_if(meshes, [&](const connect::Endpoint& mesh) {
    int process = mesh.pid;
    while (!isRank && process != *pid && process != 0) process = parentOf(process);
    return process != *pid || process == 0;
  });
  return meshes;
}

}  // namespace

std::string Snapshot::verdict() const {
  if (job.groups.empty()) {
    const JobReport::Rank& only = job.ranks.front();
    return fmt::format(
        fmt::runtime(
            only.isRunning()
                ? "Process {} is in no group yet. It may be waiting for other ranks to start."
                : "Process {} is frozen, and no other rank of its job on this host answers. Ask on "
                  "another host."),
        only.numbers.pid);
  }
  std::string text;
  for (const Finding& finding : findings) {
    text += fmt::format("{}{:c}{}{}", text.empty() ? "" : " ", std::toupper(finding.text[0]),
                        finding.text.substr(1), finding.text.ends_with('.') ? "" : ".");
  }
  return text.empty() ? "No rank and no link holds the job up." : text;
}

std::vector<int> Snapshot::culprits() const {
  std::set<int> ranks;
  for (const Finding& finding : findings) ranks.insert(finding.ranks.begin(), finding.ranks.end());
  return {ranks.begin(), ranks.end()};
}

}  // namespace detail::status

using detail::status::Snapshot;

std::vector<JobStatus> JobStatus::find(std::optional<int> pid, StatusDetail detail) {
  const bool wantsCalls = detail == StatusDetail::kCalls;
  const auto silenceLimit = pid == getpid()
                                ? detail::timing::kStatusQueryLifetime  // it is not frozen
                                : detail::timing::kStatusAnswerTimeout;
  std::vector<JobStatus> jobs;
  for (auto& reports :
       detail::status::askJobsOf(detail::status::meshesOf(pid), wantsCalls, silenceLimit))
    jobs.push_back(JobStatus(std::make_shared<Snapshot>(std::move(reports), wantsCalls)));
  return jobs;
}

JobStatus Communicator::status(StatusDetail detail) const {
  const detail::setup::Roster& roster = detail::communicator::Group::of(*this).roster();
  const bool wantsCalls = detail == StatusDetail::kCalls;
  auto jobs = detail::status::askJobsOf({roster.member(roster.rank)}, wantsCalls,
                                        detail::timing::kStatusQueryLifetime);
  if (jobs.empty())
    throw Error(fmt::format("status on {}: the rank no longer listens", roster.describeSelf()));
  return JobStatus(std::make_shared<Snapshot>(std::move(jobs.front()), wantsCalls));
}

std::string JobStatus::verdict() const { return snapshot_->verdict(); }
std::vector<int> JobStatus::culprits() const { return snapshot_->culprits(); }
std::string JobStatus::text(bool listsAll) const { return renderText(*snapshot_, listsAll); }
std::string JobStatus::json() const { return renderJson(*snapshot_); }

std::string JobStatus::trace() const {
  if (!snapshot_->hasCalls)
    throw ArgumentError("a trace needs a status that was asked for with its calls");
  return renderTrace(snapshot_->job);
}

std::string JobStatus::metrics(std::span<const JobStatus> jobs) {
  std::vector<const Snapshot*> snapshots;
  for (const JobStatus& job : jobs) snapshots.push_back(job.snapshot_.get());
  return detail::status::renderMetrics(snapshots);
}

}  // namespace wigwag
