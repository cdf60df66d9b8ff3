// Each side sends four messages, each after the other's previous one:
//
//   kPorts    its ports, from which both work out the same pairs
//   kQueues   a queue pair for each pair, and where its ring is
//   kReady    which of them it has connected
//   kVerdict  on which of them a write of its own got through
//
// The link uses the fastest rails that both have seen to work. Before its verdict, a side may send
// kRefusal instead of any message. The outcome comes with the peer's last message, so it is there
// before a goodbye that follows.

#include "transport/verbs/negotiation.h"

#include <fmt/core.h>

#include <algorithm>
#include <bit>
#include <bitset>
#include <list>
#include <optional>
#include <utility>

#include "core/system.h"
#include "core/wire.h"
#include "transport/verbs/verbs_link.h"
#include "transport/verbs/wire.h"

namespace wigwag::detail::verbs {
namespace {

enum class Step : std::uint8_t { kPorts, kQueues, kReady, kVerdict, kRefusal };

using RailSet = std::bitset<kMaxRails>;

[[noreturn]] void throwMalformed() { throw Error("it speaks another RDMA protocol"); }

class Talks final : public Negotiation {
 public:
  Talks(Means means, Poller& poller, Hooks hooks)
      : means_(std::move(means)), poller_(poller), hooks_(std::move(hooks)) {
    if (!means_.rings) {
      refuse(means_.whyNot);
      return;
    }
    WireWriter message;
    message.put(Step::kPorts).put(nonce_).put(static_cast<std::uint8_t>(means_.devices.size()));
    for (const auto& device : means_.devices) ports_.push_back(device->port());
    for (const Port& port : ports_) port.write(message);
    hooks_.send(message.bytes());
  }

  void onMessage(std::string_view message) override {
    if (isOver_) return;
    WireReader reader(message);
    const auto step = reader.get<Step>();
    if (step == Step::kRefusal) return end("on the peer's side, " + reader.getString());
    if (step != expected_) throwMalformed();
    expected_ = static_cast<Step>(static_cast<int>(step) + 1);
    if (step == Step::kVerdict) {
      peersVerdict_ = reader.get<std::uint8_t>();
      if (ownVerdict_) conclude();
      return;
    }
    orRefuse([&] {
      if (step == Step::kPorts) makeQueues(reader);
      if (step == Step::kQueues) connectQueues(reader);
      if (step == Step::kReady) probe(reader.get<std::uint8_t>());
    });
    if (step == Step::kReady && !isOver_) takeProbes();
  }

  void onPeerLost() noexcept override {
    if (alarm_) alarm_->raise();
    tidy();
  }

 private:
  template <class Action>
  void orRefuse(const Action& action) {
    try {
      action();
    } catch (const Error& error) {
      refuse(error.what());
    }
  }

  void makeQueues(WireReader& reader) {
    const auto peersNonce = reader.get<std::uint64_t>();
    std::vector<Port> peersPorts(reader.get<std::uint8_t>());
    for (Port& port : peersPorts) port = Port::read(reader);
    const std::vector<Route> routes = pairPorts(ports_, peersPorts, nonce_ < peersNonce);
    if (routes.empty()) throw Error("the two ranks have no kind of RDMA address in common");

    alarm_ = std::make_shared<Alarm>();
    block_ = means_.rings->takeBlock();
    WireWriter message;
    message.put(Step::kQueues).put(block_.data()).put(block_.size());
    for (const Route& route : routes) {
      const Rail& rail = rails_.emplace_back(*means_.devices[route.local], route);
      message.put(rail.queue->address()).put(means_.rings->pin().on(route.local).remoteKey());
      names_.push_back(fmt::format("{} {} to {} {}, MTU {}", ports_[route.local].name(),
                                   describe(route.source), peersPorts[route.remote].name(),
                                   describe(route.destination), route.mtu));
    }
    failures_.assign(rails_.size(), "the peer could not connect");
    hooks_.send(message.bytes());
  }

  void connectQueues(WireReader& reader) {
    const auto address = reader.get<std::uint64_t>();
    sharedBytes_ = std::min(block_.size(), reader.get<std::size_t>());
    if (sharedBytes_ < RingPool::kLeastBlock || !std::has_single_bit(sharedBytes_)) {
      throwMalformed();
    }
    for (std::size_t at = 0; at < rails_.size(); ++at) {
      Rail& rail = rails_[at];
      const auto queue = reader.get<QueueAddress>();
      rail.peersBlock = {address, reader.get<std::uint32_t>()};
      try {
        rail.queue->connect(rail.route, queue);
        pending_.set(at);
      } catch (const Error& error) {
        failures_[at] = error.what();
      }
    }
    send(Step::kReady, pending_);
  }

