#include "transport/verbs/rdma_ring.h"

#include <sys/eventfd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/wait.h"

namespace wigwag::detail::verbs {
namespace {

// The records that may be sent and not yet read.
constexpr std::uint32_t kRecordCredits = 256;
// Besides data: signals, and records that need no credit.
constexpr std::size_t kReserve = 32;
constexpr std::size_t kWriteDepth = 96 + kReserve;
constexpr std::size_t kReceiveDepth = kRecordCredits + kReserve;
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

constexpr const char* kProtocolError = "the peer broke the protocol";

constexpr std::size_t inWholeCells(std::size_t bytes) {
  return (bytes + RdmaRing::kCell - 1) / RdmaRing::kCell * RdmaRing::kCell;
}

}  // namespace

Rail::Rail(RdmaDevice& device, const PortPair& ports)
    : device(&device),
      ports(ports),
      completions(device.makeCompletionQueue(kCompletionDepth)),
      queue(completions->makeQueuePair(kWriteDepth, kReceiveDepth)) {
  if (!queue->postReceives(kReceiveDepth, kArrivalTag)) throw Error("cannot post receives");
}

const char* Rail::fault() const noexcept {
  const char* const ofPort = device->faultOf(ports);
  return ofPort != nullptr ? ofPort : completions->fault();
}

LinkEvent::LinkEvent()
    : event_(os::FileDescriptor::open("cannot open an eventfd",
                                      [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })) {}

void LinkEvent::raise() noexcept { eventfd_write(event_.get(), 1); }

void LinkEvent::clear() noexcept {
  eventfd_t count = 0;
  eventfd_read(event_.get(), &count);
}

void LinkEvent::notePeerLost() noexcept {
  isPeerLost_ = true;
  raise();
}

RdmaRing::RdmaRing(std::vector<Rail> rails, std::unique_ptr<RingBlock> block,
                   std::size_t sharedBytes, std::shared_ptr<LinkEvent> event)
    : block_(std::move(block)),
      rails_(std::move(rails)),
      event_(std::move(event)),
      receiveRing_(block_->bytes().first(sharedBytes / 2)),
      sendRing_(block_->bytes().subspan(sharedBytes / 2, sharedBytes / 2)),
      ringBytes_(receiveRing_.size() - kCell),
      longestRecord_(std::min(kLongestRecord, receiveRing_.size() / 4)),
      lastTag_(kArrivalTag) {
  for (const Rail& rail : rails_) {
    longestRecord_ = std::min<std::size_t>(longestRecord_, rail.ports.largestMessage);
  }
  failure_.reserve(kLongestFailure);
}

DeviceSet RdmaRing::devices() const noexcept {
  DeviceSet devices;
  for (const Rail& rail : rails_) devices[rail.ports.local] = true;
  return devices;
}

// Whatever came before the loss or the failure, on any rail, is taken in first.
void RdmaRing::poll() noexcept {
  if (isBroken()) return;
  const bool isLost = event_->isPeerLost();
  for (Rail& rail : rails_) pollRail(rail);
  if (isLost) noteFailure("the peer is lost");
  if (pendingFailure_ != nullptr) {
    for (Rail& rail : rails_) pollRail(rail);
  }
  putInOrder();
  if (pendingFailure_ != nullptr) fail(causeOfFailure());
}

// A completion may say only that its request was flushed, where an event says why.
const char* RdmaRing::causeOfFailure() noexcept {
  for (const Rail& rail : rails_) {
    rail.device->readEvents();
    if (const char* fault = rail.fault()) return fault;
  }
  return pendingFailure_;
}

void RdmaRing::pollRail(Rail& rail) noexcept {
  std::span<const WorkCompletion> batch;
  do {
    batch = rail.completions->poll();
    std::size_t arrivals = 0;
    for (const WorkCompletion& done : batch) {
      const auto counter = std::ranges::find(counters_, done.tag, &CompletionCounter::tag);
      if (done.tag > kArrivalTag && counter == counters_.end()) continue;
      if (done.error != nullptr) {
        noteFailure(done.error);
      } else if (done.tag > kArrivalTag) {
        ++counter->count;
      } else if (done.tag == kArrivalTag) {
        ++arrivals;
        takeArrival(rail, done.immediate);
      } else {
        --rail.writesInFlight;
        rail.silentFor = {};
        if (rail.writesToFlush > 0) --rail.writesToFlush;
        if (done.tag == kInPlaceTag) --inPlaceInFlight_;
      }
    }
    if (pendingFailure_ == nullptr && !rail.queue->postReceives(arrivals, kArrivalTag)) {
      noteFailure("the device refused a receive");
    }
  } while (batch.size() == CompletionQueue::kBatch);
}

// The write has no immediate value, so it needs nothing of the peer's process.
const Rail* RdmaRing::findSilentRail(bool probes) noexcept {
  poll();
  for (Rail& rail : rails_) {
    if (isOver()) break;
    if (rail.writesInFlight > 0) {
      if ((rail.silentFor += timing::kHeartbeatInterval) >= timing::kPathTimeout) return &rail;
    } else if (probes && rail.queue->write({{}, 0, rail.peersBlock, {}, kCopiedTag})) {
      ++rail.writesInFlight;
    }
  }
  return nullptr;
}

void RdmaRing::takeArrival(Rail& rail, std::uint32_t immediate) noexcept {
  const auto kind = static_cast<Kind>(immediate >> kKindShift);
  const std::uint32_t credit = (immediate >> kCreditShift) & kCreditMask;
  const std::uint32_t value = immediate & kValueMask;
  if (credit > sent_ - credited_) return noteFailure(kProtocolError);
  credited_ += credit;

  if (kind == Kind::kRevocation) {
    ++revocations_;
    restartCounter(true);  // at once: the revoked writes' failures may be next in this poll
  }
  if (kind == Kind::kAcceptance || kind == Kind::kRefusal) {
    answer_ = {kind == Kind::kAcceptance, value, receiveRing_.last(kCell)};
  }
  if (kind > Kind::kEnd) return;
  const std::uint64_t number =
      rail.arrivals++ * rails_.size() + static_cast<std::uint64_t>(&rail - rails_.data());
  if (number - consumed_ >= kSlots) return noteFailure(kProtocolError);
  slots_[number % kSlots] = {true, value, {kind, {}}};
}

void RdmaRing::putInOrder() noexcept {
  for (; ordered_ - consumed_ < kSlots && slots_[ordered_ % kSlots].isFilled; ++ordered_) {
    Slot& slot = slots_[ordered_ % kSlots];
    const std::size_t offset = orderedBytes_ % ringBytes_;
    if (slot.length > ringBytes_ - offset) return noteFailure(kProtocolError);
    slot.record.bytes = receiveRing_.subspan(offset, slot.length);
    orderedBytes_ += inWholeCells(slot.length);
    if (slot.record.kind == Kind::kEnd) hasPeerEnded_ = true;
  }
}

void RdmaRing::noteFailure(const char* why) noexcept {
  if (pendingFailure_ == nullptr) pendingFailure_ = why;
}

void RdmaRing::fail(const char* why) noexcept {
  if (isBroken()) return;
  failure_ = std::string_view(why).substr(0, kLongestFailure);
  for (Rail& rail : rails_) rail.queue.reset();
}

// It polls, since another thread may be asleep on the completions.
void RdmaRing::drain(const std::function<bool()>& isDrained) noexcept {
  const auto pollOnce = [&] {
    poll();
    return isDrained();
  };
  if (!waitUntil(pollOnce, Clock::now() + timing::kRdmaDrainTimeout))
    fail("a write was not acknowledged in time");
}

std::size_t RdmaRing::room() const noexcept {
  if (isOver() || sent_ - credited_ >= kRecordCredits ||
      rails_[sent_ % rails_.size()].writesInFlight >= kWriteDepth - kReserve) {
    return 0;
  }
  const std::uint64_t start = starts_[sent_ % kSlots];
  return std::min<std::size_t>({ringBytes_ - (start - starts_[credited_ % kSlots]),
                                ringBytes_ - start % ringBytes_, longestRecord_});
}

std::size_t RdmaRing::append(transport::Bytes bytes) noexcept {
  const std::size_t offered = bytes.size();
  for (std::size_t limit = 0; !bytes.empty() && (limit = room()) > 0;) {
    const std::size_t length = std::min(bytes.size(), limit - appended_);
    std::memcpy(&sendRing_[starts_[sent_ % kSlots] % ringBytes_ + appended_], bytes.data(), length);
    bytes = bytes.subspan(length);
    appended_ += length;
    if (appended_ == limit) flush();
  }
  return offered - bytes.size();
}

void RdmaRing::flush() noexcept {
  if (appended_ == 0) return;
  const transport::Bytes bytes = sendRing_.subspan(starts_[sent_ % kSlots] % ringBytes_, appended_);
  appended_ = 0;
  postRecord(Kind::kData, bytes, block_->pin(), kCopiedTag);
}

std::size_t RdmaRing::sendInPlace(transport::Bytes bytes, const Pin& pin) noexcept {
  const std::size_t offered = bytes.size();
  for (std::size_t length = 0; (length = std::min(bytes.size(), room())) > 0;) {
    ++inPlaceInFlight_;
    postRecord(Kind::kData, bytes.first(length), pin, kInPlaceTag);
    bytes = bytes.subspan(length);
  }
  return offered - bytes.size();
}

void RdmaRing::sendRecord(Kind kind, transport::Bytes bytes) noexcept {
  const auto cell = sendRing_.subspan(starts_[sent_ % kSlots] % ringBytes_, bytes.size());
  std::ranges::copy(bytes, cell.begin());
  postRecord(kind, cell, block_->pin(), kCopiedTag);
}

// Details that a later answer overwrites belong to an offer that the peer has withdrawn.
void RdmaRing::sendSignal(Kind kind, std::uint32_t value, transport::Bytes details) noexcept {
  const auto cell = sendRing_.subspan(ringBytes_, details.size());
  std::ranges::copy(details, cell.begin());
  post(rails_.front(), kind, value, cell, block_->pin(), ringBytes_, kCopiedTag);
}

void RdmaRing::postRecord(Kind kind, transport::Bytes source, const Pin& pin,
                          std::uint64_t tag) noexcept {
  const std::uint64_t start = starts_[sent_ % kSlots];
  post(nextRail(), kind, static_cast<std::uint32_t>(source.size()), source, pin, start % ringBytes_,
       tag);
  starts_[++sent_ % kSlots] = start + inWholeCells(source.size());
}

void RdmaRing::post(Rail& rail, Kind kind, std::uint32_t value, transport::Bytes source,
                    const Pin& pin, std::size_t offset, std::uint64_t tag) noexcept {
  // Only a burst of signals can use up the reserve, and the device drains it with no help.
  if (rail.writesInFlight == kWriteDepth)
    drain([&] { return rail.writesInFlight < kWriteDepth || isOver(); });
  if (isOver()) return;
  const std::uint32_t immediate = static_cast<std::uint32_t>(kind) << kKindShift |
                                  std::exchange(owedRecords_, 0) << kCreditShift | value;
  owedBytes_ = 0;
  ++rail.writesInFlight;
  if (!rail.queue->write({source,
                          pin.on(rail.ports.local).localKey(),
                          {rail.peersBlock.address + offset, rail.peersBlock.key},
                          immediate,
                          tag})) {
    noteFailure("the device refused a write");
    poll();
  }
}

bool RdmaRing::isDelivered() const noexcept {
  return std::ranges::all_of(rails_, [](const Rail& rail) { return rail.writesInFlight == 0; });
}

void RdmaRing::beginFlush() noexcept {
  for (Rail& rail : rails_) rail.writesToFlush = rail.writesInFlight;
}

bool RdmaRing::isFlushed() const noexcept {
  return std::ranges::all_of(rails_, [](const Rail& rail) { return rail.writesToFlush == 0; });
}

const RdmaRing::Record* RdmaRing::record(std::size_t ahead) const noexcept {
  return consumed_ + ahead < ordered_ ? &slots_[(consumed_ + ahead) % kSlots].record : nullptr;
}

void RdmaRing::consume(std::size_t bytes) noexcept {
  Slot& slot = slots_[consumed_ % kSlots];
  slot.record.bytes = slot.record.bytes.subspan(bytes);
  if (!slot.record.bytes.empty()) return;
  slot.isFilled = false;
  ++consumed_;
  owedBytes_ += inWholeCells(slot.length);
  if (++owedRecords_ >= kRecordCredits / 4 || owedBytes_ >= ringBytes_ / 4)
    sendSignal(Kind::kCredit);
}

RdmaRing::CompletionCounter& RdmaRing::restartCounter(bool isOutgoing) noexcept {
  return counters_[isOutgoing ? 1 : 0] = {++lastTag_, 0};
}

}  // namespace wigwag::detail::verbs
