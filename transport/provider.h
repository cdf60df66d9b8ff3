#pragma once

// transport/ moves bytes between ranks. It knows nothing of groups or collectives.
//
// A `Provider` is one way to move them: shm/, tcp/ and verbs/ each hold one. It makes a `Connector`
// for each peer, and that makes the `Link` (link.h), an ordered stream of bytes. A rank's `Mesh`
// (mesh/mesh.h) owns its providers, keeps a control connection to each peer, and chooses the
// provider for the link. resume/ carries the bytes on when a link breaks and is replaced. connect/
// has the sockets and the handshake that all of them use.
//
// One thread lives here: the mesh's, which accepts, dials and runs the connectors. It leaves what
// may block to short-lived ones, `wigwag-tls` and `wigwag-connect`. A link has no thread of its
// own. Whichever thread drives a call moves its bytes.
//
// To add a transport, implement `Provider`, `Connector` and `Link`, and add it to
// `builtInProviders`. shm/shm_provider.cc is the shortest example.

#include <wigwag/options.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/data_path.h"
#include "core/memory_budget.h"
#include "transport/connect/dial.h"
#include "transport/link.h"

namespace wigwag::detail::transport {

// What the mesh does for a connector. Only `wake` may be called outside the connector's own
// methods and `guard`, and none of these destroys the connector.
struct ConnectorHooks {
  const connect::DialContext& context;
  const connect::Endpoint& peer;  // with its latest addresses

  // Sends to the peer's connector of the same provider, in order, on the control connection.
  std::function<void(std::string_view message)> sendMessage;
  // Gets an authenticated socket to that connector: `onDialled` on one side, `accept` with index 0
  // on the other. Unless `needsTcp`, it is a Unix socket within a host.
  std::function<void(bool needsTcp)> openSocket;
  // For further sockets. A Dial with Purpose::kLink and this key plus n reaches `accept` with
  // index n.
  std::uint64_t firstDialKey = 0;
  // Whether this many descriptors may be spent on something that the job could do without.
  std::function<bool(std::size_t count)> reserveDescriptors;
  // Hands over the finished link. Neither is called once the other has been destroyed.
  std::function<void(std::unique_ptr<Link> link)> onLink;
  // Runs `step`, from a callback of `context.poller`, as if it were one of the connector's methods.
  std::function<void(const std::function<void()>& step)> guard;
  // Has the mesh look at this peer again soon. Any thread may call it.
  std::function<void()> wake;
};

// The network does not carry a link just now, and may later.
class PathDown : public Error {
 public:
  using Error::Error;
};

// One provider's side of one link to a peer: it makes the link and looks after it. Its methods run
// under the mesh's mutex and must not block. If one throws Error for the first link, the peer is
// lost. For a later link, or after a PathDown, the mesh tries again with a new connector.
class Connector {
 public:
  virtual ~Connector() = default;

  // Called again and again while the link is wanted, the control connection is up, and this is the
  // first provider that can reach the peer. One side may start, or both. To leave the peer to the
  // next provider, a connector makes `canReach` false on both sides and calls `wake`.
  virtual void start() = 0;

  virtual void onMessage(std::string_view /*message*/) {}
  virtual void onDialled(connect::Dial::Result& /*result*/) {}
  // Must answer with kAccepted or kRefused.
  virtual void accept(std::uint64_t /*index*/, connect::FramedSocket& connection) {
    connection.send(connect::FrameType::kRefused, "its transport takes no sockets");
  }

