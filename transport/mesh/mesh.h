#pragma once

// A `Mesh` is one rank's connections to all other ranks, whatever groups they are in. For each
// `Peer` it keeps a control connection, for short messages (control_channel.h), and a data link,
// which a provider makes (data_channel.h). Both are made on first use, and made again if they
// break, with nothing lost. A third stays idle, so that its end can show a death and whether a vote
// was lost (idle_connection.h). Between hosts, all are closed while unused, unless one side holds
// them. A peer is lost only when it has left, has provably died or has been out of reach for
// Options::linkTimeout, or when this rank has no descriptors or memory left for it.
//
// The mesh has one thread, "wigwag-mesh", which accepts, dials, sends heartbeats and calls the
// `MeshObserver`. One mutex guards the mesh, its peers and their connectors.

#include <wigwag/options.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "core/clock.h"
#include "core/os/file_descriptor.h"
#include "transport/provider.h"
#include "transport/resume/rate_meter.h"

namespace wigwag::detail::mesh {

// Why a peer is out of reach for good.
struct Loss {
  enum class Kind : std::uint8_t {
    kClosed,       // its mesh shut down and said so
    kDied,         // its process has ended with no goodbye
    kUnreachable,  // no address answered, or a connection stayed broken
    kNoResources,  // no fault of the peer's: this rank ran out of descriptors or memory
  };
  Kind kind = Kind::kDied;
  // For kUnreachable, each address tried and why it failed. For kNoResources, the limit.
  std::string detail{};
  // With kUnreachable: it was on this host and no longer listens, so it has either died or closed.
  bool gone = false;
  // This rank has seen the peer's connections end, and has all that it gave to Peer::sendVote.
  bool isWitnessed = false;
  // False if it could not be reached on first use, or after an unused time. It may have left.
  bool wasConnected = true;
};

// Whether the peer's process has certainly ended, or shut its mesh down.
inline bool provesGone(const Loss& loss) {
  return loss.kind == Loss::Kind::kDied || loss.kind == Loss::Kind::kClosed || loss.gone;
}

// What can be told from outside about a peer that does not answer.
enum class PeerLiveness : std::uint8_t {
  kUnknown,      // no control connection is there or being dialled
  kFrozen,       // its kernel takes our bytes, but its process does not run
  kUnreachable,  // not even its kernel answers
};

// What has gone wrong between two ranks, and has been mended.
struct FaultCounts {
  std::uint64_t controlBreaks = 0;
  std::uint64_t linkBreaks = 0;  // a damaged frame is one too
  std::uint64_t resentBytes = 0;
};

// Another rank's mesh, shared by all the groups that the two ranks are in. It lives until its mesh
// ends or forgets it. Thread-safe, and nothing here blocks or calls the observer.
class Peer {
 public:
  virtual ~Peer() = default;

  // The identity in it never changes.
  virtual const connect::Endpoint& endpoint() const = 0;

  // Starts the control connection unless it is there. Either side may ask, or both at once. It is
  // for set-up, and so gives up sooner than the calls below, which wait out an outage.
  virtual void connectControl() = 0;
  // Its connections stay open while the result exists, so that its end is seen. That may outlive
  // it.
  virtual std::shared_ptr<const void> hold() = 0;
  // Also while it is being made again after a break.
  virtual bool isControlConnected() const = 0;
  // Its idle connection is up on both sides, so that its death would be proved, and this rank
  // would know whether it has all of its votes (Loss::isWitnessed).
  virtual bool hasIdleConnection() const = 0;
  // This side is making that, and has not yet succeeded or failed. It begins with the control
  // connection, and the observer gets `onConnected` at its end.
  virtual bool awaitsIdleConnection() const = 0;

  // Queues a message of at most 1 MiB, connecting first if need be. Messages arrive whole and in
  // order, and before the loss that follows them. Those to a lost peer are dropped.
  virtual void sendControl(std::string_view message) = 0;
  // The same, and if this rank dies before the message arrives, the peer is no witness of that.
  // Only for rare messages: a stopped peer that is then killed can no longer be proved dead.
  virtual void sendVote(std::string_view message) = 0;

  // Has Mesh::shutDown wait out an outage for the messages that are queued now.
  virtual void deliverBeforeLeaving() = 0;

  // Null until the data link is up. The first call on either side makes it, with no help from the
  // other side's callers. There is one link for a pair; the peer owns it, and it outlives a loss.
  virtual transport::Link* link() = 0;
  // Has the peer's observer get `onDrainRequest`, unless that is lost on the way.
  virtual void requestDrain() = 0;

