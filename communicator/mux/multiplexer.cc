#include "communicator/mux/multiplexer.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace wigwag::detail::mux {
namespace {

constexpr std::uint64_t kMostCredit = std::uint64_t{1} << 31;

// A poll ends after this many reads and writes, so that its caller sees failures and other work.
constexpr int kTurnsPerPoll = 16;

}  // namespace

// Credit rides on data where it can. It is worth a frame of its own only when the peer may run out.
bool Multiplexer::Stream::hasFrame() const {
  return (out.pending() > 0 && out.credit() > 0) || in.owed() > kLaneCreditBytes / 2;
}

Multiplexer::Multiplexer(mesh::Peer& peer, progress::ProgressEngine& engine,
                         std::function<bool(std::uint64_t)> isLive)
    : peer_(peer), engine_(engine), isLive_(std::move(isLive)) {}

void Multiplexer::drop(std::uint64_t first, std::uint64_t end) {
  const MutexLock lock(mutex_);
  for (auto entry = streams_.lower_bound(first); entry != streams_.end() && entry->first < end;) {
    Stream* stream = &entry->second;
    if (outgoing_ && outgoing_->stream == stream) {
      link_->releaseSource();
      // The peer has been promised these bytes, and might use them, so they must be the true ones.
      buffers_.clear();
      stream->out.gather(buffers_, outgoing_->bytesLeft);
      for (const transport::Bytes buffer : buffers_)
        droppedFrameRest_.insert(droppedFrameRest_.end(), buffer.begin(), buffer.end());
      outgoing_->stream = nullptr;
    }
    if (incoming_.stream == stream) {
      link_->releaseTarget();
      incoming_.stream = nullptr;
    }
    stream->list->erase(stream->place);
    entry = streams_.erase(entry);
  }
}

void Multiplexer::abandon(std::uint64_t first, std::uint64_t end) {
  const MutexLock lock(mutex_);
  if (lastSender_ >= first && lastSender_ < end) lastSender_.reset();
}

// Whoever holds the lock, or has posted a reducing receive, is reading already.
void Multiplexer::drainLink() {
  if (!mutex_.tryLock()) return;
  const MutexLock lock(mutex_, std::adopt_lock);
  const auto isReducing = [](const Stream* stream) { return stream->in.isReducing(); };
  if (std::ranges::none_of(ready_, isReducing) && std::ranges::none_of(waiting_, isReducing))
    pump(/*readsAll=*/true);
}

bool Multiplexer::tryToClose(Deadline forHealthy, Deadline forFailed) noexcept {
  const MutexLock lock(mutex_);
  if (!canSend_ && !canReceive_ && !isClosing_) return true;
  canSend_ = canReceive_ = false;
  if (link_ == nullptr) return true;
  const Deadline deadline = lastSender_ && !peer_.loss() ? forHealthy : forFailed;
  const Deadline turnEnds = Clock::now() + timing::kCloseTurn;
  link_->close(std::min(deadline, turnEnds));
  isClosing_ = turnEnds < deadline && Clock::now() >= turnEnds;
  return !isClosing_;
}

Multiplexer::Stream& Multiplexer::open(std::uint64_t id) {
  if (const auto known = streams_.find(id); known != streams_.end()) return known->second;
  StreamList entry(1);  // first, so that no stream is left without one if memory runs out
  Stream& stream = streams_[id];
  stream.id = id;  // its lane reads that with no lock
  stream.list = &idle_;
  stream.place = entry.begin();
  entry.front() = &stream;
  idle_.splice(idle_.end(), entry);
  return stream;
}

void Multiplexer::relist(Stream& stream) {
  StreamList& list = stream.hasFrame() ? ready_ : stream.isPending() ? waiting_ : idle_;
  if (&list != stream.list)
    list.splice(list.end(), *std::exchange(stream.list, &list), stream.place);
}

void Multiplexer::pump(bool readsAll) {
  if (link_ == nullptr && canReceive_) {
    // Read first, since a link that came up before the loss can still be used.
    const bool isLost = peer_.loss().has_value();
    link_ = peer_.link();
    if (link_ == nullptr && isLost) canSend_ = canReceive_ = false;
  }
  if (link_ == nullptr) return;
  if (const std::optional<mesh::Loss> loss = peer_.loss();
      loss && loss->kind == mesh::Loss::Kind::kDied)
    link_->notePeerDied();
  bool moved = false;
  for (int turn = 0; turn < kTurnsPerPoll; ++turn) {
    const bool wrote = canSend_ && write();
    const bool didRead = canReceive_ && (readsAll || isAwaited()) && read(readsAll);
    if (!wrote && !didRead) break;
    moved = true;
  }
  // The progress thread may be asleep on the very bytes that this thread has just taken.
  if (moved && sleepers_ > 0) engine_.wake();
}

