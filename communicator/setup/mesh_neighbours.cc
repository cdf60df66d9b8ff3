#include "communicator/setup/mesh_neighbours.h"

#include <wigwag/error.h>

#include <algorithm>
#include <cerrno>
#include <utility>

#include "communicator/fault/control_handler.h"
#include "core/crypto/cipher.h"
#include "core/crypto/hmac.h"
#include "core/mutex.h"
#include "core/os/socket.h"

namespace wigwag::detail::setup {
namespace {

// The kind of listener that two ranks need for a control connection, as a bit. Any rank listens on
// a Unix socket.
std::uint8_t listenerBetween(const connect::Endpoint& one, const connect::Endpoint& other) {
  if (one.hostKey == other.hostKey) return 0;
  return one.networkKey == other.networkKey ? 1 : 2;
}

// The messages hold the ranks' secrets, and a connection may have no TLS.
crypto::CipherKey keyOfMessagesTo(const connect::Endpoint& receiver) {
  return crypto::prove(receiver.secret, "bootstrap", {});
}

}  // namespace

struct MeshNeighbours::Inbox {
  struct Entry {
    const mesh::Peer* lost;  // null for a message
    std::string message;
  };

  void add(Entry entry) {
    const MutexLock lock(mutex);
    entries.push_back(std::move(entry));
    changed.notifyAll();
  }

  Mutex mutex;
  ConditionVariable changed;
  std::vector<Entry> entries WIGWAG_GUARDED_BY(mutex);
};

// To the router, the set-up is a group whose id is this rank's nonce. A roster never changes, so a
// new handler replaces this one with each neighbour.
class MeshNeighbours::Handler final : public fault::ControlHandler {
 public:
  Handler(Roster roster, std::shared_ptr<Inbox> inbox)
      : roster_(std::move(roster)), inbox_(std::move(inbox)) {}

  const Roster& roster() const noexcept override { return roster_; }
  void onControlMessage(mesh::Peer& /*from*/, fault::ControlMessage /*kind*/,
                        WireReader& body) override {
    inbox_->add({nullptr, body.getString()});
  }
  void onLoss(mesh::Peer& peer, const mesh::Loss& /*loss*/) override {
    if (roster_.rankOf(peer) >= 0) inbox_->add({&peer, {}});
  }
  Deadline onTick(Clock::time_point /*now*/) override { return Deadline::max(); }
  bool isIdle() const noexcept override { return true; }
  void onExit() override {}
  bool hasFailed() const noexcept override { return false; }

 private:
  const Roster roster_;
  const std::shared_ptr<Inbox> inbox_;
};

MeshNeighbours::MeshNeighbours(std::shared_ptr<communicator::Context> context, Options options)
    : context_(std::move(context)),
      options_(std::move(options)),
      inbox_(std::make_shared<Inbox>()) {}

MeshNeighbours::~MeshNeighbours() {
  if (!dialled_.empty()) context_->router().remove(nonce_);
}

void MeshNeighbours::open(bootstrap::RankRecord& own) {
  if (!context_) context_ = communicator::Context::forThisThread(options_);
  const connect::Endpoint self = context_->mesh().self();
  own.meshId = self.id;
  own.networkKey = self.networkKey;
  nonce_ = own.nonce;
  key_ = keyOfMessagesTo(self);
  dialled_ = {self};
  addHandler();
}

void MeshNeighbours::addHandler() {
  context_->router().add([&] {
    return std::make_shared<Handler>(Roster(nonce_, 0, dialled_, context_->mesh()), inbox_);
  });
}

std::string MeshNeighbours::endpoint() const {
  return WireWriter().putString(context_->mesh().self().serialise()).put(listensFor_).bytes();
}

bool MeshNeighbours::connect(const control::Bootstrap::Address& address) {
  WireReader reader(address.endpoint);
  const connect::Endpoint other = connect::Endpoint::parse(reader.getString());
  if (other.networkKey != address.networkKey)
    throw SetupError("set-up: the store has changed the record of " + address.name);
  const std::uint8_t needed = listenerBetween(dialled_.front(), other);
  if ((listensFor_ & needed) != needed) {
    // The mesh's errors give a member's place as its rank.
    std::vector members(static_cast<std::size_t>(address.rank), dialled_.front());
    members.push_back(other);
    context_->mesh().admit(members);
    listensFor_ |= needed;
  }
  if ((reader.get<std::uint8_t>() & needed) != needed) return false;

  dialled_.push_back(other);
  addHandler();
  mesh::Peer& peer = context_->mesh().peer(other);
  neighbours_.push_back(
      {address.rank, address.nonce, address.name, keyOfMessagesTo(other), &peer, peer.hold()});
  peer.connectControl();
  return true;
}

void MeshNeighbours::send(int rank, std::string_view message) {
  const Neighbour& to = *std::ranges::find(neighbours_, rank, &Neighbour::rank);
  to.peer->sendControl(fault::startControlMessage(to.nonce, fault::ControlMessage::kBootstrap)
                           .putString(crypto::encrypt(to.key, message))
                           .bytes());
}

void MeshNeighbours::check() {
  context_->mesh().checkListening();
  for (const Neighbour& neighbour : neighbours_) {
    const std::optional<mesh::Loss> loss = neighbour.peer->loss();
    if (loss && loss->kind == mesh::Loss::Kind::kNoResources) throw ResourceError(loss->detail);
  }
}

std::vector<NeighbourConnections::Event> MeshNeighbours::takeEvents(bool isLate) {
  using enum Event::Kind;
  MutexLock lock(inbox_->mutex);
  const std::vector<Inbox::Entry> entries = std::exchange(inbox_->entries, {});
  lock.unlock();
  std::vector<Event> events;
  for (const Inbox::Entry& entry : entries) {
    const auto lost = std::ranges::find(neighbours_, entry.lost, &Neighbour::peer);
    if (lost == neighbours_.end()) {
      if (auto message = crypto::decrypt(key_, entry.message))
        events.push_back({kMessage, 0, std::move(*message)});
    } else if (const mesh::Loss loss = lost->peer->loss().value(); provesGone(loss)) {
      events.push_back({loss.kind == mesh::Loss::Kind::kDied ? kDied : kGone, lost->rank});
    } else {
      events.push_back({kUnreachable, lost->rank, lost->name + ": " + loss.detail});
    }
  }
  for (const Neighbour& neighbour : neighbours_) {
    if (const auto why = isLate ? neighbour.peer->whyDialFails() : std::nullopt)
      events.push_back({kUnreachable, neighbour.rank, neighbour.name + ": " + *why});
  }
  return events;
}

void MeshNeighbours::wait(Deadline deadline) {
  MutexLock lock(inbox_->mutex);
  if (inbox_->entries.empty()) inbox_->changed.waitUntil(lock, deadline);
}

bool MeshNeighbours::isGone(const bootstrap::RankRecord& record) const try {
  if (dialled_.empty() || record.networkKey != dialled_.front().networkKey) return false;
  connect::Endpoint other;
  other.id = record.meshId;
  return !os::startConnect(other.unixAddress()) && errno == ECONNREFUSED;
} catch (const ResourceError&) {
  return false;
}

}  // namespace wigwag::detail::setup
