#pragma once

// mux/ lets all groups use the one link to a peer. Each group opens a `Lane` to the peer for each
// kind of traffic, and posts a `Transfer` for each piece of data. The peer's `Multiplexer` cuts the
// lanes' streams (stream.h) into frames, and gives each stream credit of its own.
//
// No thread runs here. Whoever polls a lane moves the bytes of all lanes to that peer: a caller,
// the progress thread, or the mesh's thread in `drainLink`. The multiplexer's mutex is taken before
// the context's and the mesh's.

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "communicator/mux/stream.h"
#include "communicator/progress/progress.h"
#include "communicator/progress/progress_engine.h"
#include "core/mutex.h"
#include "transport/mesh/mesh.h"

namespace wigwag::detail::mux {

// Where a lane stands after a poll.
struct LaneState {
  std::size_t pendingSends = 0;
  std::size_t pendingReceives = 0;
  bool moved = false;         // since the last poll, on whichever thread
  bool cannotFinish = false;  // the link has ended too soon for a pending transfer
  bool hasEnded = false;      // nothing more will arrive: the link has ended, or cannot be made
  std::optional<TransferHeader> unexpected;
  std::exception_ptr error;

  bool isDrained() const { return pendingSends == 0 && pendingReceives == 0; }
};

// Carries the streams of all groups to one peer over one link, cut into frames. Thread-safe.
class Multiplexer {
 public:
  // `isLive` tells a stream that its owner has not opened yet from one whose group is gone.
  Multiplexer(mesh::Peer& peer, progress::ProgressEngine& engine,
              std::function<bool(std::uint64_t stream)> isLive);

  // Forgets the streams numbered from `first` to before `end`. Their transfers are not touched
  // again.
  void drop(std::uint64_t first, std::uint64_t end);

  // Those streams have failed, so nobody is going to read what they have sent.
  void abandon(std::uint64_t first, std::uint64_t end);

  // Takes in what has arrived, awaited or not, because the peer's flush waits for room. It runs no
  // reduction and waits for no other thread, so the mesh's thread may call it.
  void drainLink();

  // Ends all streams, and waits a moment for what was sent to arrive. True once it has, or at
  // `forHealthy`; or at `forFailed`, if the peer is lost or the last bytes were abandoned.
  bool tryToClose(Deadline forHealthy, Deadline forFailed) noexcept;

  // These take no lock.
  const mesh::Peer& peer() const noexcept { return peer_; }
  std::uint64_t bytesSent() const noexcept { return bytesSent_.load(std::memory_order_relaxed); }
  std::uint64_t bytesReceived() const noexcept {
    return bytesReceived_.load(std::memory_order_relaxed);
  }

 private:
  friend class Lane;

  struct Stream;
  using StreamList = std::list<Stream*>;

  struct Stream {
    OutStream out;
    InStream in;
    std::uint64_t movedWhenPolled = 0;
    StreamList* list = nullptr;  // the one of the three that holds it,
    StreamList::iterator place;  // and where
    std::uint64_t id = 0;
    // Counts of sent transfers: those that are flushed, and those that will be with `flushWrite`.
    std::uint64_t flushed = 0;
    std::uint64_t flushing = 0;
    std::uint64_t flushWrite = 0;

    std::uint64_t moved() const { return out.moved() + in.moved(); }
    bool isPending() const { return out.pending() + in.pending() > 0; }
    bool hasFrame() const;
  };

  struct FrameHeader {
    std::uint64_t stream = 0;
    std::uint32_t bytes = 0;
    std::uint32_t credit = 0;  // for the same stream in the other direction
  };

  static_assert(sizeof(FrameHeader) + sizeof(TransferHeader) == kWireHeaderBytes);

  // A frame that is part of the way across. Its stream is null if that was dropped.
  struct PartialFrame {
    FrameHeader header;
    std::size_t headerMoved = 0;
    std::size_t bytesLeft = 0;
    Stream* stream = nullptr;
  };

  Stream& open(std::uint64_t id) WIGWAG_REQUIRES(mutex_);
  // Moves `stream` to the list where it belongs. Follows every change to it.
  void relist(Stream& stream) WIGWAG_REQUIRES(mutex_);
  void pump(bool readsAll = false) WIGWAG_REQUIRES(mutex_);
  bool write() WIGWAG_REQUIRES(mutex_);
  bool beginFrame() WIGWAG_REQUIRES(mutex_);
  bool read(bool readsAll) WIGWAG_REQUIRES(mutex_);
  bool hasFlushed(std::uint64_t write) WIGWAG_REQUIRES(mutex_);
  std::size_t takeIn(transport::Bytes bytes) WIGWAG_REQUIRES(mutex_);
  void requestDrainIfDue(std::optional<Clock::time_point>& stalledSince) WIGWAG_REQUIRES(mutex_);
  bool wantsRoom() const WIGWAG_REQUIRES(mutex_);
  bool isAwaited() const WIGWAG_REQUIRES(mutex_);