bool Multiplexer::beginFrame() {
  if (ready_.empty()) return false;
  Stream& stream = *ready_.front();
  ready_.splice(ready_.end(), ready_, stream.place);

  buffers_.assign(1, {});  // the header's place, so that `write` later finds room for as many
  // A frame's length also bounds what a dropped stream leaves to be copied.
  const std::size_t bytes =
      stream.out.gather(buffers_, std::min(stream.out.credit(), link_->maxFrameBytes()));
  const std::uint64_t credit = std::min(stream.in.owed(), kMostCredit);
  stream.in.markAnnounced(credit);
  relist(stream);
  if (bytes > 0) lastSender_ = stream.id;
  bytesSent_.store(bytesSent() + bytes, std::memory_order_relaxed);
  outgoing_ = {{stream.id, static_cast<std::uint32_t>(bytes), static_cast<std::uint32_t>(credit)},
               0,
               bytes,
               &stream};
  return true;
}

bool Multiplexer::write() {
  if (!outgoing_ && !beginFrame()) return false;
  PartialFrame& frame = *outgoing_;  // beginFrame set it
  const transport::Bytes header =
      std::as_bytes(std::span(&frame.header, 1)).subspan(frame.headerMoved);
  buffers_.clear();
  if (!header.empty()) buffers_.push_back(header);
  if (frame.stream != nullptr) {
    frame.stream->out.gather(buffers_, frame.bytesLeft);
  } else if (frame.bytesLeft > 0) {
    buffers_.push_back(transport::Bytes(droppedFrameRest_).last(frame.bytesLeft));
  }

  std::size_t sent = 0;
  try {
    sent = link_->send(buffers_);
  } catch (const Error& error) {
    if (whyEnded_.empty()) whyEnded_ = error.what();
    canSend_ = false;  // what the peer sent before it went can still be read
    return true;
  }
  ++writes_;
  if (sent > 0) writeStalledSince_.reset();
  const std::size_t ofHeader = std::min(sent, header.size());
  frame.headerMoved += ofHeader;
  frame.bytesLeft -= sent - ofHeader;
  if (frame.stream != nullptr) {
    frame.stream->out.markSent(sent - ofHeader);
    relist(*frame.stream);
  }
  if (frame.headerMoved == sizeof(FrameHeader) && frame.bytesLeft == 0) {
    outgoing_.reset();
    droppedFrameRest_ = std::vector<std::byte>();
  }
  return sent > 0;
}

// A peer that is in no call reads nothing, so its socket fills and holds the flush up. It is then
// asked to drain the link, which the streams' credit always lets it do.
bool Multiplexer::hasFlushed(std::uint64_t write) {
  while (canSend_ && flushed_ < write) {
    if (flushing_ == flushed_) {
      flushing_ = writes_;
      link_->beginFlush();
    }
    if (link_->isFlushed()) {
      flushed_ = flushing_;
      flushStalledSince_.reset();
      continue;
    }
    requestDrainIfDue(flushStalledSince_);
    return false;
  }
  return true;
}

void Multiplexer::requestDrainIfDue(std::optional<Clock::time_point>& stalledSince) {
  const Clock::time_point now = Clock::now();
  if (!stalledSince) {
    stalledSince = now;
  } else if (now >= nextDrainRequest_) {
    peer_.requestDrain();
  } else {
    return;
  }
  nextDrainRequest_ = now + timing::kFlushPoll.after(now - *stalledSince);
}

bool Multiplexer::read(bool readsAll) {
  PartialFrame& frame = incoming_;
  try {
    std::size_t wanted = sizeof(FrameHeader) + sizeof(TransferHeader);
    if (frame.bytesLeft > 0) wanted = frame.bytesLeft;
    if (frame.bytesLeft > 0 && frame.stream != nullptr) {
      InStream& stream = frame.stream->in;
      if (const std::span<std::byte> target = stream.directTarget(); !target.empty()) {
        const std::size_t got = link_->receive(target.first(std::min(target.size(), wanted)));
        stream.markPlaced(got);
        relist(*frame.stream);
        frame.bytesLeft -= got;
        return got > 0;
      }
      wanted = std::min(wanted, stream.wanted());
    }
    transport::Bytes arrived = link_->peek(wanted);
    const std::size_t shown = arrived.size();
    // What nobody waits for yet is better left in the link than copied aside.
    while (!arrived.empty() && (readsAll || isAwaited()))
      arrived = arrived.subspan(takeIn(arrived));
    if (shown > 0) link_->consume(shown - arrived.size());
    return shown > 0;
  } catch (const Error& error) {
    if (whyEnded_.empty()) whyEnded_ = error.what();
    canSend_ = canReceive_ = false;
    return true;
  }
}

// Takes the next part of a frame from the front of `bytes`, and returns its length.
std::size_t Multiplexer::takeIn(transport::Bytes bytes) {
  PartialFrame& frame = incoming_;
  if (frame.bytesLeft > 0) {
    std::size_t length = std::min(bytes.size(), frame.bytesLeft);
    if (frame.stream != nullptr) {
      length = std::min(length, frame.stream->in.wanted());
      frame.stream->in.accept(bytes.first(length));
      relist(*frame.stream);
    }
    frame.bytesLeft -= length;
    return length;
  }

  const std::size_t length = std::min(bytes.size(), sizeof(FrameHeader) - frame.headerMoved);
  std::memcpy(reinterpret_cast<std::byte*>(&frame.header) + frame.headerMoved, bytes.data(),
              length);
  frame.headerMoved = (frame.headerMoved + length) % sizeof(FrameHeader);
  if (frame.headerMoved == 0) {
    const std::uint64_t id = frame.header.stream;
    frame.bytesLeft = frame.header.bytes;
    bytesReceived_.store(bytesReceived() + frame.bytesLeft, std::memory_order_relaxed);
    frame.stream = streams_.contains(id) || isLive_(id) ? &open(id) : nullptr;
    if (frame.stream != nullptr) {
      frame.stream->out.addCredit(frame.header.credit);
      relist(*frame.stream);
    }
  }
  return length;
}