  // Called after `wake`. While `needsTicks`, it is also called after every event, and with `isTick`
  // once in every timing::kDialTick.
  virtual void advance(bool /*isTick*/) {}
  virtual bool needsTicks() const { return false; }
  // The control connection has ended. What has arrived on the link must stay readable.
  virtual void stop() noexcept {}
};

// Keeps memory registered with a provider for as long as it lives. It may outlive the provider.
class MemoryHandle {
 public:
  virtual ~MemoryHandle() = default;
};

using MemoryHandles = std::vector<std::unique_ptr<MemoryHandle>>;

// The memory that one collective is about to send from and receive into.
struct CallMemory {
  std::span<const Bytes> buffers;  // where they overlap, the first counts
  std::size_t transferBytes = 0;   // the most that is sent or received at a time
  std::size_t positions = 0;       // the transfers move forwards from this many places at once
  Bytes input{};                   // one more buffer, after those, that is only sent from
};

// A provider's part in the set-up of one group.
struct GroupOffer {
  // Goes to the same provider of every rank.
  std::string published;
  // If it is set, it is called with what each rank published, unless set-up has failed by then.
  std::function<void(std::span<const std::string> byRank)> commit;
  // What the provider has set aside for links to the members. The group holds it while it lasts.
  std::vector<std::shared_ptr<const void>> reservations{};
};

// An estimate for choosing algorithms. It does not need to be the same on all ranks.
struct LinkEstimate {
  LinkCost cost;
  bool isSlowWire = false;  // the wire is the limit, and not the processors
};

// What wigwag-doctor shows of a provider. It is left out if it has no title.
struct HostReport {
  std::string title;
  std::vector<std::string> lines;
};

// One way to move bytes, as one rank has it. Thread-safe. `self` is that rank.
class Provider {
 public:
  using Endpoints = std::span<const connect::Endpoint>;

  virtual ~Provider() = default;

  // As WIGWAG_TRANSPORT spells it.
  virtual std::string_view name() const = 0;

  // Choosing. A link belongs to the first provider that can reach the peer, so both sides must get
  // the same answer.
  virtual bool canReach(const connect::Endpoint& self, const connect::Endpoint& peer) const = 0;
  // Whether its connectors ask for a TCP socket, so that this rank must listen for one.
  virtual bool needsTcp() const { return false; }
  // Throws SetupError if the user has forced this provider, and it can never reach one of
  // `members`.
  virtual void checkMembers(const connect::Endpoint& /*self*/, Endpoints /*members*/) const {}

  // Publishing. Takes what it needs for a new group, while all ranks can still agree to do without.
  // If it throws, set-up fails on all ranks.
  virtual GroupOffer prepareGroup(const connect::Endpoint& /*self*/, Endpoints /*members*/,
                                  MemoryBudget& /*budget*/) {
    return {};
  }

  // Connecting. Called for each link, also while an earlier one to that peer is still in use. The
  // provider outlives the result.
  virtual std::unique_ptr<Connector> makeConnector(ConnectorHooks hooks) = 0;
  // Undoes a connector's decision to leave `peer` to the next provider, so that it is tried again.
  virtual void reconsider(const connect::Endpoint& /*peer*/) {}
  // Called with every heartbeat, before the links check their paths. Takes in what its devices have
  // reported, and returns whether a path has come back since the last call.
  virtual bool pollPaths() { return false; }

  // The mesh no longer knows `peer`, so what was kept for it can go.
  virtual void forget(const connect::Endpoint& /*peer*/) {}

  // Registering memory, which lets a link use it with no copy. Null if there is nothing to gain.
  // The first is for Communicator::registerBuffer. The second lasts for one large call, and may
  // leave out what does not fit the budget.
  virtual std::unique_ptr<MemoryHandle> registerMemory(Bytes /*bytes*/) { return nullptr; }
  virtual std::unique_ptr<MemoryHandle> registerForCall(const CallMemory& /*memory*/,
                                                        MemoryBudget& /*budget*/) {
    return nullptr;
  }

  // Cost: that of its slowest link to `peers`, which are not none and which it can all reach.
  virtual LinkEstimate estimate(const connect::Endpoint& self, Endpoints peers) const = 0;

  // For people: how it reaches `peer` or why it does not, if there is anything to say.
  virtual std::string describeLink(const connect::Endpoint& /*peer*/) const { return {}; }
  virtual HostReport describeHost() const { return {}; }
};

// In order of preference. All ranks of a job have the same list, since messages name a provider by
// its place in it. The last must reach every peer.
using Providers = std::vector<std::unique_ptr<Provider>>;

// Loads and opens nothing.
Providers builtInProviders(const Options& options);

}  // namespace wigwag::detail::transport
