// Makes the RDMA link to one peer. Either side may begin, or both, and they reach the same outcome.
// Each side sends these messages, each after the other's previous one:
//
//   kPorts    its ports, from which both work out the same pairs
//   kQueues   a queue pair for each of the best pairs, and where its ring is
//   kReady    which of them it has connected
//   kProbed   for each of them, the largest packet of its own that got through
//
// The last three are a round. The link uses the rails on which both sides got a full packet
// through. There is another round if a rail needs a smaller MTU, or with the next best pairs if
// none worked. A side may send kRefusal instead of any message. The outcome comes with the peer's
// last message, so it is there before a goodbye that follows.

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <list>
#include <optional>
#include <system_error>
#include <utility>

#include "core/log.h"
#include "core/os/system.h"
#include "core/wire.h"
#include "transport/verbs/rdma_ring.h"
#include "transport/verbs/verbs_link.h"
#include "transport/verbs/verbs_provider.h"

namespace wigwag::detail::verbs {
namespace {

enum class Stage : std::uint8_t { kPorts, kQueues, kReady, kProbed, kRefusal };

[[noreturn]] void throwMalformed() { throw Error("it speaks another RDMA protocol"); }

// Finds the largest packet that a rail carries, as a switch may have a smaller MTU than the ports.
// It writes one packet of each size, the smallest first, and they complete in that order. The last
// goes twice: a device notices a lost packet at once only if another follows it.
class MtuProbe {
 public:
  // `offset` is of bytes that may be overwritten, in both blocks.
  void start(Rail& rail, const RingBlock& block, std::size_t offset) {
    mtu_ = rail.ports.mtu;
    for (std::uint32_t bytes = kLeastMtu; bytes <= 2 * mtu_; bytes *= 2, ++pending_) {
      if (!rail.queue->write({block.bytes().subspan(offset, std::min(bytes, mtu_)),
                              block.pin().on(rail.ports.local).localKey(),
                              {rail.peersBlock.address + offset, rail.peersBlock.key},
                              {},
                              bytes})) {
        return fail("the device refused a write");
      }
    }
  }

  // Whether it is over.
  bool poll(CompletionQueue& completions) {
    completions.clearEvents();
    if (pending_ == 0) return true;
    completions.arm();
    for (const WorkCompletion& done : completions.poll()) {
      if (done.error != nullptr) fail(done.error);
      if (pending_ == 0) break;
      // The full size counts only once no write is left that the link would take for its own.
      largest_ = --pending_ == 0 ? mtu_ : std::min(static_cast<std::uint32_t>(done.tag), mtu_ / 2);
    }
    return pending_ == 0;
  }

  void fail(std::string why) {
    failure_ = std::move(why);
    pending_ = 0;
  }

  std::uint32_t largest() const { return largest_; }
  const std::string& failure() const { return failure_; }

 private:
  std::uint32_t mtu_ = 0;
  std::uint32_t largest_ = 0;
  int pending_ = 0;
  std::string failure_;
};

class VerbsConnector final : public transport::Connector {
 public:
  VerbsConnector(VerbsProvider& provider, transport::ConnectorHooks hooks)
      : provider_(provider), hooks_(std::move(hooks)) {}

  void start() override {
    if (std::exchange(hasStarted_, true)) return;
    const VerbsProvider::PeerStatus status = provider_.statusOf(hooks_.peer.id);
    rings_ = status.rings;
    if (!rings_) return refuse(status.detail.empty() ? "no group has set up RDMA" : status.detail);
    devices_ = provider_.openDevices();
    WireWriter message;
    message.put(Stage::kPorts).put(nonce_).put(static_cast<std::uint8_t>(devices_.size()));
    for (const auto& device : devices_) ports_.emplace_back(device->currentPort()).write(message);
    hooks_.sendMessage(message.bytes());
  }

  void onMessage(std::string_view message) override {
    start();
    if (isOver_) return;
    WireReader reader(message);
    const auto stage = reader.get<Stage>();
    if (stage == Stage::kRefusal) return giveUp("on the peer's side, " + reader.getString());
    if (stage != expected_) throwMalformed();
    expected_ = static_cast<Stage>(static_cast<int>(stage) + 1);
    if (stage == Stage::kPorts) takePorts(reader);
    if (stage == Stage::kQueues) connectQueues(reader);
    if (stage == Stage::kReady) {
      for (Trial& trial : trials_) trial.isPeerReady = reader.get<std::uint8_t>() != 0;
    }
    if (stage == Stage::kProbed) {
      for (Trial& trial : trials_) trial.peersLargest = reader.get<std::uint32_t>();
    }
    advance(false);
  }

