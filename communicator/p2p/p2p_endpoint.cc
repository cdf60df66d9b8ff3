#include "communicator/p2p/p2p_endpoint.h"

#include <wigwag/error.h>

#include <utility>

namespace wigwag::detail::p2p {

using enum P2pHeader::Kind;

P2pEndpoint::P2pEndpoint(int peer, std::unique_ptr<mux::Lane> headers,
                         std::unique_ptr<mux::Lane> payloads, std::unique_ptr<MessageReader> reader)
    : peer_(peer),
      reader_(std::move(reader)),
      headers_(std::move(headers)),
      payloads_(std::move(payloads)) {
  expect(&arrivedHeader_, sizeof(P2pHeader));
}

void P2pEndpoint::send(P2pRequestPtr request) {
  const std::size_t bytes = request->outgoing.bytes();
  P2pHeader::Kind kind = canBeEager(bytes, creditInUse_) ? kEager : kRequestToSend;
  if (reader_ && !isSmall(bytes) && !request->array) {
    kind = kOffer;
    request->offer = MessageOffer::make(reader_->self(), request->sentBytes());
  }
  announce(kind, messagesSent_++, std::move(request));
  ++requestCount_;
}

void P2pEndpoint::announce(P2pHeader::Kind kind, std::uint64_t number, P2pRequestPtr request) {
  const std::size_t bytes = request->outgoing.bytes();
  sendHeader(request->header(kind, number));
  if (kind == kOffer) {
    mux::Transfer& transfer = outgoingHeaders_.emplace_back().transfer;
    transfer.header.bytes = sizeof(MessageOffer);
    transfer.source = reinterpret_cast<const std::byte*>(&request->offer);
    headers_->send(transfer);
  } else if (kind != kRequestToSend) {
    creditInUse_ += creditFor(bytes);
    return sendPayload(*headers_, outgoingHeaders_, std::move(request));
  }
  if (isSmall(bytes)) awaitingCredit_.insert(number);
  awaitingClear_.emplace(number, std::move(request));
}

// A kClearToSend may cross with the kDeferredEager that it asks for, and is then ignored.
void P2pEndpoint::sendWaitingPayload(std::uint64_t number, Events& events) {
  if (number >= messagesSent_) throw Error("a peer asked for a message that was never announced");
  const auto waiting = awaitingClear_.find(number);
  if (waiting == awaitingClear_.end()) return;
  if (awaitingCredit_.erase(number) > 0) {
    announce(kDeferredEager, number, waiting->second);
    ++events.deferredSent;
  } else {
    sendPayload(*payloads_, outgoingPayloads_, waiting->second);
  }
  awaitingClear_.erase(waiting);
}

void P2pEndpoint::fetch(const UnexpectedMessage& message, P2pRequestPtr receive) {
  ++requestCount_;
  if (reader_ && message.kind == kOffer && reader_->accept(message, receive)) return;
  askForPayload(message.number, message.bytes, std::move(receive));
}

// The sender answers each kClearToSend in order, so payloads come in the order that they are asked
// for.
void P2pEndpoint::askForPayload(std::uint64_t number, std::size_t bytes, P2pRequestPtr receive) {
  if (isSmall(bytes)) {
    awaitingDeferred_.emplace(number, std::move(receive));
  } else {
    PendingTransfer& pending = incomingPayloads_.emplace_back();
    pending.transfer.header.bytes = bytes;
    pending.transfer.target = receive->target();
    pending.request = std::move(receive);
    payloads_->receive(pending.transfer);
  }
  sendHeader({.kind = kClearToSend, .number = number});
}

void P2pEndpoint::readOfferedSlice(Events& events) {
  const MessageReader::Read& read = reader_->current();
  if (reader_->readSlice()) {
    sendHeader({.kind = kRead, .bytes = read.bytesRead, .number = read.number});
  } else {
    askForPayload(read.number, read.bytes, read.receive);
    reader_->dropCurrent();
  }
  events.moved = events.hasPayloadMoved = true;
  lastMoved_ = Clock::now();
}

// The send ends only when its last confirmation is flushed, so the receive cannot lack that.
void P2pEndpoint::confirmRead(const P2pHeader& read, Events& events) {
  const auto waiting = awaitingClear_.find(read.number);
  if (waiting == awaitingClear_.end() || waiting->second->offer.address == 0)
    throw Error("a peer has read a message that was not on offer");
  const P2pRequestPtr send = waiting->second;
  send->offer.prepareToConfirm(send->sentBytes(), read.bytes);
  const bool isLast = read.bytes == send->outgoing.bytes();
  sendHeader({.kind = kConfirm, .bytes = read.bytes, .number = read.number},
             isLast ? send : nullptr);
  if (isLast) awaitingClear_.erase(waiting);
  events.hasPayloadMoved = true;
}

void P2pEndpoint::takeConfirmation(const P2pHeader& confirmation, Events& events) {
  if (!reader_) throw Error("a peer on another host confirmed a read");
  events.finished.reserve(events.finished.size() + 1);  // so that no request is lost on the way
  if (P2pRequestPtr receive = reader_->confirm(confirmation.number, confirmation.bytes)) {
    events.finished.push_back(std::move(receive));
    --requestCount_;
  }
}

P2pRequestPtr P2pEndpoint::takeReceiveOf(const UnexpectedMessage& deferred) {
  auto receive = awaitingDeferred_.extract(deferred.number);
  if (!receive) return nullptr;
  --requestCount_;
  return std::move(receive.mapped());
}

void P2pEndpoint::returnCredit(const UnexpectedMessage& message) {
  creditToReturn_ += creditFor(message.bytes);
  if (creditToReturn_ < kEagerCredit / 8) return;
  sendHeader({.kind = kCredit, .bytes = std::exchange(creditToReturn_, 0)});
  headers_->flush();  // this may have been the last request, after which nobody polls
}

void P2pEndpoint::sendHeader(const P2pHeader& header, P2pRequestPtr request) {
  PendingTransfer& pending = outgoingHeaders_.emplace_back();
  pending.request = std::move(request);
  pending.header = header;
  pending.transfer.header.bytes = sizeof header;
  pending.transfer.source = reinterpret_cast<const std::byte*>(&pending.header);
  headers_->send(pending.transfer);
}

void P2pEndpoint::sendPayload(mux::Lane& lane, std::deque<PendingTransfer>& transfers,
                              P2pRequestPtr request) {
  PendingTransfer& pending = transfers.emplace_back();
  pending.transfer.header.bytes = request->outgoing.bytes();
  pending.transfer.source = request->source();
  pending.request = std::move(request);
  lane.send(pending.transfer);
}

void P2pEndpoint::expect(void* target, std::size_t bytes) {
  arrival_.header.bytes = bytes;
  arrival_.target = static_cast<std::byte*>(target);
  headers_->receive(arrival_);
}

void P2pEndpoint::poll(Events& events) {
  constexpr int kArrivalsPerPoll = 64;
  if (reader_ && reader_->canRead()) readOfferedSlice(events);
  mux::LaneState state = pollLane(*headers_, events);
  for (int arrivals = 0; state.pendingReceives == 0 && arrivals < kArrivalsPerPoll; ++arrivals) {
    takeArrival(events);
    // Its kClearToSend must not queue behind a payload that the next header sets off.
    if (!events.arrived.empty() && !events.arrived.back().hasPayload()) break;
    state = pollLane(*headers_, events);
  }
  if (!outgoingHeaders_.empty()) retire(outgoingHeaders_, headers_->unflushedSends(), events);
  headers_->requestRoom(state);
  isFlushingHeaders_ = outgoingHeaders_.size() > state.pendingSends;
  cannotFinish_ = state.hasEnded && state.pendingReceives > 0;

  if (!hasLargePayloads()) return;
  state = pollLane(*payloads_, events);
  retire(outgoingPayloads_, payloads_->unflushedSends(), events);
  retire(incomingPayloads_, state.pendingReceives, events);
  if (!reader_) return;
  for (const P2pRequestPtr& request : events.finished) reader_->noteEnd(*request);
}

mux::LaneState P2pEndpoint::pollLane(mux::Lane& lane, Events& events) {
  mux::LaneState state = lane.poll();
  if (state.error) std::rethrow_exception(state.error);
  if (state.unexpected) throw Error("a peer's stream of messages is corrupt");
  events.moved = events.moved || state.moved;
  if (state.moved && &lane == payloads_.get()) {
    lastMoved_ = Clock::now();
    events.hasPayloadMoved = true;
  }
  return state;
}

void P2pEndpoint::takeArrival(Events& events) {
  const P2pHeader& header = arrivedHeader_;
  events.moved = true;
  lastMoved_ = Clock::now();
  if (arriving_) {
    events.arrived.push_back(*std::exchange(arriving_, std::nullopt));
    ++messagesReceived_;
  } else if (header.kind == kCredit) {
    creditInUse_ -= header.bytes;
    while (!awaitingCredit_.empty() &&
           canBeEager(awaitingClear_.at(*awaitingCredit_.begin())->outgoing.bytes(), creditInUse_))
      sendWaitingPayload(*awaitingCredit_.begin(), events);
  } else if (header.kind == kClearToSend) {
    sendWaitingPayload(header.number, events);
  } else if (header.kind == kRead) {
    confirmRead(header, events);
  } else if (header.kind == kConfirm) {
    takeConfirmation(header, events);
  } else if (header.elementSize == 0 || (header.hasPayload() && !isSmall(header.bytes))) {
    throw Error("a peer announced a message that cannot be");
  } else if (header.hasPayload() || header.kind == kOffer) {
    arriving_ = {header, peer_, std::vector<std::byte>(header.attachedBytes())};
    return expect(arriving_->payload.data(), header.attachedBytes());
  } else {
    events.arrived.push_back({header, peer_});
    ++messagesReceived_;
  }
  expect(&arrivedHeader_, sizeof(P2pHeader));
}

void P2pEndpoint::retire(std::deque<PendingTransfer>& transfers, std::size_t left, Events& events) {
  for (; transfers.size() > left; transfers.pop_front()) {
    if (!transfers.front().request) continue;
    events.finished.push_back(std::move(transfers.front().request));
    --requestCount_;
  }
}

void P2pEndpoint::arm(progress::SleepPlan& plan) {
  if (reader_ && reader_->canRead()) plan.stayAwake();
  headers_->arm(plan);
  headers_->planFlush(plan);
  payloads_->planFlush(plan);
  if (hasLargePayloads()) payloads_->arm(plan);
}

void P2pEndpoint::disarm() noexcept {
  headers_->disarm();
  payloads_->disarm();
}

std::vector<P2pRequestPtr> P2pEndpoint::requests() const {
  std::vector<P2pRequestPtr> all;
  for (const auto* transfers : {&outgoingHeaders_, &outgoingPayloads_, &incomingPayloads_}) {
    for (const PendingTransfer& pending : *transfers) {
      if (pending.request) all.push_back(pending.request);
    }
  }
  for (const auto* numbered : {&awaitingClear_, &awaitingDeferred_}) {
    for (const auto& [number, request] : *numbered) all.push_back(request);
  }
  if (reader_) reader_->appendRequests(all);
  return all;
}

P2pRequestPtr P2pEndpoint::anyRequest() const {
  for (const auto* numbered : {&awaitingClear_, &awaitingDeferred_}) {
    if (!numbered->empty()) return numbered->begin()->second;
  }
  for (const auto* transfers : {&outgoingPayloads_, &incomingPayloads_, &outgoingHeaders_}) {
    for (const PendingTransfer& pending : *transfers) {
      if (pending.request) return pending.request;
    }
  }
  return reader_ ? reader_->anyRequest() : nullptr;
}

}  // namespace wigwag::detail::p2p