  void probe(RailSet peersReady) {
    pending_ &= peersReady;
    for (std::size_t at = 0; at < rails_.size(); ++at) {
      if (!pending_[at]) continue;
      Rail& rail = rails_[at];
      watches_.emplace_back(poller_, rail.completions->descriptor(),
                            [this] { hooks_.guard([this] { takeProbes(); }); });
      if (!rail.queue->write({{}, 0, rail.peersBlock, {}, 0})) {
        throw Error("the device refused a write");
      }
    }
  }

  void takeProbes() {
    for (std::size_t at = 0; at < rails_.size(); ++at) {
      CompletionQueue& completions = *rails_[at].completions;
      completions.clearEvents();
      if (!pending_[at]) continue;
      completions.arm();
      const auto done = completions.poll();
      if (done.empty()) continue;
      pending_.reset(at);
      working_[at] = done.front().error == nullptr;
      failures_[at] = working_[at] ? "the peer's write failed" : done.front().error;
    }
    // A rail that would not be used anyway is not worth waiting for.
    if (pending_.any() && topSpeedOf(pending_) >= topSpeedOf(working_)) return;
    watches_.clear();
    ownVerdict_ = working_;
    send(Step::kVerdict, working_);
    if (peersVerdict_) conclude();
  }

  std::uint32_t topSpeedOf(RailSet set) const {
    std::uint32_t top = 0;
    for (std::size_t at = 0; at < rails_.size(); ++at) {
      if (set[at]) top = std::max(top, rails_[at].route.megabits);
    }
    return top;
  }

  // Rails get equal shares, so a slower one would hold back the rest.
  void conclude() {
    const RailSet usable = ownVerdict_.value_or(0) & peersVerdict_.value_or(0);
    const std::uint32_t topSpeed = topSpeedOf(usable);
    std::vector<Rail> chosen;
    std::string report;
    for (std::size_t at = 0; at < rails_.size(); ++at) {
      const bool isChosen = usable[at] && rails_[at].route.megabits == topSpeed;
      if (usable.any() && !isChosen) continue;
      report += (report.empty() ? "" : "; ") + names_[at];
      if (!isChosen) report += ": " + failures_[at];
      if (isChosen) chosen.push_back(std::move(rails_[at]));
    }
    if (chosen.empty()) return end("no RDMA write gets through: " + report);
    tidy();
    hooks_.onLink(makeVerbsLink(std::make_unique<Wire>(std::move(chosen), means_.rings, block_,
                                                       sharedBytes_, alarm_),
                                means_.pins),
                  report);
  }

  void send(Step step, RailSet set) {
    hooks_.send(WireWriter().put(step).put(static_cast<std::uint8_t>(set.to_ulong())).bytes());
  }

  void refuse(const std::string& why) {
    hooks_.send(WireWriter().put(Step::kRefusal).putString(why).bytes());
    end(why);
  }

  void end(const std::string& why) {
    tidy();
    alarm_.reset();
    hooks_.onRefusal(why);
  }

  void tidy() noexcept {
    isOver_ = true;
    watches_.clear();
    rails_.clear();
  }

  Means means_;
  Poller& poller_;
  Hooks hooks_;
  const std::uint64_t nonce_ = randomId();
  std::vector<Port> ports_;
  Step expected_ = Step::kPorts;
  bool isOver_ = false;

  std::shared_ptr<Alarm> alarm_;
  std::span<std::byte> block_;
  std::size_t sharedBytes_ = 0;
  std::vector<Rail> rails_;
  std::vector<std::string> names_;
  std::vector<std::string> failures_;
  std::list<Poller::Watch> watches_;  // after the descriptors that they watch
  RailSet pending_;
  RailSet working_;
  std::optional<RailSet> ownVerdict_;
  std::optional<RailSet> peersVerdict_;
};

}  // namespace

std::unique_ptr<Negotiation> Negotiation::begin(Means means, Poller& poller, Hooks hooks) {
  return std::make_unique<Talks>(std::move(means), poller, std::move(hooks));
}

}  // namespace wigwag::detail::verbs