  void advance(bool /*isTick*/) override {
    if (connect_ && connect_->isDone()) sendReady();
    if (isOver_) return;
    if (sent_ == Stage::kReady && expected_ > Stage::kReady && pollProbes()) sendProbed();
    if (sent_ == Stage::kProbed && expected_ > Stage::kProbed) endRound();
  }

  bool needsTicks() const override { return probeDeadline_.has_value(); }

  // A device does not tell of a peer's death, so the link is told from here.
  void stop() noexcept override {
    if (event_) event_->notePeerLost();
    finish();
  }

 private:
  struct Trial {
    Rail rail;
    bool isPeerReady = false;
    MtuProbe probe{};
    std::uint32_t peersLargest = 0;
  };

  void takePorts(WireReader& reader) {
    const auto peersNonce = reader.get<std::uint64_t>();
    peersPorts_.resize(reader.get<std::uint8_t>());
    for (Port& port : peersPorts_) port = Port::read(reader);
    candidates_ = pairPorts(ports_, peersPorts_, nonce_ < peersNonce);
    const auto isDown = [](const Port& port) { return port.gids.empty(); };
    if (std::ranges::all_of(ports_, isDown) || std::ranges::all_of(peersPorts_, isDown))
      return giveUp<transport::PathDown>("one of the two ranks has no active ports for RDMA");
    if (candidates_.empty())
      return refuse("the two ranks have no active ports with a kind of RDMA address in common");
    beginRound();
  }

  // The MTU of a queue pair cannot be changed, so each round has new ones.
  void beginRound() {
    try {
      if (!event_) event_ = std::make_shared<LinkEvent>();
      if (!block_) block_ = rings_->takeBlock(hooks_.peer.id);
      for (const PortPair& ports : takeBestPairs(candidates_))
        trials_.push_back({Rail(*devices_[ports.local], ports)});
    } catch (const Error& error) {
      return refuse(error.what());
    }
    WireWriter message;
    message.put(sent_ = Stage::kQueues).put(block_->bytes().data()).put(block_->bytes().size());
    for (const Trial& trial : trials_) {
      message.put(trial.rail.queue->address());
      message.put(block_->pin().on(trial.rail.ports.local).remoteKey());
    }
    expected_ = Stage::kQueues;
    hooks_.sendMessage(message.bytes());
  }

  void connectQueues(WireReader& reader) {
    const auto address = reader.get<std::uint64_t>();
    sharedBytes_ = std::min(block_->bytes().size(), reader.get<std::size_t>());
    if (sharedBytes_ < RingPool::kLeastBlock || !std::has_single_bit(sharedBytes_)) {
      throwMalformed();
    }
    std::vector<ConnectRequest> requests;
    for (Trial& trial : trials_) {
      requests.push_back({trial.rail.queue, trial.rail.ports, reader.get<QueueAddress>()});
      trial.rail.peersBlock = {address, reader.get<std::uint32_t>()};
    }
    connect_ = provider_.connectThreads().start(std::move(requests), hooks_.wake);
  }

  void sendReady() {
    WireWriter message;
    message.put(sent_ = Stage::kReady);
    for (std::size_t at = 0; at < trials_.size(); ++at) {
      const int error = connect_->errorOf(at);
      message.put<std::uint8_t>(error == 0);
      if (error == 0) continue;
      trials_[at].probe.fail("cannot connect a queue pair: " +
                             std::generic_category().message(error));
    }
    connect_.reset();
    hooks_.sendMessage(message.bytes());
  }

  // The probes go to the peer's send ring, which it fills only once the queue pairs of all
  // unfinished probes are destroyed.
  void startProbes() {
    for (Trial& trial : trials_) {
      if (!trial.probe.failure().empty()) continue;
      if (!trial.isPeerReady) {
        trial.probe.fail("the peer could not connect");
        continue;
      }
      watches_.emplace_back(hooks_.context.poller, trial.rail.completions->descriptor(),
                            [this] { hooks_.guard([this] { advance(false); }); });
      trial.probe.start(trial.rail, *block_, sharedBytes_ / 2);
    }
    probeDeadline_ = Clock::now() + timing::kRdmaProbeTimeout;
    hooks_.wake();  // for the ticks
  }

  // Whether all are over.
  bool pollProbes() {
    if (!probeDeadline_) startProbes();
    const bool isLate = probeDeadline_ <= Clock::now();
    bool areOver = true;
    for (Trial& trial : trials_) {
      if (trial.probe.poll(*trial.rail.completions)) continue;
      if (isLate) trial.probe.fail("a write was not acknowledged");
      areOver = false;
    }
    return areOver || isLate;
  }

  void sendProbed() {
    watches_.clear();
    probeDeadline_.reset();
    WireWriter message;
    message.put(sent_ = Stage::kProbed);
    for (const Trial& trial : trials_) message.put(trial.probe.largest());
    hooks_.sendMessage(message.bytes());
  }

