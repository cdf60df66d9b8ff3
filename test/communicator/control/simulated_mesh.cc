#include "test/communicator/control/simulated_mesh.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <string>
#include <utility>

#include "core/wire.h"
#include "test/communicator/control/programs.h"

namespace wigwag::test {

using namespace std::chrono_literals;
using detail::bootstrap::RankRecord;

class SimulatedMesh::Connections final : public detail::setup::NeighbourConnections {
 public:
  Connections(SimulatedMesh& mesh, int self) : mesh_(mesh), network_(mesh.network_), self_(self) {
    mesh_.nodes_[self].connections = this;
  }
  Connections(const Connections&) = delete;
  Connections& operator=(const Connections&) = delete;
  ~Connections() override { mesh_.nodes_[self_].connections = nullptr; }

  void open(RankRecord& own) override {
    if (mesh_.beforeListening) mesh_.beforeListening(self_);
    nonce_ = own.nonce;
    own.meshId = self_;
    own.networkKey = hostOf(self_);
  }

  // As long as a real one.
  std::string endpoint() const override {
    return detail::WireWriter().put(self_).put(listensOutside_).bytes() + std::string(120, ' ');
  }

  bool connect(const control::Bootstrap::Address& address) override {
    detail::WireReader reader(address.endpoint);
    const int node = reader.get<int>();
    if (hostOf(node) != hostOf(self_)) {
      if (mesh_.beforeListening) mesh_.beforeListening(self_);
      listensOutside_ = true;
      if (!reader.get<bool>()) return false;
    }
    EXPECT_TRUE(dialled_.try_emplace(address.rank, node, address.nonce).second);
    ++mesh_.dials_;
    const std::map<int, Lost::Kind>& losses = mesh_.nodes_[self_].losses;
    if (const auto loss = losses.find(node); loss != losses.end())
      noteLoss(node,
               loss->second == Lost::Kind::kEndSeen ? Lost::Kind::kEndInferred : loss->second);
    return true;
  }

  void send(int rank, std::string_view message) override {
    if (mesh_.beforeSending) mesh_.beforeSending(self_);
    const auto [node, nonce] = dialled_.at(rank);
    if (message.size() > mesh_.longestMessage || mesh_.nodes_[self_].losses.contains(node)) return;
    const auto deliver = [&to = mesh_.nodes_[node], nonce = nonce, text = std::string(message)] {
      if (to.connections != nullptr && to.connections->nonce_ == nonce)
        to.connections->add({Event::Kind::kMessage, 0, text});
    };
    network_.send({self_, node, 0, std::make_shared<const std::function<void()>>(deliver)});
    if (!network_.isAlive(self_)) Programs::sleep({});
  }

  void check() override {}
  std::vector<Event> takeEvents(bool /*isLate*/) override { return std::exchange(events_, {}); }

  void wait(detail::Deadline deadline) override {
    if (events_.empty())
      Programs::sleepUnlessWoken(std::max<Duration>(deadline - detail::Clock::now(), {}), wake_);
  }

  bool isGone(const RankRecord& record) const override {
    const auto node = static_cast<int>(record.meshId);
    return hostOf(node) == hostOf(self_) && !network_.isAlive(node);
  }

  void noteLoss(int node, Lost::Kind kind) {
    const bool isDeath = kind == Lost::Kind::kEndSeen && !mesh_.nodes_[node].hasExited;
    const Event::Kind end = isDeath ? Event::Kind::kDied : Event::Kind::kGone;
    for (const auto& [rank, peer] : dialled_) {
      if (peer.first != node) continue;
      add({kind == Lost::Kind::kUnreachable ? Event::Kind::kUnreachable : end, rank,
           "rank " + std::to_string(rank)});
    }
  }

 private:
  int hostOf(int node) const { return node / mesh_.nodesPerHost; }

  // A thread takes a moment to wake, and then finds all that has come meanwhile.
  void add(Event event) {
    events_.push_back(std::move(event));
    if (wake_) network_.schedule(network_.now() + 20us, self_, std::exchange(wake_, {}));
  }

  SimulatedMesh& mesh_;
  Network& network_;
  const int self_;
  std::uint64_t nonce_ = 0;
  bool listensOutside_ = false;
  std::map<int, std::pair<int, std::uint64_t>> dialled_;  // the node and nonce of each rank
  std::vector<Event> events_;
  std::function<void()> wake_;
};

SimulatedMesh::SimulatedMesh(Network& network, int nodes) : network_(network), nodes_(nodes) {
  network.onLoss([this](const Event& event) {
    Node& node = nodes_[event.to];
    const Lost::Kind kind = std::get<Lost>(event.body).kind;
    if (node.losses.try_emplace(event.from, kind).second && node.connections != nullptr)
      node.connections->noteLoss(event.from, kind);
  });
}

std::unique_ptr<detail::setup::NeighbourConnections> SimulatedMesh::connectionsOf(int node) {
  return std::make_unique<Connections>(*this, node);
}

void SimulatedMesh::exit(int node) {
  nodes_[node].hasExited = network_.isAlive(node);
  network_.kill(node);
}

}  // namespace wigwag::test
