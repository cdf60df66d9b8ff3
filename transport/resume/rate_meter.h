#pragma once

#include <array>
#include <cstddef>

#include "core/clock.h"
#include "core/recent.h"

namespace wigwag::detail::resume {

struct ReceiveRate {
  double bytesPerSecond = 0;  // 0 if the receiver has hardly ever had to wait for the link
  double secondsWaited = 0;   // lately
};

// Measures how fast a link delivers. Bytes over time would not tell, since all links of a ring
// carry the same. But a frame is sent all at once, so while the receiver waits for the rest of one,
// it waits for nothing but the link.
class RateMeter {
 public:
  // The link has run dry, with so much of a frame still to come.
  void noteWait(std::size_t bytesLeft) noexcept {
    if (awaited_ > 0 || bytesLeft < kLeastTimedBytes) return;
    awaited_ = bytesLeft;
    since_ = Clock::now();
  }
  void noteFrameEnd() noexcept {
    if (awaited_ > 0) addSample();
  }
  void forgetFrame() noexcept { awaited_ = 0; }

  ReceiveRate rate() const;

 private:
  // Fewer would show the time that it takes to wake up.
  static constexpr std::size_t kLeastTimedBytes = std::size_t{16} << 10;

  struct Sample {
    Clock::time_point at;
    double bytesPerSecond = 0;
  };

  void addSample() noexcept;

  std::size_t awaited_ = 0;
  Clock::time_point since_;
  std::array<Sample, 64> samples_;
  std::size_t sampleCount_ = 0;
  RecentSum bytesAwaited_;
};

}  // namespace wigwag::detail::resume
