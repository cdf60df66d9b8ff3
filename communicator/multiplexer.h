#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "communicator/engine.h"
#include "communicator/progress.h"
#include "communicator/stream.h"
#include "transport/mesh.h"

namespace wigwag::detail {

// Where a lane stands after a poll.
struct LaneState {
  std::size_t pendingSends = 0;
  std::size_t pendingReceives = 0;
  bool moved = false;     // since the last poll, on whichever thread
  bool isBroken = false;  // a pending transfer can never finish
  bool hasEnded = false;  // nothing more will arrive: the link has ended, or cannot be made
  std::optional<MessageHeader> unexpected;
  std::exception_ptr error;

  bool isDrained() const { return pendingSends == 0 && pendingReceives == 0; }
};

// Carries the streams of all groups to one peer over one link, cut into frames. Whoever polls moves
// the bytes of all of them. Thread-safe.
class Multiplexer {
 public:
  // `isLive` tells a stream that its owner has not opened yet from one whose group is gone.
  Multiplexer(Peer& peer, Engine& engine, std::function<bool(std::uint64_t stream)> isLive);

  // Forgets the streams numbered from `first` to before `end`. Their transfers are not touched
  // again.
  void drop(std::uint64_t first, std::uint64_t end);

  // Those streams have failed, so nobody is going to read what they have sent.
  void forsake(std::uint64_t first, std::uint64_t end);

  // Ends all streams, and waits a moment for what was sent to arrive. True once it has, or at
  // `forHealthy`; or at `forFailed`, if the peer is lost or the last bytes were forsaken.
  bool tryToClose(Deadline forHealthy, Deadline forFailed) noexcept;

 private:
  friend class Lane;

  struct Stream {
    OutStream out;
    InStream in;
    std::uint64_t movedWhenPolled = 0;
    bool isActive = false;
    std::uint64_t id = 0;

    std::uint64_t moved() const { return out.moved() + in.moved(); }
    bool hasFrame() const;
  };

  struct FrameHeader {
    std::uint64_t stream = 0;
    std::uint32_t bytes = 0;
    std::uint32_t credit = 0;  // for the same stream in the other direction
  };

  // A frame that is part of the way across. Its stream is null if that was dropped.
  struct Frame {
    FrameHeader header;
    std::size_t headerMoved = 0;
    std::size_t bytesLeft = 0;
    Stream* stream = nullptr;
  };

  // All of these need mutex_ held.
  Stream& open(std::uint64_t id);
  void activate(Stream& stream);
  void pump();
  bool write();
  bool beginFrame();
  bool read();
  std::size_t takeIn(Bytes bytes);
  bool wantsRoom() const;
  bool isAwaited() const;

  Peer& peer_;
  Engine& engine_;
  std::function<bool(std::uint64_t)> isLive_;

  std::mutex mutex_;
  Link* link_ = nullptr;
  bool canSend_ = true;
  bool canReceive_ = true;
  bool isClosing_ = false;
  std::string whyEnded_;
  std::optional<std::uint64_t> lastSender_;  // the stream, unless it is forsaken
  int sleepers_ = 0;
  std::map<std::uint64_t, Stream> streams_;
  std::vector<Stream*> active_;  // those with transfers pending or credit to give, served in turn
  std::optional<Frame> outgoing_;
  std::vector<std::byte> orphan_;  // the rest of an outgoing frame whose stream was dropped
  Frame incoming_;
  std::vector<Bytes> pieces_;
};

// One group's ordered messages to and from one peer. One thread at a time uses it.
class Lane {
 public:
  Lane(Multiplexer& multiplexer, std::uint64_t id);
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  // Calls off the pending transfers.
  ~Lane();

  void send(Transfer& transfer);
  void receive(Transfer& transfer);

  // Moves what can be moved now. Only a poll tells what came of it.
  void flush();
  LaneState poll();
  // What the link said when it broke, if anything.
  std::string whyEnded() const;

  // Adds what to sleep on. Only on the progress thread, and only with transfers pending.
  void arm(SleepPlan& plan);
  void disarm() noexcept;

 private:
  Multiplexer& multiplexer_;
  Multiplexer::Stream* stream_;
  bool isArmed_ = false;
};

}  // namespace wigwag::detail
