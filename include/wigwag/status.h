#pragma once

#include <wigwag/export.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace wigwag::detail::status {
struct Snapshot;
}

namespace wigwag {

class Communicator;

/// How much a job is asked for.
enum class StatusDetail : std::uint8_t {
  kCounts,
  kCalls,  ///< also the times of each rank's latest calls, for `JobStatus::trace`
};

/// A running job at one moment, as `wigwag-status` shows it: all of its ranks, on all hosts.
///
/// The ranks answer whatever their own threads are doing. One that is frozen delays the answer by
/// about a second. All ranks here are global ranks.
class WIGWAG_API JobStatus {
 public:
  /// The jobs of this user that have a rank on this host. With `pid`, only those of that process,
  /// or else of the processes that it has started. A job of another version of Wigwag is left out,
  /// with a warning.
  static std::vector<JobStatus> find(std::optional<int> pid = std::nullopt,
                                     StatusDetail detail = StatusDetail::kCounts);

  /// What holds the job up, in a few sentences.
  std::string verdict() const;
  /// The ranks that the verdict blames, in ascending order. For a link, those at its ends.
  std::vector<int> culprits() const;

  /// Tables for a terminal, and then the verdict. Unless `listsAll`, a long table has only the rows
  /// that matter most.
  std::string text(bool listsAll = false) const;
  /// One object, on one line.
  std::string json() const;
  /// A trace that Perfetto opens. Throws `ArgumentError` unless the job was asked for `kCalls`.
  std::string trace() const;
  /// Prometheus' text format, in which one file serves all jobs.
  static std::string metrics(std::span<const JobStatus> jobs);

 private:
  friend class Communicator;
  explicit JobStatus(std::shared_ptr<const detail::status::Snapshot> snapshot) noexcept
      : snapshot_(std::move(snapshot)) {}

  std::shared_ptr<const detail::status::Snapshot> snapshot_;
};

}  // namespace wigwag
