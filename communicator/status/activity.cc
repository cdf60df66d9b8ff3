#include "communicator/status/activity.h"

#include <algorithm>
#include <ranges>

namespace wigwag::detail::status {
namespace {

// A group's ring grows with its use, out of what the whole process may spend on them: 2.5 MiB.
constexpr std::size_t kLeastRecords = 16;
constexpr std::size_t kMostRecords = 4096;
std::atomic<std::ptrdiff_t> spareRecords{65536};

}  // namespace

Activity::Activity(const call::CallHistory& history, std::size_t neighbours)
    : history_(history),
      timedUpTo_(kLeastRecords),
      messagesToTime_(kLeastRecords),
      ring_(kLeastRecords),
      lateness_(neighbours) {}

Activity::~Activity() { spareRecords += static_cast<std::ptrdiff_t>(ring_.size() - kLeastRecords); }

void Activity::begin(std::uint64_t sequence, const call::Signature& signature,
                     Clock::time_point time) noexcept {
  noteStall(time);
  const MutexLock lock(mutex_);
  beginLocked(sequence, signature, time);
}

void Activity::beginLocked(std::uint64_t sequence, const call::Signature& signature,
                           Clock::time_point time) {
  latestBegin_ = time;
  latestIndex_ = written_++;
  recordAt(latestIndex_) = latest_ = {.sequence = sequence,
                                      .begin = time,
                                      .end = {},
                                      .count = signature.count,
                                      .collective = signature.collective,
                                      .type = signature.type};
  isRunning_ = true;
}

void Activity::end(Clock::time_point time) noexcept {
  const MutexLock lock(mutex_);
  endLocked(time);
}

void Activity::endLocked(Clock::time_point time) {
  latest_.end = time;
  if (latestIndex_ >= oldest()) recordAt(latestIndex_).end = time;
  addTimeInCall(latest_.begin, time);
  isRunning_ = false;
  needsTick_.store(true, std::memory_order_relaxed);
}

void Activity::addTimeInCall(Clock::time_point begin, Clock::time_point end) {
  inCalls_.addTime(begin, end);
  if (end - begin < longest_ && longestEnd_ >= RecentSum::windowStart(end)) return;
  longest_ = end - begin;
  longestEnd_ = end;
}

// The device's times are placed on this clock only roughly, but keep their order and their lengths.
void Activity::noteDeviceCall(std::uint64_t number, const call::Signature& signature,
                              Clock::time_point begin, Clock::duration time, bool hasEnded) {
  const std::uint64_t sequence = number + history_.setUpCalls();
  noteStall(Clock::now());
  const MutexLock lock(mutex_);
  if (sequence != latest_.sequence) {
    if (isRunning_) endLocked(latest_.begin);  // its end was overwritten
    beginLocked(sequence, signature, std::max(begin, latest_.end));
  }
  onDevice_ = signature;
  if (hasEnded) endLocked(latest_.begin + time);
}

void Activity::addMessage(const CallRecord& message) noexcept {
  // One that the tick's store overtakes only delays the next ones by a tick.
  const std::uint64_t allowed = messagesToTime_.load(std::memory_order_relaxed);
  if (allowed == 0) return needsTick_.store(true, std::memory_order_relaxed);
  messagesToTime_.store(allowed - 1, std::memory_order_relaxed);
  const MutexLock lock(mutex_);
  CallRecord& record = recordAt(written_++) = message;
  record.sequence = latest_.sequence;
  latestBegin_ = std::max(latestBegin_, record.begin);
  if (record.end == Clock::time_point()) record.end = Clock::now();
  needsTick_.store(true, std::memory_order_relaxed);
}

// A weighted majority vote finds the peer, if one has more than half of the time.
void Activity::addMessageWait(std::optional<int> peer, Clock::duration time) noexcept {
  const Clock::time_point now = Clock::now();
  const MutexLock lock(mutex_);
  addTimeInCall(now - time, now);
  if (!peer) return;
  if (*peer != mostAwaited_ && time > lead_) {
    mostAwaited_ = *peer;
    lead_ = -lead_;
  }
  lead_ = std::min(lead_ + (*peer == mostAwaited_ ? time : -time), timing::kRecentPeriod);
}

void Activity::growIfBusy() {
  const std::size_t size = ring_.size();
  const auto growth = static_cast<std::ptrdiff_t>(3 * size);
  if (size == kMostRecords || written_ < size / 2 || growth > spareRecords / 8) return;
  std::vector<CallRecord> larger(4 * size);
  firstKept_ = oldest();
  for (std::uint64_t index = firstKept_; index < written_; ++index)
    larger[index % larger.size()] = recordAt(index);
  ring_.swap(larger);
  spareRecords -= growth;
}

std::vector<Activity::LongCall> Activity::tick(Clock::time_point now) {
  const MutexLock lock(mutex_);
  growIfBusy();
  // A record must last until the neighbours have told of that call, a few ticks later.
  const std::size_t allowed = std::max(ring_.size() / 4, kLeastRecords);
  if (now >= nextAllowance_) {
    nextAllowance_ = now + timing::kGroupTick / 2;
    timedUpTo_.store(history_.entered() + allowed, std::memory_order_relaxed);
    messagesToTime_.store(allowed, std::memory_order_relaxed);
  }
  lateness_.noteProgress(now, std::max(history_.entered(), latest_.sequence));
  lateness_.settle(now);

  std::vector<LongCall> longCalls;
  const std::uint64_t ended = isRunning_ ? latestIndex_ : written_;
  // A ring that is half full of untold calls might lose them.
  if (now >= nextTelling_ || ended - toldUpTo_ > ring_.size() / 2) {
    for (std::uint64_t index = std::max(toldUpTo_, oldest()); index < ended; ++index) {
      const CallRecord& call = recordAt(index);
      if (call.kind == CallRecord::Kind::kCollective && call.end - call.begin >= timing::kLongCall)
        longCalls.push_back({call.sequence, call.begin, call.end});
    }
    toldUpTo_ = ended;
    if (!longCalls.empty()) nextTelling_ = now + timing::kCallProbeInterval;
  }
  needsTick_.store(toldUpTo_ < ended || !lateness_.isSettled(), std::memory_order_relaxed);
  return longCalls;
}

void Activity::compareWith(const std::vector<LongCall>& theirs, Clock::duration offset) {
  const Clock::time_point now = Clock::now();
  const MutexLock lock(mutex_);
  const auto kept = std::views::iota(oldest(), written_);
  for (const LongCall& call : theirs) {
    const auto index = std::ranges::partition_point(kept, [&](std::uint64_t place) {
      mutex_.assertHeld();
      return recordAt(place).sequence < call.sequence;
    });
    if (index == kept.end()) continue;
    const CallRecord& own = recordAt(*index);
    if (own.sequence != call.sequence || own.kind != CallRecord::Kind::kCollective) continue;
    // On a GPU, where all ranks end a call together, that is a better guide than the clocks.
    if (onDevice_ && own.end == Clock::time_point()) continue;
    const Clock::duration waited =
        own.begin - call.begin + (onDevice_ ? call.end - own.end : offset);
    // A call that had ended long before this rank came did not need it.
    const Clock::duration lasted = call.end - call.begin;
    lateness_.addWait(call.sequence,
                      waited > 2 * lasted ? Clock::duration() : std::min(waited, lasted), now);
  }
  needsTick_.store(true, std::memory_order_relaxed);
}

std::optional<Activity::Running> Activity::running() const {
  const MutexLock lock(mutex_);
  if (!isRunning_) return std::nullopt;
  return Running{latest_.begin, movedAt_.load(std::memory_order_relaxed)};
}

Clock::time_point Activity::latestBegin() const {
  const MutexLock lock(mutex_);
  return latestBegin_;
}

double Activity::timeInCallsLately(Clock::time_point now) const {
  const MutexLock lock(mutex_);
  const Clock::time_point begin = std::max(latest_.begin, RecentSum::windowStart(now));
  return inCalls_.lately(now) + (isRunning_ ? secondsOf(now - begin) : 0);
}

void Activity::report(GroupReport& report, Clock::time_point now, std::size_t mostCalls) const {
  const MutexLock lock(mutex_);
  GroupReport::Numbers& numbers = report.numbers;
  numbers.finished = onDevice_ ? latest_.sequence - (isRunning_ ? 1 : 0) : history_.finished();
  numbers.entered = onDevice_ ? latest_.sequence : history_.entered();
  numbers.mostAwaited = mostAwaited_;
  numbers.setUpCalls = history_.setUpCalls();
  numbers.isTimedOnDevice = onDevice_.has_value();
  if (const auto signature = onDevice_ ? onDevice_ : history_.find(numbers.entered))
    report.call = signature->describe();
  if (isRunning_ && latest_.sequence == numbers.entered)
    numbers.stalledFor = secondsOf(now - movedAt_.load(std::memory_order_relaxed));
  if (longestEnd_ >= RecentSum::windowStart(now)) numbers.longestCall = secondsOf(longest_);
  numbers.delay = lateness_.summarise(now, numbers.entered, start_);
  for (std::uint64_t index =
           std::max(oldest(), written_ - std::min<std::uint64_t>(written_, mostCalls));
       index < written_; ++index) {
    const CallRecord& call = recordAt(index);
    if (call.kind != CallRecord::Kind::kCollective || numbers.numberOf(call.sequence) > 0)
      report.calls.push_back(call);
  }
}

}  // namespace wigwag::detail::status
