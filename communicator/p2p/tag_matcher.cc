#include "communicator/p2p/tag_matcher.h"

#include <fmt/core.h>
#include <wigwag/call_label.h>
#include <wigwag/communicator.h>
#include <wigwag/error.h>

#include <algorithm>
#include <numeric>
#include <utility>

#include "communicator/call/call.h"
#include "core/call_labels.h"
#include "core/names.h"

namespace wigwag::detail::p2p {
namespace {

// "100 int32", or "8 opaque (type label 3)".
std::string describe(MessageShape shape) {
  if (shape.typeLabel == kGpuHeaderLabel.type) return "a large GPU message";
  if (shape.typeLabel == kGpuCallLabel.type)
    return fmt::format("a GPU array of {}", nameOf(shape.type));
  const std::string text = fmt::format("{} {}", shape.count, nameOf(shape.type));
  return shape.typeLabel == 0 ? text : fmt::format("{} (type label {})", text, shape.typeLabel);
}

}  // namespace

fault::Failure messageMismatch(const setup::Roster& roster, int source, std::int64_t tag,
                               MessageShape sent, MessageShape expected, bool isShort) {
  return {fault::Failure::Kind::kMismatch,
          {source},
          fmt::format("{} sent {} with tag {}, but the receive on rank {} {} {}",
                      roster.identify({source}), describe(sent), tag, roster.globalRank(),
                      isShort ? "expects" : "has room for", describe(expected))};
}

TagMatcher::TagMatcher(communicator::Context& context, std::shared_ptr<fault::GroupHealth> health,
                       const Options& options, os::CacheSizes caches)
    : progress::Pollable(context.engine(), std::move(health), options.interruptCheck,
                         CallbackOrder::kAny),
      context_(context),
      exactReceives_(options.exactReceives),
      sharesMemory_(options.transport == Transport::kAuto || options.transport == Transport::kShm),
      readerSettings_{options.processVmReadv, caches.thirdShare} {}

void TagMatcher::checkPeer(std::string_view where, int peer) const {
  const setup::Roster& roster = health().roster();
  if (peer >= 0 && peer < roster.size()) return;
  throw ArgumentError(fmt::format("{} on {}: the peer is {}, but must be from 0 to {}", where,
                                  roster.describeSelf(), peer, roster.size() - 1));
}

std::shared_ptr<progress::Completion> TagMatcher::send(ConstBuffer data, int destination, Tag tag,
                                                       const StridedArray* array) {
  call::checkBuffer("send", health().roster().globalRank(), "buffer", data);
  checkPeer("send", destination);
  auto request = std::make_shared<P2pRequest>(weak_from_this());
  request->tag = tag;
  request->outgoing = data;
  request->peers = {destination};
  request->isSend = true;
  return post(std::move(request), array);
}

std::shared_ptr<progress::Completion> TagMatcher::receive(Buffer data, std::span<const int> sources,
                                                          Tag tag, const StridedArray* array) {
  const setup::Roster& roster = health().roster();
  call::checkBuffer("receive", roster.globalRank(), "buffer", data);
  if (sources.empty()) {
    throw ArgumentError(
        fmt::format("receive on {}: the list of sources is empty", roster.describeSelf()));
  }
  auto request = std::make_shared<P2pRequest>(weak_from_this());
  request->tag = tag;
  request->incoming = data;
  std::vector<int>& peers = request->peers;
  if (sources.size() == 1 && sources[0] == kAnySource) {
    request->takesAnySource = true;
    peers.resize(roster.members.size());
    std::iota(peers.begin(), peers.end(), 0);
  } else {
    for (const int source : sources) checkPeer("receive", source);
    peers.assign(sources.begin(), sources.end());
    std::ranges::sort(peers);
    peers.erase(std::unique(peers.begin(), peers.end()), peers.end());
  }
  return post(std::move(request), array);
}

P2pRequestPtr TagMatcher::post(P2pRequestPtr request, const StridedArray* array) {
  health().check(request->name());
  if (!request->tag.isSetUp()) request->typeLabel = CallLabel::current().type;
  if (array != nullptr && !array->isContiguous())
    request->array = std::make_unique<StridedArray>(*array);
  const MutexLock lock(mutex_);
  posted_.push_back(request);
  if (open_++ == 0 && !hasEndedCalls()) allowLazyHandOver();
  return request;
}

// No peer waits for a small receive, since its message is eager. A small send ends on this thread,
// unless it has to wait for credit or for its link.
Request TagMatcher::start(std::shared_ptr<progress::Completion> completion) {
  auto& request = static_cast<P2pRequest&>(*completion);
  const bool mayWait = request.isSend
                           ? P2pEndpoint::isSmall(request.outgoing.bytes()) && tryToFinish(request)
                           : P2pEndpoint::isSmall(request.incoming.bytes());
  mayWait ? handOverLazily() : handOver();
  return Request(std::move(completion));
}

fault::BlockedCallers::Wait TagMatcher::describeWait(const progress::Completion& call) const {
  using enum status::MessageWait::Kind;
  const auto& request = static_cast<const P2pRequest&>(call);
  return {request.tag.isSetUp()  ? kFormingGroup
          : request.servesSend() ? kSend
                                 : kReceive,
          request.peers.size() == 1 ? std::optional(request.peers[0]) : std::nullopt};
}

progress::Progress TagMatcher::advance() {
  if (open_ == 0) return progress::Progress::kDone;
  const bool hadFailed = health().hasFailed();
  events_.moved = false;
  try {
    admitPosted();
    pollPeers();
    if (!events_.moved) checkStalls();
  } catch (...) {
    health().abort(std::current_exception());
  }
  // What could be finished with the bytes that were already here has been.
  if (hadFailed) failAll();
  return events_.moved ? progress::Progress::kMoved : progress::Progress::kStalled;
}

void TagMatcher::admitPosted() {
  if (admitting_.empty()) {
    const MutexLock lock(mutex_);
    admitting_.swap(posted_);
  }
  // If one throws, failAll still finds it and the rest.
  for (P2pRequestPtr& request : admitting_) {
    if (request) admit(request);
    request = nullptr;
  }
  admitting_.clear();
}

void TagMatcher::pollPeers() {
  for (auto& [peer, entry] : peers_) {
    if (!entry.isBusy()) continue;
    entry.endpoint->poll(events_);
    if (std::exchange(events_.hasPayloadMoved, false))
      health().blockedCallers().notePayloadMoved(peer, entry.endpoint->lastMoved());
    for (; events_.deferredSent > 0; --events_.deferredSent) health().countMessageTo(peer);
    for (const P2pRequestPtr& request : events_.finished) end(request);
    events_.finished.clear();
    for (UnexpectedMessage& message : std::exchange(events_.arrived, {})) match(std::move(message));
    if (health().hasFault() || entry.endpoint->cannotFinish()) checkIfGone(peer, entry);
  }
  failUnmatchableReceives();
}

void TagMatcher::admit(const P2pRequestPtr& request) {
  if (request->isSend) {
    const int peer = request->peers[0];
    if (peer == rank()) return sendToSelf(request);
    PeerEntry& entry = entryOf(peer);
    if (health().hasFault() && health().departureOf(peer)) return endForLackOf({peer}, request);
    entry.endpoint->send(request);
    return health().countMessageTo(peer);
  }

  if (UnexpectedMessage* message = unexpected_.find(*request)) {
    deliver(*message, request);
    return unexpected_.remove(*message);
  }
  for (const int peer : request->peers) ++entryOf(peer).receivers;
  receives_.add(request);
  if (health().hasFault()) noteIfUnmatchable(request);
}

void TagMatcher::sendToSelf(const P2pRequestPtr& send) {
  const std::size_t bytes = send->outgoing.bytes();
  UnexpectedMessage message{send->header(P2pHeader::Kind::kRequestToSend, messagesToSelf_++),
                            rank()};
  if (P2pEndpoint::canBeEager(bytes, creditInUseForSelf_)) {
    message.kind = P2pHeader::Kind::kEager;
    message.payload.resize(bytes);
    call::copyAt(message.payload.data(), send->source(), bytes);
    creditInUseForSelf_ += P2pEndpoint::creditFor(bytes);
    end(send);
  } else {
    sendsToSelf_.emplace(message.number, send);
  }
  match(std::move(message));
}

void TagMatcher::matchDeferred(UnexpectedMessage message) {
  if (const auto request = peers_[message.source].endpoint->takeReceiveOf(message))
    return deliver(message, request);
  if (!unexpected_.replace(std::move(message)))
    throw Error("a peer sent a message that it never announced");
}

void TagMatcher::match(UnexpectedMessage message) {
  if (message.kind == P2pHeader::Kind::kDeferredEager) return matchDeferred(std::move(message));
  const P2pRequestPtr receive = receives_.find(message);
  if (!receive) return unexpected_.add(std::move(message));
  deliver(message, receive);
  unpost(*receive);
}

void TagMatcher::deliver(UnexpectedMessage& message, const P2pRequestPtr& receive) {
  const setup::Roster& roster = health().roster();
  const Buffer buffer = receive->incoming;
  const std::size_t count = message.bytes / message.elementSize;
  const bool mustFit =
      message.space == TagSpace::kUser ? exactReceives_ : message.space != TagSpace::kSetUp;
  const bool isShort = mustFit && message.bytes < buffer.bytes();
  const bool isSameType = message.type == buffer.type() &&
                          message.typeLabel == receive->typeLabel &&
                          message.elementSize == buffer.elementSize();
  if (message.bytes > buffer.bytes() || isShort || (count > 0 && !isSameType)) {
    health().fail(messageMismatch(roster, message.source, message.tag,
                                  {count, message.type, message.typeLabel},
                                  {buffer.count(), buffer.type(), receive->typeLabel}, isShort));
    return endInGroupsError(receive);
  }

  receive->match = {message.source, count};
  PeerEntry& entry = entryOf(message.source);
  if (message.hasPayload()) {
    call::copyAt(receive->target(), message.payload.data(), message.bytes);
    if (message.source == roster.rank) creditInUseForSelf_ -= P2pEndpoint::creditFor(message.bytes);
    if (entry.endpoint) entry.endpoint->returnCredit(message);
  } else if (message.source == roster.rank) {
    const P2pRequestPtr sender = std::move(sendsToSelf_.extract(message.number).mapped());
    if (receive->array || sender->array) {
      call::copyStrided(receive->target(), sender->source(), message.bytes);
    } else if (message.bytes > 0) {
      std::memmove(buffer.data(), sender->outgoing.data(), message.bytes);
    }
    end(sender);
  } else if (entry.isGone) {
    return endForLackOf({message.source}, receive);
  } else {
    events_.moved = true;
    return entry.endpoint->fetch(message, receive);
  }
  end(receive);
}

P2pRequestPtr TagMatcher::unpost(const P2pRequest& receive) {
  P2pRequestPtr request = receives_.remove(receive);
  if (!request) return nullptr;
  for (const int peer : request->peers) --peers_[peer].receivers;
  return request;
}

TagMatcher::PeerEntry& TagMatcher::entryOf(int peer) {
  const setup::Roster& roster = health().roster();
  PeerEntry& entry = peers_[peer];
  if (entry.endpoint || entry.isGone || peer == roster.rank) return entry;
  std::unique_ptr<MessageReader> reader;
  if (sharesMemory_ && roster.member(peer).hostKey == roster.member(roster.rank).hostKey) {
    reader = std::make_unique<MessageReader>(context_.peerMappings(), roster.member(peer).id,
                                             readerSettings_);
  }
  entry.endpoint = std::make_unique<P2pEndpoint>(
      peer, context_.openLane(roster, peer, setup::LaneKind::kNotes),
      context_.openLane(roster, peer, setup::LaneKind::kPayloads), std::move(reader));
  health().watch(peer);
  return entry;
}

void TagMatcher::arm(progress::SleepPlan& plan) {
  if (open_ == 0) return;
  isArmed_ = true;
  try {
    checkStalls();
    plan.wakeBy(timeouts().nextCheck());
    for (auto& [peer, entry] : peers_) {
      if (entry.isBusy()) entry.endpoint->arm(plan);
    }
  } catch (...) {
    health().abort(std::current_exception());
  }
  if (health().hasFailed()) plan.stayAwake();
}

void TagMatcher::disarm() {
  if (!std::exchange(isArmed_, false)) return;
  for (auto& [peer, entry] : peers_) {
    if (entry.endpoint) entry.endpoint->disarm();
  }
}

std::vector<P2pRequestPtr> TagMatcher::admittedRequests() {
  std::vector<P2pRequestPtr> all = receives_.all();
  for (const auto& [number, request] : sendsToSelf_) all.push_back(request);
  for (const auto& [peer, entry] : peers_) {
    if (entry.endpoint) std::ranges::move(entry.endpoint->requests(), std::back_inserter(all));
  }
  countVisits(all.size());
  return all;
}

void TagMatcher::end(const P2pRequestPtr& request, std::exception_ptr error,
                     fault::ReportedFlag reported) {
  if (request->hasEnded) return;
  if (!error && !request->tag.isSetUp() && request->tag.space != TagSpace::kGpuReply) {
    const bool isSend = request->isSend;
    health().activity().addMessage(
        {.begin = request->postedAt,
         .end = {},
         .count = isSend ? request->outgoing.count() : request->match.count,
         .peer = isSend ? request->peers[0] : request->match.source,
         .kind = isSend ? status::CallRecord::Kind::kSend : status::CallRecord::Kind::kReceive,
         .type = isSend ? request->outgoing.type() : request->incoming.type()});
  }
  endCall(request, {std::move(error), std::move(reported), request->match});
  request->hasEnded = true;
  events_.moved = true;
  --open_;
}

void TagMatcher::withdraw(const progress::Completion& call) {
  {
    const MutexLock lock(driver_);
    disarm();
    advance();  // admits what was posted
    withdrawReceive(static_cast<const P2pRequest&>(call));
  }
  handOver();
  finishEndedCalls();
}

void TagMatcher::withdrawReceive(const P2pRequest& receive) {
  const P2pRequestPtr request = unpost(receive);
  if (!request) return;
  end(request, std::make_exception_ptr(
                   Error(fmt::format("receive on {}: it was withdrawn before a message came",
                                     health().roster().describeSelf()))));
}

std::shared_ptr<progress::Completion> TagMatcher::nextToDrain() {
  disarm();
  advance();
  for (const P2pRequestPtr& receive : receives_.all()) withdrawReceive(*receive);
  // With its receives gone, nothing can take this rank's messages to itself.
  for (const auto& [number, send] : std::exchange(sendsToSelf_, {})) {
    unexpected_.remove({send->header(P2pHeader::Kind::kRequestToSend, number), rank()});
    endInOwnError(send, std::make_exception_ptr(
                            Error("send: this rank left before it received its own message")));
  }
  if (health().hasFailed()) failAll();
  for (const auto& [peer, entry] : peers_) {
    if (P2pRequestPtr left = entry.endpoint ? entry.endpoint->anyRequest() : nullptr) return left;
  }
  return nullptr;
}

void TagMatcher::close() noexcept {
  const MutexLock lock(driver_);
  peers_.clear();
}

}  // namespace wigwag::detail::p2p
