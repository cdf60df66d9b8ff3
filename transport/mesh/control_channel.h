#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "transport/connect/tcp_socket.h"
#include "transport/mesh/clock_offset.h"
#include "transport/mesh/idle_connection.h"
#include "transport/mesh/mesh_services.h"
#include "transport/mesh/outage.h"

namespace wigwag::detail::mesh {

inline constexpr std::size_t kMaxControlMessageBytes = std::size_t{1} << 20;

// The control connection to one peer, over as many sockets as it takes. The mesh's mutex guards it.
//
// Either side dials. If both have got as far as sending their request, the lower identity's
// connection is kept. Frames are kept until a heartbeat of the peer's has counted them, and are
// sent again on the next socket.
//
// It also decides whether the peer has died. Only these prove that:
// - The peer is on this host, and its Unix socket ends or its listener is gone.
// - This connection or the `IdleConnection` gets an end of file, and no dial contradicts it. A
//   living rank sends one only behind a goodbye: it resets the sockets that it gives up.
// A reset, a refused dial or silence only starts an `Outage`. Only the idle connection can also
// show that none of the peer's votes was lost.
//
// Each side says with its heartbeats whether the connections are unused, and how many heartbeats it
// has heard. A side closes them once the peer has heard that from it and said the same afterwards,
// so only a new call can be under way. The next use dials as after a break. So does a side whose
// call has crossed the close, and nothing is lost.
class ControlChannel {
 public:
  // `peer` has the latest addresses.
  ControlChannel(MeshServices& mesh, const connect::Endpoint& peer, ChannelOwner& owner);

  void want(bool isSetUp = false);
  void onNewAddresses();

  // Since it was last closed as unused.
  bool wasConnected() const { return epoch_ > 0 && !isClosedAsUnused_; }
  // It has not ended since, though it may be broken just now.
  bool isEstablished() const { return wasConnected() && !hasEnded_; }
  bool isConnected() const { return socket_ && !hasEnded_ && !saidGoodbye_; }
  // The peer may close at any time, as it has not heard of a use since it was told of none.
  bool isCloseExpected() const {
    return heartbeats_.lastUnused && heartbeats_.heardByPeer <= *heartbeats_.lastUnused;
  }
  bool hasSeenEndOfFile() const { return endOfFile_.has_value(); }
  // For a peer that has died.
  bool hasAllVotes() const;
  bool hasIdleConnection() const { return idle_.carriesVotes(); }
  bool awaitsIdleConnection() const { return idle_.isPending(); }
  // Set if this side dialled the latest socket.
  const std::optional<os::SocketAddress>& dialledAt() const { return dialledAt_; }
  PeerLiveness liveness() const;
  std::optional<std::string> whyDialFails() const;
  std::optional<std::string> describeFailingDial() const {
    return dial_ ? std::optional(dial_->describeAttempts()) : std::nullopt;
  }
  // Its kernel answers, but its heartbeats have stopped.
  bool isPeerStopped() const;
  std::uint64_t breaks() const { return breaks_; }
  // Ranks with one loopback have one kernel, and so one clock.
  std::optional<Clock::duration> clockOffset() const {
    return isRemote() ? clockOffset_.estimate() : Clock::duration();
  }

  // For a numbered frame. It connects first if need be.
  void send(connect::FrameType type, std::string_view payload = {});
  // The same for a message that is a vote.
  void sendVote(std::string_view message);
  // For the others.
  void sendIfConnected(connect::FrameType type, std::string_view payload = {});

  // Takes a connection for Purpose::kControl or kIdle, and answers its request.
  void accept(const connect::ConnectRequest& request,
              std::unique_ptr<connect::FramedSocket> connection);

  void advance(bool isTick);
  bool needsTicks() const;
  void onHeartbeat();
  bool needsHeartbeats() const { return !hasEnded_ && isTcp() && (wasConnected() || outage_); }

  // Ends it, and tells the peer why if that can be done.
  void giveUp(std::string_view why);
  // Says goodbye, as soon as the queued frames are on their way. True once nothing is left to do.
  bool leave();
  void deliverBeforeLeaving() { mustDeliver_ = acknowledged_ + unacknowledged_.size(); }
  // Whether only the network holds those frames up, so that waiting longer may help.
  bool isCutOff() const;
  void disconnect() noexcept;

 private:
  // Those of the present socket, numbered from 1.
  struct Heartbeats {
    std::uint64_t sent = 0;
    std::uint64_t heard = 0;
    std::uint64_t heardByPeer = 0;
    std::optional<std::uint64_t> unusedFrom;  // this one and all since have said "unused"
    std::optional<std::uint64_t> lastUnused;
    bool isUnusedByPeer = false;
  };

  struct EndOfFile {
    std::optional<std::uint64_t> framesUpToVote{};  // if the idle connection has told
    Clock::duration age{};  // for how long the control connection has outlasted it, in heartbeats
  };

  bool isTcp() const { return peer_.hostKey != mesh_.dialContext().self.hostKey; }
  bool isRemote() const { return peer_.networkKey != mesh_.dialContext().self.networkKey; }

  void advanceDial(bool isTick);
  void adopt(std::unique_ptr<connect::FramedSocket> connection, std::uint64_t epoch);
  void read();
  void handle(connect::Frame frame);
  void onBreak(std::string_view why);
  void beginOutage(std::string why, bool isFault);
  void noteUse();
  bool closeIfUnused();
  bool isProvedDead(bool isTick);
  void stop() noexcept;
  void end(Loss loss);

  MeshServices& mesh_;
  const connect::Endpoint& peer_;
  ChannelOwner& owner_;

  bool isWanted_ = false;
  bool isSetUp_ = false;
  std::unique_ptr<connect::Dial> dial_;
  int ticksUnanswered_ = 0;
  std::unique_ptr<connect::FramedSocket> socket_;
  std::uint64_t epoch_ = 0;  // the key of the latest socket's dial. A dial with a higher one wins.
  std::optional<os::SocketAddress> dialledAt_;
  connect::Path path_;
  bool saidGoodbye_ = false;
  bool hasEnded_ = false;

  Clock::time_point lastUse_;
  Heartbeats heartbeats_;
  ClockOffset clockOffset_;
  bool isClosedAsUnused_ = false;

  // Numbered frames.
  std::deque<std::pair<connect::FrameType, std::string>> unacknowledged_;
  std::uint64_t acknowledged_ = 0;
  std::uint64_t mustDeliver_ = 0;
  std::uint64_t received_ = 0;
  std::uint64_t nextArriving_ = 0;  // on the present socket

  Clock::duration unheardFor_{};  // counted in heartbeats
  std::optional<Outage> outage_;
  Clock::duration brokenFor_{};  // counted in ticks
  bool isFault_ = false;         // the latest break was no expected close
  std::uint64_t breaks_ = 0;
  IdleConnection idle_;
  std::optional<EndOfFile> endOfFile_;
};

}  // namespace wigwag::detail::mesh