  // Every round ends the search, drops a pair or lowers an MTU.
  void endRound() {
    std::vector<Rail> rails;
    bool hasLoweredMtu = false;
    for (Trial& trial : std::exchange(trials_, {})) {
      PortPair& ports = trial.rail.ports;
      const std::uint32_t mtu = std::bit_floor(std::min(trial.probe.largest(), trial.peersLargest));
      if (mtu < kLeastMtu) {
        const std::string& why = trial.probe.failure();
        failures_ += fmt::format("{}{}: {}", failures_.empty() ? "" : "; ", nameOf(ports),
                                 why.empty() ? "the peer's write failed" : why);
        continue;
      }
      hasLoweredMtu = std::exchange(ports.mtu, mtu) != mtu || hasLoweredMtu;
      rails.push_back(std::move(trial.rail));
    }
    if (!rails.empty() && !hasLoweredMtu) return makeLink(std::move(rails));
    for (const Rail& rail : rails) candidates_.push_back(rail.ports);
    if (candidates_.empty()) return giveUp("no RDMA write gets through: " + failures_);
    beginRound();
  }

  void makeLink(std::vector<Rail> rails) {
    std::string names;
    for (Rail& rail : rails) {
      rail.name = ports_[rail.ports.local].name() + " to " + peersPorts_[rail.ports.remote].name();
      names += (names.empty() ? "" : "; ") + nameOf(rail.ports);
    }
    if (!failures_.empty()) {
      log(hooks_.context.log, LogLevel::kInfo, "RDMA to {}, pid {}, does without {}",
          hooks_.peer.hostName, hooks_.peer.pid, failures_);
    }
    auto ring =
        std::make_unique<RdmaRing>(std::move(rails), std::move(block_), sharedBytes_, event_);
    finish();
    provider_.setStatus(hooks_.peer.id, {true, names, rings_});
    hooks_.onLink(makeVerbsLink(std::move(ring), provider_.registry(), provider_.connectThreads()));
  }

  std::string nameOf(const PortPair& ports) const {
    return fmt::format("{} {} to {} {}, MTU {}", ports_[ports.local].name(), describe(ports.source),
                       peersPorts_[ports.remote].name(), describe(ports.destination), ports.mtu);
  }

  void refuse(const std::string& why) {
    hooks_.sendMessage(WireWriter().put(Stage::kRefusal).putString(why).bytes());
    giveUp(why);
  }

  // The status keeps its rings, so that a later connector can try again.
  template <class Failure = Error>
  void giveUp(const std::string& why) {
    finish();
    event_.reset();
    if (provider_.isForced()) throw Failure("WIGWAG_TRANSPORT is verbs, but " + why);
    provider_.setStatus(hooks_.peer.id, {false, why, rings_});
    // Both sides know why, and one of them says so.
    provider_.reportFallback(
        rings_ && hooks_.context.self.id < hooks_.peer.id,
        fmt::format("{} (pid {}) and {} (pid {}) are joined by TCP, not RDMA: {}",
                    hooks_.context.self.hostName, hooks_.context.self.pid, hooks_.peer.hostName,
                    hooks_.peer.pid, why));
    hooks_.wake();  // the next provider takes over
  }

  void finish() noexcept {
    isOver_ = true;
    probeDeadline_.reset();
    watches_.clear();
    connect_.reset();
    trials_.clear();
    block_.reset();
  }

  VerbsProvider& provider_;
  const transport::ConnectorHooks hooks_;
  Devices devices_;
  std::shared_ptr<RingPool> rings_;
  const std::uint64_t nonce_ = os::randomId();
  Stage sent_ = Stage::kPorts;
  Stage expected_ = Stage::kPorts;
  bool hasStarted_ = false;
  bool isOver_ = false;

  std::vector<Port> ports_;
  std::vector<Port> peersPorts_;
  std::vector<PortPair> candidates_;  // for later rounds
  std::string failures_;
  std::shared_ptr<LinkEvent> event_;
  std::unique_ptr<RingBlock> block_;
  std::size_t sharedBytes_ = 0;

  // This round.
  std::vector<Trial> trials_;  // after the memory that they write to
  std::unique_ptr<PendingConnect> connect_;
  std::list<connect::Poller::Watch> watches_;  // after the descriptors that they watch
  std::optional<Deadline> probeDeadline_;
};

}  // namespace

std::unique_ptr<transport::Connector> VerbsProvider::makeConnector(
    transport::ConnectorHooks hooks) {
  return std::make_unique<VerbsConnector>(*this, std::move(hooks));
}

}  // namespace wigwag::detail::verbs
