#include "transport/verbs/wire.h"

#include <sched.h>
#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>
#include <utility>

namespace wigwag::detail::verbs {
namespace {

// The records that may be sent and not yet read.
constexpr std::uint32_t kWindow = 256;
// Besides data: notes, and records that need no credit.
constexpr std::size_t kReserve = 32;
constexpr std::size_t kWriteDepth = 96 + kReserve;
constexpr std::size_t kReceiveDepth = kWindow + kReserve;
// For both of those, and for the direct writes.
constexpr std::size_t kCompletionDepth = 511;

// So that the peer works on one record while the next is written.
constexpr std::size_t kLongestRecord = std::size_t{64} << 10;
constexpr std::size_t kLongestFailure = 128;

constexpr std::uint64_t kCopiedTag = 1;
constexpr std::uint64_t kInPlaceTag = 2;
constexpr std::uint64_t kArrivalTag = 3;

// An immediate value holds a kind, a credit, and a length or the number of an offer.
constexpr int kKindShift = 29;
constexpr int kCreditShift = 19;
constexpr std::uint32_t kCreditMask = (1U << (kKindShift - kCreditShift)) - 1;

constexpr const char* kNonsense = "the peer broke the protocol";

constexpr std::size_t inWholeCells(std::size_t bytes) {
  return (bytes + Wire::kCell - 1) / Wire::kCell * Wire::kCell;
}

}  // namespace

Rail::Rail(Device& device, const Route& route)
    : route(route),
      completions(device.makeCompletionQueue(kCompletionDepth)),
      queue(completions->makeQueuePair(kWriteDepth, kReceiveDepth)) {
  if (!queue->postReceives(kReceiveDepth, kArrivalTag)) throw Error("cannot post receives");
}

Alarm::Alarm()
    : event_(FileDescriptor::open("cannot open an eventfd",
                                  [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })) {}

void Alarm::raise() noexcept {
  if (!isRaised_.exchange(true)) eventfd_write(event_.get(), 1);
}

Wire::Wire(std::vector<Rail> rails, std::shared_ptr<RingPool> pool, std::span<std::byte> block,
           std::size_t sharedBytes, std::shared_ptr<const Alarm> alarm)
    : pool_(std::move(pool)),
      rails_(std::move(rails)),
      alarm_(std::move(alarm)),
      inbox_(block.first(sharedBytes / 2)),
      outbox_(block.subspan(sharedBytes / 2, sharedBytes / 2)),
      ringBytes_(inbox_.size() - kCell),
      longestRecord_(std::min(kLongestRecord, inbox_.size() / 4)),
      lastTag_(kArrivalTag) {
  for (const Rail& rail : rails_) {
    longestRecord_ = std::min<std::size_t>(longestRecord_, rail.route.largestMessage);
  }
  failure_.reserve(kLongestFailure);
}

// Whatever came before the loss or the failure, on any rail, is taken in first.
void Wire::poll() noexcept {
  if (isBroken()) return;
  const bool isLost = alarm_->isRaised();
  for (Rail& rail : rails_) pollRail(rail);
  if (isLost) noteFailure("the peer is lost");
  if (pendingFailure_ != nullptr) {
    for (Rail& rail : rails_) pollRail(rail);
  }
  putInOrder();
  if (pendingFailure_ != nullptr) fail(pendingFailure_);
}

void Wire::pollRail(Rail& rail) noexcept {
  std::span<const WorkDone> batch;
  do {
    batch = rail.completions->poll();
    std::size_t arrivals = 0;
    for (const WorkDone& done : batch) {
      const auto tally = std::ranges::find(tallies_, done.tag, &Tally::tag);
      if (done.tag > kArrivalTag && tally == tallies_.end()) continue;
      if (done.error != nullptr) {
        noteFailure(done.error);
      } else if (done.tag > kArrivalTag) {
        ++tally->count;
      } else if (done.tag == kArrivalTag) {
        ++arrivals;
        takeArrival(rail, done.immediate);
      } else {
        --rail.writesInFlight;
        if (done.tag == kInPlaceTag) --inPlaceInFlight_;
      }
    }
    if (pendingFailure_ == nullptr && !rail.queue->postReceives(arrivals, kArrivalTag)) {
      noteFailure("the device refused a receive");
    }
  } while (batch.size() == CompletionQueue::kBatch);
}

void Wire::takeArrival(Rail& rail, std::uint32_t immediate) noexcept {
  const auto kind = static_cast<Kind>(immediate >> kKindShift);
  const std::uint32_t credit = (immediate >> kCreditShift) & kCreditMask;
  const std::uint32_t value = immediate & kValueMask;
  if (credit > sent_ - credited_) return noteFailure(kNonsense);
  credited_ += credit;

  if (kind == Kind::kRevocation) {
    ++revocations_;
    restartTally(true);  // at once: the revoked writes' failures may be next in this poll
  }
  if (kind == Kind::kAcceptance || kind == Kind::kRefusal) {
    answer_ = {kind == Kind::kAcceptance, value, inbox_.last(kCell)};
  }
  if (kind > Kind::kEnd) return;
  const std::uint64_t number =
      rail.arrivals++ * rails_.size() + static_cast<std::uint64_t>(&rail - rails_.data());
  if (number - consumed_ >= kSlots) return noteFailure(kNonsense);
  slots_[number % kSlots] = {true, value, {kind, {}}};
}

void Wire::putInOrder() noexcept {
  for (; ordered_ - consumed_ < kSlots && slots_[ordered_ % kSlots].isFilled; ++ordered_) {
    Slot& slot = slots_[ordered_ % kSlots];
    const std::size_t offset = orderedBytes_ % ringBytes_;
    if (slot.length > ringBytes_ - offset) return noteFailure(kNonsense);
    slot.record.bytes = inbox_.subspan(offset, slot.length);
    orderedBytes_ += inWholeCells(slot.length);
    if (slot.record.kind == Kind::kEnd) hasPeerEnded_ = true;
  }
}

void Wire::noteFailure(const char* why) noexcept {
  if (pendingFailure_ == nullptr) pendingFailure_ = why;
}

void Wire::fail(const char* why) noexcept {
  if (isBroken()) return;
  failure_ = std::string_view(why).substr(0, kLongestFailure);
  for (Rail& rail : rails_) rail.queue.reset();
}

std::size_t Wire::room() const noexcept {
  if (isOver() || sent_ - credited_ >= kWindow ||
      rails_[sent_ % rails_.size()].writesInFlight >= kWriteDepth - kReserve) {
    return 0;
  }
  const std::uint64_t start = starts_[sent_ % kSlots];
  return std::min<std::size_t>({ringBytes_ - (start - starts_[credited_ % kSlots]),
                                ringBytes_ - start % ringBytes_, longestRecord_});
}

std::size_t Wire::append(Bytes bytes) noexcept {
  const std::size_t offered = bytes.size();
  for (std::size_t limit = 0; !bytes.empty() && (limit = room()) > 0;) {
    const std::size_t length = std::min(bytes.size(), limit - appended_);
    std::memcpy(&outbox_[starts_[sent_ % kSlots] % ringBytes_ + appended_], bytes.data(), length);
    bytes = bytes.subspan(length);
    appended_ += length;
    if (appended_ == limit) flush();
  }
  return offered - bytes.size();
}

void Wire::flush() noexcept {
  if (appended_ == 0) return;
  const Bytes bytes = outbox_.subspan(starts_[sent_ % kSlots] % ringBytes_, appended_);
  appended_ = 0;
  postRecord(Kind::kData, bytes, pool_->pin(), kCopiedTag);
}

std::size_t Wire::sendInPlace(Bytes bytes, const Pin& pin) noexcept {
  const std::size_t offered = bytes.size();
  for (std::size_t length = 0; (length = std::min(bytes.size(), room())) > 0;) {
    ++inPlaceInFlight_;
    postRecord(Kind::kData, bytes.first(length), pin, kInPlaceTag);
    bytes = bytes.subspan(length);
  }
  return offered - bytes.size();
}

void Wire::sendRecord(Kind kind, Bytes bytes) noexcept {
  const auto cell = outbox_.subspan(starts_[sent_ % kSlots] % ringBytes_, bytes.size());
  std::ranges::copy(bytes, cell.begin());
  postRecord(kind, cell, pool_->pin(), kCopiedTag);
}

// Details that a later answer overwrites belong to an offer that the peer has withdrawn.
void Wire::sendNote(Kind kind, std::uint32_t value, Bytes details) noexcept {
  const auto cell = outbox_.subspan(ringBytes_, details.size());
  std::ranges::copy(details, cell.begin());
  post(rails_.front(), kind, value, cell, pool_->pin(), ringBytes_, kCopiedTag);
}

void Wire::postRecord(Kind kind, Bytes source, const Pin& pin, std::uint64_t tag) noexcept {
  const std::uint64_t start = starts_[sent_ % kSlots];
  post(nextRail(), kind, static_cast<std::uint32_t>(source.size()), source, pin, start % ringBytes_,
       tag);
  starts_[++sent_ % kSlots] = start + inWholeCells(source.size());
}

void Wire::post(Rail& rail, Kind kind, std::uint32_t value, Bytes source, const Pin& pin,
                std::size_t offset, std::uint64_t tag) noexcept {
  // Only a burst of notes can use up the reserve, and the device drains it with no help.
  while (rail.writesInFlight == kWriteDepth && !isOver()) {
    sched_yield();
    poll();
  }
  if (isOver()) return;
  const std::uint32_t immediate = static_cast<std::uint32_t>(kind) << kKindShift |
                                  std::exchange(owedRecords_, 0) << kCreditShift | value;
  owedBytes_ = 0;
  ++rail.writesInFlight;
  if (!rail.queue->write({source,
                          pin.on(rail.route.local).localKey(),
                          {rail.peersBlock.address + offset, rail.peersBlock.key},
                          immediate,
                          tag})) {
    noteFailure("the device refused a write");
    poll();
  }
}

bool Wire::isDelivered() const noexcept {
  return std::ranges::all_of(rails_, [](const Rail& rail) { return rail.writesInFlight == 0; });
}

const Wire::Record* Wire::record(std::size_t ahead) const noexcept {
  return consumed_ + ahead < ordered_ ? &slots_[(consumed_ + ahead) % kSlots].record : nullptr;
}

void Wire::consume(std::size_t bytes) noexcept {
  Slot& slot = slots_[consumed_ % kSlots];
  slot.record.bytes = slot.record.bytes.subspan(bytes);
  if (!slot.record.bytes.empty()) return;
  slot.isFilled = false;
  ++consumed_;
  owedBytes_ += inWholeCells(slot.length);
  if (++owedRecords_ >= kWindow / 4 || owedBytes_ >= ringBytes_ / 4) sendNote(Kind::kCredit);
}

Wire::Tally& Wire::restartTally(bool isOutgoing) noexcept {
  return tallies_[isOutgoing ? 1 : 0] = {++lastTag_, 0};
}

}  // namespace wigwag::detail::verbs
