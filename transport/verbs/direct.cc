#include "transport/verbs/direct.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

namespace wigwag::detail::verbs {
namespace {

using Kind = RdmaRing::Kind;

// Pinning for one transfer is worth it only from here on. Smaller ones use their call's pins.
constexpr std::size_t kLeastTransferPinBytes = std::size_t{512} << 10;
constexpr std::size_t kMostTransferPinBytes = std::size_t{1} << 20;
constexpr std::size_t kDirectDepth = 32;

// No receiver has this generation, so it refuses the offer.
constexpr std::uint64_t kNoQueues = ~std::uint64_t{0};

struct Offer {
  std::uint64_t bytes = 0;
  std::uint64_t generation = 0;
  std::array<QueueAddress, kMaxRails> queues{};
};

static_assert(sizeof(Offer) <= RdmaRing::kCell && sizeof(Acceptance) <= RdmaRing::kCell);

template <class T>
transport::Bytes bytesOf(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

template <class T>
T valueOf(transport::Bytes bytes) {
  T value;
  std::memcpy(static_cast<void*>(&value), bytes.data(), std::min(bytes.size(), sizeof value));
  return value;
}

// May shorten `bytes`. They are also worth pinning as the rest of the `last` direct transfer.
std::shared_ptr<const Pin> pinFor(MemoryRegistry& registry, transport::Bytes& bytes, Access access,
                                  DeviceSet devices, transport::Bytes last) {
  if (auto pin = registry.find(bytes, access, devices)) return pin;
  bytes = bytes.first(std::min(bytes.size(), kMostTransferPinBytes));
  const bool goesOn = bytes.data() == last.data() + last.size();
  return goesOn || bytes.size() >= kLeastTransferPinBytes
             ? registry.pinForTransfer(bytes, access, devices)
             : nullptr;
}

Queues makeQueues(std::span<Rail> rails, std::size_t writes) {
  Queues queues;
  for (Rail& rail : rails) queues.push_back(rail.completions->makeQueuePair(writes, 1));
  return queues;
}

std::array<QueueAddress, kMaxRails> addressesOf(const Queues& queues) {
  std::array<QueueAddress, kMaxRails> addresses{};
  std::ranges::transform(queues, addresses.begin(), &QueuePair::address);
  return addresses;
}

std::unique_ptr<PendingConnect> startConnecting(ConnectThreads& threads, RdmaRing& ring,
                                                const Queues& queues,
                                                std::span<const QueueAddress> peers) {
  std::vector<ConnectRequest> requests;
  for (std::size_t at = 0; at < queues.size(); ++at)
    requests.push_back({queues[at], ring.rails()[at].ports, peers[at]});
  return threads.start(std::move(requests), [event = ring.event()] { event->raise(); });
}

// Cuts `write` to the largest message. Only the last of those completes, on both sides.
bool postWrite(QueuePair& queue, WriteRequest write, std::size_t largestMessage) {
  while (write.source.size() > largestMessage) {
    const transport::Bytes front = write.source.first(largestMessage);
    if (!queue.write({front, write.localKey, write.target, {}, write.tag, true})) return false;
    write.source = write.source.subspan(largestMessage);
    write.target.address += largestMessage;
  }
  return queue.write(write);
}

}  // namespace

bool DirectSender::offer(transport::Bytes bytes) noexcept {
  // An offer that has missed a revocation would be refused.
  ring_.poll();
  advance();
  const std::span<Rail> rails = ring_.rails();
  for (const Rail& rail : rails) {
    bytes = bytes.first(std::min(bytes.size(), kDirectDepth * rail.ports.largestMessage));
  }
  std::shared_ptr<const Pin> pin =
      pinFor(*registry_, bytes, Access::kRead, ring_.devices(), bytes_);
  if (!pin) return false;
  try {
    if (queues_.empty() && canConnect_) queues_ = makeQueues(rails, kDirectDepth);
  } catch (const std::exception&) {
    return false;
  }
  pin_ = std::move(pin);
  bytes_ = bytes;
  posted_ = 0;
  ++offers_;
  state_ = State::kOffered;
  ring_.sendRecord(Kind::kOffer, bytesOf(Offer{bytes.size(), canConnect_ ? generation_ : kNoQueues,
                                               addressesOf(queues_)}));
  return true;
}

void DirectSender::advance() noexcept {
  if (generation_ != ring_.revocations()) {
    generation_ = ring_.revocations();
    connect_.reset();
    queues_.clear();
  }
  const std::optional<RdmaRing::Answer>& answer = ring_.answer();
  if (state_ == State::kOffered && answer && answer->offer == (offers_ & RdmaRing::kValueMask)) {
    takeAnswer(*answer);
  }
  if (state_ == State::kAccepted && !ring_.isOver() && (!connect_ || connect_->isDone())) write();
  // The receiver drops the bytes that it has revoked, so they count as sent.
  if (state_ == State::kWriting && (queues_.empty() || writes_->count == queues_.size())) {
    // A receiver that has revoked waits for the next record, and this side may have no more to send
    // until it has heard that the bytes were read.
    if (!ring_.isOver()) ring_.sendRecord(Kind::kData);
    return finish(true);
  }
  if (state_ == State::kFillingRing) {
    posted_ += ring_.sendInPlace(bytes_.subspan(posted_), *pin_);
    if (posted_ == bytes_.size() && !ring_.isReadingInPlace()) return finish(true);
  }
  if (isBusy() && ring_.isOver()) {
    if (ring_.isReadingInPlace()) ring_.fail("the peer has closed it");
    queues_.clear();
    // A peer may read everything and leave before its device's acknowledgement gets here.
    finish(posted_ == bytes_.size() && ring_.isAllRead());
  }
}

void DirectSender::takeAnswer(const RdmaRing::Answer& answer) noexcept {
  state_ = State::kFillingRing;
  if (!answer.accepts) return;
  acceptance_ = valueOf<Acceptance>(answer.details);
  if (acceptance_.bytes > bytes_.size()) return ring_.fail("the peer broke the protocol");
  state_ = State::kAccepted;
  try {
    if (!connect_ && !queues_.empty())
      connect_ = startConnecting(threads_, ring_, queues_, acceptance_.queues);
  } catch (const std::exception&) {
    useRingInstead();
  }
}

void DirectSender::useRingInstead() noexcept {
  canConnect_ = false;
  connect_.reset();
  queues_.clear();
  state_ = State::kFillingRing;
  ring_.sendRecord(Kind::kWithdrawal);
}

void DirectSender::write() noexcept {
  if (connect_ && connect_->hasFailed()) return useRingInstead();
  const std::span<Rail> rails = ring_.rails();
  state_ = State::kWriting;
  bytes_ = bytes_.first(acceptance_.bytes);
  posted_ = bytes_.size();
  writes_ = &ring_.restartCounter(true);
  for (std::size_t at = 0; at < queues_.size(); ++at) {
    const std::size_t first = posted_ * at / rails.size();
    const WriteRequest write{bytes_.subspan(first, posted_ * (at + 1) / rails.size() - first),
                             pin_->on(rails[at].ports.local).localKey(),
                             {acceptance_.address + first, acceptance_.keys[at]},
                             0,
                             writes_->tag};
    if (!postWrite(*queues_[at], write, rails[at].ports.largestMessage)) {
      return ring_.fail("the device refused a write");
    }
  }
}

void DirectSender::release() noexcept {
  if (state_ == State::kOffered || state_ == State::kAccepted) {
    ring_.sendRecord(Kind::kWithdrawal);
    return finish(false);
  }
  bytes_ = bytes_.first(posted_);
  advance();
  if (!isBusy()) return;
  ring_.drain([this] {
    advance();
    return !isBusy();
  });
  advance();
}

void DirectSender::finish(bool isSent) noexcept {
  if (isSent) {
    sent_ += bytes_.size();
    registry_->countNotCopied(bytes_.size());
  }
  state_ = State::kIdle;
  pin_.reset();
}

std::size_t DirectSender::takeSent(std::size_t limit) noexcept {
  const std::size_t bytes = std::min(sent_, limit);
  sent_ -= bytes;
  return bytes;
}

void DirectReceiver::advance() noexcept {
  while (const RdmaRing::Record* front = arrived().empty() ? ring_.record() : nullptr) {
    if (front->kind == Kind::kWithdrawal || (front->kind == Kind::kData && front->bytes.empty())) {
      ring_.consume(front->bytes.size());
      continue;
    }
    if (front->kind != Kind::kOffer) return;
    const RdmaRing::Record* next = ring_.record(1);
    if (next != nullptr && next->kind == Kind::kWithdrawal) {
      passOffer();
    } else if (state_ == State::kRevoked && next != nullptr) {
      // Only now is it known that the sender did not withdraw at the same time.
      zeros_ = target_.size();
      passOffer();
    } else if (state_ == State::kAccepted && writes_->count == queues_.size()) {
      writes_->count = 0;
      placed_ = target_;
      registry_->countNotCopied(target_.size());
      for (const auto& queue : queues_) {
        if (!queue->postReceives(1, writes_->tag)) ring_.fail("the device refused a receive");
      }
      passOffer();
    } else {
      return;
    }
  }
}

bool DirectReceiver::isAsked() const noexcept {
  const RdmaRing::Record* front = ring_.record();
  return state_ == State::kIdle && front != nullptr && front->kind == Kind::kOffer &&
         arrived().empty() && !ring_.isBroken() && (!connect_ || connect_->isDone());
}

void DirectReceiver::answer(std::span<std::byte> target) noexcept {
  const auto offer = valueOf<Offer>(ring_.record()->bytes);
  try {
    if (target.size() >= kLeastDirectBytes && offer.generation == generation_) {
      if (!connect_) return connect(offer.queues);
      if (accept(target.first(std::min<std::size_t>(target.size(), offer.bytes)))) return;
    }
  } catch (const std::exception&) {  // the ring still serves
  }
  ring_.sendSignal(Kind::kRefusal, (offers_ + 1) & RdmaRing::kValueMask);
  passOffer();
}

void DirectReceiver::connect(std::span<const QueueAddress> peers) {
  Queues queues = makeQueues(ring_.rails(), 1);
  writes_ = &ring_.restartCounter(false);
  for (const auto& queue : queues) {
    if (!queue->postReceives(1, writes_->tag)) throw Error("cannot post receives");
  }
  connect_ = startConnecting(threads_, ring_, queues, peers);
  queues_ = std::move(queues);
}

bool DirectReceiver::accept(transport::Bytes bytes) {
  if (connect_->hasFailed()) return false;
  std::shared_ptr<const Pin> pin =
      pinFor(*registry_, bytes, Access::kWrite, ring_.devices(), target_);
  if (!pin) return false;

  const std::span<Rail> rails = ring_.rails();
  Acceptance acceptance{bytes.size(), reinterpret_cast<std::uintptr_t>(bytes.data()),
                        addressesOf(queues_)};
  for (std::size_t at = 0; at < rails.size(); ++at) {
    acceptance.keys[at] = pin->on(rails[at].ports.local).remoteKey();
  }
  pin_ = std::move(pin);
  target_ = bytes;
  state_ = State::kAccepted;
  ring_.sendSignal(Kind::kAcceptance, (offers_ + 1) & RdmaRing::kValueMask, bytesOf(acceptance));
  return true;
}

void DirectReceiver::passOffer() noexcept {
  ++offers_;
  state_ = State::kIdle;
  pin_.reset();
  ring_.consume(ring_.record()->bytes.size());
}

transport::Bytes DirectReceiver::arrived() const noexcept {
  static constexpr std::array<std::byte, 4096> kZeros{};
  return zeros_ > 0 ? transport::Bytes(kZeros).first(std::min(zeros_, kZeros.size())) : placed_;
}

void DirectReceiver::consume(std::size_t bytes) noexcept {
  if (zeros_ > 0) {
    zeros_ -= bytes;
  } else {
    placed_ = placed_.subspan(bytes);
  }
}

void DirectReceiver::release() noexcept {
  zeros_ += std::exchange(placed_, {}).size();
  if (state_ != State::kAccepted) return;
  // The signal goes first, so that the sender knows why its writes are not acknowledged.
  ring_.sendSignal(Kind::kRevocation);
  connect_.reset();
  queues_.clear();
  ring_.restartCounter(false);
  pin_.reset();
  ++generation_;
  state_ = State::kRevoked;
}

}  // namespace wigwag::detail::verbs