  mesh::Peer& peer_;
  progress::ProgressEngine& engine_;
  std::function<bool(std::uint64_t)> isLive_;
  // The payloads of the frames that have begun. Written with the mutex held.
  std::atomic<std::uint64_t> bytesSent_{0};
  std::atomic<std::uint64_t> bytesReceived_{0};

  Mutex mutex_;
  transport::Link* link_ WIGWAG_GUARDED_BY(mutex_) = nullptr;
  bool canSend_ WIGWAG_GUARDED_BY(mutex_) = true;
  bool canReceive_ WIGWAG_GUARDED_BY(mutex_) = true;
  bool isClosing_ WIGWAG_GUARDED_BY(mutex_) = false;
  std::string whyEnded_ WIGWAG_GUARDED_BY(mutex_);
  // The stream that sent last, unless it is abandoned.
  std::optional<std::uint64_t> lastSender_ WIGWAG_GUARDED_BY(mutex_);
  int sleepers_ WIGWAG_GUARDED_BY(mutex_) = 0;
  std::map<std::uint64_t, Stream> streams_ WIGWAG_GUARDED_BY(mutex_);
  // Each stream is in one list, so that a poll costs the same however many groups there are.
  StreamList ready_ WIGWAG_GUARDED_BY(mutex_);    // with a frame to send, and served in turn
  StreamList waiting_ WIGWAG_GUARDED_BY(mutex_);  // with none, but with transfers pending
  StreamList idle_ WIGWAG_GUARDED_BY(mutex_);
  std::optional<PartialFrame> outgoing_ WIGWAG_GUARDED_BY(mutex_);
  // The rest of an outgoing frame whose stream was dropped.
  std::vector<std::byte> droppedFrameRest_ WIGWAG_GUARDED_BY(mutex_);
  PartialFrame incoming_ WIGWAG_GUARDED_BY(mutex_);
  std::vector<transport::Bytes> buffers_ WIGWAG_GUARDED_BY(mutex_);

  // Counts of writes to the link: all, those that its latest flush covers, and those flushed.
  std::uint64_t writes_ WIGWAG_GUARDED_BY(mutex_) = 0;
  std::uint64_t flushing_ WIGWAG_GUARDED_BY(mutex_) = 0;
  std::uint64_t flushed_ WIGWAG_GUARDED_BY(mutex_) = 0;
  std::optional<Clock::time_point> flushStalledSince_ WIGWAG_GUARDED_BY(mutex_);
  std::optional<Clock::time_point> writeStalledSince_ WIGWAG_GUARDED_BY(mutex_);
  Deadline nextDrainRequest_ WIGWAG_GUARDED_BY(mutex_);
};

// One group's ordered transfers to and from one peer. One thread at a time uses it.
class Lane {
 public:
  Lane(Multiplexer& multiplexer, std::uint64_t id);
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  // Cancels the pending transfers.
  ~Lane();

  void send(Transfer& transfer);
  void receive(Transfer& transfer);

  // Moves what can be moved now. Only a poll tells what came of it.
  void flush();
  LaneState poll();
  // How many of the latest sends are pending, or would be lost if this process ended now. No call
  // may succeed while one of its own is among them.
  std::size_t unflushedSends();
  // For sends that must end though the peer is in no call. If they wait for room in the link, the
  // peer is asked now and then to drain it. Call it after each poll.
  void requestRoom(const LaneState& state);
  // Frees the buffers that are not in use.
  void trim() noexcept;
  // What the link said when it broke, if anything.
  std::string whyEnded() const;

  // Adds what to sleep on. Only on the progress thread, and only with transfers pending.
  void arm(progress::SleepPlan& plan);
  void disarm() noexcept;
  // Ends the sleep when it is time to call `unflushedSends` or `requestRoom` again.
  void planFlush(progress::SleepPlan& plan) const;

 private:
  Multiplexer& multiplexer_;
  Multiplexer::Stream* stream_;
  bool isArmed_ = false;
  bool needsRoom_ = false;
};

}  // namespace wigwag::detail::mux