  // Another rank has seen it die. With no control connection, nothing of it can be on its way, so
  // it is lost at once. A connection that is there ends by itself, after all that it carries.
  virtual void noteDeath() = 0;

  virtual std::optional<Loss> loss() const = 0;
  virtual PeerLiveness liveness() const = 0;
  // Why the control connection is not made yet, unless the peer is merely slow to answer.
  virtual std::optional<std::string> whyDialFails() const = 0;
  // What broke the data link, while it is being made again.
  virtual std::optional<std::string> whyLinkIsDown() const = 0;
  virtual FaultCounts faultCounts() const = 0;
  // The provider of the latest data link. Empty before the first.
  virtual std::string_view transportName() const = 0;
  virtual resume::ReceiveRate receiveRate() const = 0;
  // How far its `Clock` is ahead. Between hosts that is known a second after connecting.
  virtual std::optional<Clock::duration> clockOffset() const = 0;
};

// Called on the mesh's thread, with none of its locks held. An exception drops that one event.
class MeshObserver {
 public:
  virtual ~MeshObserver() = default;

  // Messages may come from a peer that `Mesh::peer` has not been asked for yet.
  virtual void onMessage(Peer& from, std::string_view message) = 0;
  // The peer cannot go on until its link is read, whether or not anything waits for those bytes.
  virtual void onDrainRequest(Peer& from) = 0;
  virtual void onLoss(Peer& peer, const Loss& loss) = 0;
  // A control connection or a data link has come up, or whoever sleeps on that link must wake.
  virtual void onConnected(Peer& peer) = 0;
  // A program of this user and host waits for `Mesh::answerStatusRequest`.
  virtual void onStatusRequest(std::uint64_t /*client*/, std::string_view /*request*/) {}
  // Called after every batch of events, and at the time that it last returned.
  virtual Deadline onTick(Clock::time_point now) = 0;
};

// One rank's listeners and connections, and the thread that accepts, dials and keeps heartbeats.
class Mesh {
 public:
  // Listens on nothing that another network namespace can reach, until `admit` says so. `budget`
  // must outlive the mesh.
  Mesh(const Options& options, MeshObserver& observer, transport::Providers providers,
       MemoryBudget& budget);
  Mesh(const Mesh&) = delete;
  Mesh& operator=(const Mesh&) = delete;
  ~Mesh();

  connect::Endpoint self() const;

  // Opens the listeners that `members` need in order to reach this rank, which may add addresses to
  // `self()`. Throws SetupError if the forced transport cannot join this rank to all of them.
  void admit(std::span<const connect::Endpoint> members);

  // The peer with this identity. Learns any new addresses, and connects nothing.
  Peer& peer(const connect::Endpoint& endpoint);

  // Null if there is none. Only for the observer, since the peer may be forgotten afterwards.
  Peer* findPeer(std::uint64_t id) const;

  // Destroys the peers that are lost or were never connected, of those that `release` gives up.
  // One that was lost stays lost, if it comes back. Only the observer's `onTick` may call it. False
  // if it must be called again later.
  bool forgetPeers(const std::function<bool(const Peer&)>& release);

  const transport::Providers& providers() const noexcept;
  // The one that has made the data link to `other`, or would. Both sides get the same answer.
  const transport::Provider& providerFor(const connect::Endpoint& other) const;

  void answerStatusRequest(std::uint64_t client, std::string_view answer);

  // Lets ranks with this hostKey fetch `file` under `key`, until it is withdrawn.
  void offerFile(std::uint64_t key, os::FileDescriptor file);
  void withdrawFile(std::uint64_t key) noexcept;

  // Blocks until `owner` offers `key`. Throws if it dies, or at the deadline. Calls `whileWaiting`,
  // which may throw, about ten times a second.
  os::FileDescriptor fetchFile(const connect::Endpoint& owner, std::uint64_t key, Deadline deadline,
                               const std::function<void()>& whileWaiting);

  // Throws ResourceError once a lasting lack of descriptors or memory has made it refuse all
  // connections.
  void checkListening() const;

  // Sends what is queued, says goodbye to every connected peer, and stops the thread, all by
  // `deadline`. For what `Peer::deliverBeforeLeaving` covers, it waits out an outage until
  // `outageDeadline`. Closing the data links is left to their user. Later calls do nothing; the
  // destructor makes one. The observer must neither call this nor destroy the mesh.
  void shutDown(Deadline deadline, Deadline outageDeadline = {}) noexcept;

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace wigwag::detail::mesh
