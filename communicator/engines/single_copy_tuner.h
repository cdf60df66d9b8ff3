#pragma once

#include <algorithm>
#include <limits>

namespace wigwag::detail::engines {

// Chooses between a single copy and staging for one kind and size of call, by trying both. Which is
// faster depends on the kernel, on how far apart the cores are and on what the program does with
// its buffers, so the trial is repeated now and then. Both ways give the same bits.
class SingleCopyTuner {
 public:
  // The first call of each way does not count, since it finds the caches as the other left them. Of
  // the rest the fastest counts, since any one may be held up.
  static constexpr unsigned kTrialCalls = 4;
  static constexpr unsigned kCallsPerTrial = 512;

  // For the next call.
  bool choosesSingleCopy() const {
    if (isRefused_) return false;
    return isTrial() ? calls_ < kTrialCalls : singleCopy_ <= staged_;
  }

  // Follows each call, with its time for a byte.
  void record(double time) {
    if (isTrial() && calls_ % kTrialCalls != 0) {
      double& least = choosesSingleCopy() ? singleCopy_ : staged_;
      least = std::min(least, time);
    }
    if (++calls_ == kCallsPerTrial) *this = {};
  }

  // The single copy has failed. It is not tried again before the next trial.
  void noteRefusal() { isRefused_ = true; }

  bool hasJustDecided() const { return !isRefused_ && calls_ == 2 * kTrialCalls; }
  double speedup() const { return staged_ / singleCopy_; }

 private:
  bool isTrial() const { return calls_ < 2 * kTrialCalls; }

  unsigned calls_ = 0;
  bool isRefused_ = false;
  double singleCopy_ = std::numeric_limits<double>::infinity();
  double staged_ = std::numeric_limits<double>::infinity();
};

}  // namespace wigwag::detail::engines