bool Multiplexer::wantsRoom() const { return canSend_ && (outgoing_ || !ready_.empty()); }

// A pending send reads too: it may need credit, or a peer that is itself stuck sending.
bool Multiplexer::isAwaited() const {
  return !waiting_.empty() || std::ranges::any_of(ready_, &Stream::isPending);
}

Lane::Lane(Multiplexer& multiplexer, std::uint64_t id) : multiplexer_(multiplexer) {
  const MutexLock lock(multiplexer_.mutex_);
  stream_ = &multiplexer_.open(id);
}

Lane::~Lane() {
  disarm();
  multiplexer_.drop(stream_->id, stream_->id + 1);
}

void Lane::send(Transfer& transfer) {
  const MutexLock lock(multiplexer_.mutex_);
  stream_->out.post(transfer);
  multiplexer_.relist(*stream_);
}

void Lane::receive(Transfer& transfer) {
  const MutexLock lock(multiplexer_.mutex_);
  stream_->in.post(transfer);
  multiplexer_.relist(*stream_);
}

void Lane::flush() {
  const MutexLock lock(multiplexer_.mutex_);
  multiplexer_.pump();
}

LaneState Lane::poll() {
  const MutexLock lock(multiplexer_.mutex_);
  multiplexer_.pump();
  const std::uint64_t moved = stream_->moved();
  return {stream_->out.pending(),
          stream_->in.pending(),
          std::exchange(stream_->movedWhenPolled, moved) != moved,
          (stream_->out.pending() > 0 && !multiplexer_.canSend_) ||
              (stream_->in.pending() > 0 && !multiplexer_.canReceive_),
          !multiplexer_.canReceive_,
          stream_->in.unexpected(),
          stream_->in.error()};
}

std::size_t Lane::unflushedSends() {
  const MutexLock lock(multiplexer_.mutex_);
  Multiplexer::Stream& stream = *stream_;
  while (stream.flushed < stream.out.finished()) {
    if (stream.flushing == stream.flushed) {
      stream.flushing = stream.out.finished();
      stream.flushWrite = multiplexer_.writes_;
    }
    if (!multiplexer_.hasFlushed(stream.flushWrite)) break;
    stream.flushed = stream.flushing;
  }
  return stream.out.pending() + (stream.out.finished() - stream.flushed);
}

void Lane::requestRoom(const LaneState& state) {
  needsRoom_ = false;
  if (state.pendingSends == 0) return;
  const MutexLock lock(multiplexer_.mutex_);
  needsRoom_ = multiplexer_.link_ != nullptr && multiplexer_.wantsRoom();
  if (needsRoom_) multiplexer_.requestDrainIfDue(multiplexer_.writeStalledSince_);
}

void Lane::planFlush(progress::SleepPlan& plan) const {
  const MutexLock lock(multiplexer_.mutex_);
  if (needsRoom_ || stream_->flushing != stream_->flushed)
    plan.wakeBy(multiplexer_.nextDrainRequest_);
}

void Lane::trim() noexcept {
  const MutexLock lock(multiplexer_.mutex_);
  stream_->out.trim();
  stream_->in.trim();
}

std::string Lane::whyEnded() const {
  const MutexLock lock(multiplexer_.mutex_);
  return multiplexer_.whyEnded_;
}

void Lane::arm(progress::SleepPlan& plan) {
  const MutexLock lock(multiplexer_.mutex_);
  if (stream_->moved() != stream_->movedWhenPolled) return plan.stayAwake();
  if (!multiplexer_.canReceive_ || !multiplexer_.isAwaited()) return;
  if (multiplexer_.link_ == nullptr) return;  // the mesh wakes the progress thread when it is up
  isArmed_ = true;
  ++multiplexer_.sleepers_;
  if (const std::optional<pollfd> descriptor =
          multiplexer_.link_->armForSleep(multiplexer_.wantsRoom())) {
    plan.descriptors.push_back(*descriptor);
  } else {
    plan.stayAwake();
  }
}

void Lane::disarm() noexcept {
  if (!std::exchange(isArmed_, false)) return;
  const MutexLock lock(multiplexer_.mutex_);
  multiplexer_.link_->disarm();
  // Another lane sleeps on the same link, and has just lost its wake-up.
  if (--multiplexer_.sleepers_ > 0 && !multiplexer_.engine_.isCurrentThread())
    multiplexer_.engine_.wake();
}

}  // namespace wigwag::detail::mux
