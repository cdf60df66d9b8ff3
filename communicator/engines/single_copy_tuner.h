#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <limits>

namespace wigwag::detail::engines {

// Chooses between a single copy and staging for one kind and size of call, by trying each way.
// Which is fastest depends on the kernel, on how far apart the cores are and on what the program
// does with its buffers, so the trial is repeated now and then. All ways give the same bits.
class SingleCopyTuner {
 public:
  enum class Way : std::uint8_t {
    kSingleCopy,
    kStaged,
    // With non-temporal stores. Between cores that share no cache, lines may pass through memory
    // faster than from one cache to the other.
    kStagedInMemory,
  };

  // The first call of each way does not count, since it finds the caches as another left them. Of
  // the rest the fastest counts, since any one may be held up.
  static constexpr unsigned kTrialCalls = 4;
  // From one trial to the next. There are more where a trial would otherwise take over 1% of the
  // time, as when many ranks have the kernel copy the same pages.
  static constexpr unsigned kCallsPerTrial = 512;
  static constexpr unsigned kMostCallsPerTrial = 8192;

  // It tries the ways up to `last`.
  explicit SingleCopyTuner(Way last = Way::kStaged) : last_(last) { least_.fill(kUntried); }

  // For the next call.
  Way choice() const {
    if (calls_ >= trialCalls()) return isRefused_ || speedup() < 1 ? staging() : Way::kSingleCopy;
    return std::max(static_cast<Way>(calls_ / kTrialCalls),
                    isRefused_ ? Way::kStaged : Way::kSingleCopy);
  }
  bool choosesSingleCopy() const { return choice() == Way::kSingleCopy; }

  // Follows each call, with its time for a byte.
  void record(double time) {
    if (calls_ < trialCalls() && calls_ % kTrialCalls != 0) {
      double& least = least_[static_cast<std::size_t>(choice())];
      least = std::min(least, time);
    }
    if (++calls_ >= kCallsPerTrial && !isTrialTooCostly()) *this = SingleCopyTuner(last_);
  }

  // The single copy has failed, or is not possible. It is not tried again before the next trial.
  void noteRefusal() { isRefused_ = true; }

  bool hasJustDecided() const { return !isRefused_ && calls_ == trialCalls(); }
  // The faster way of staging, and how many times as fast as that a single copy is.
  Way staging() const {
    return timeOf(Way::kStagedInMemory) < timeOf(Way::kStaged) ? Way::kStagedInMemory
                                                               : Way::kStaged;
  }
  double speedup() const { return timeOf(staging()) / timeOf(Way::kSingleCopy); }

 private:
  static constexpr double kUntried = std::numeric_limits<double>::infinity();

  unsigned trialCalls() const { return (static_cast<unsigned>(last_) + 1) * kTrialCalls; }
  double timeOf(Way way) const { return least_[static_cast<std::size_t>(way)]; }

  bool isTrialTooCostly() const {
    const double fastest = std::ranges::min(least_);
    double callsLost = 0;
    for (const double time : least_)
      callsLost += time == kUntried ? 0 : kTrialCalls * (time / fastest - 1);
    return calls_ < kMostCallsPerTrial && 100 * callsLost > calls_;
  }

  Way last_;
  unsigned calls_ = 0;
  bool isRefused_ = false;
  std::array<double, 3> least_{};  // by way
};

}  // namespace wigwag::detail::engines
