#pragma once

// The connections of a `StoreExchange` that runs as one of the `Programs`. Each node of the network
// is a process, and consecutive ones share a host.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <vector>

#include "communicator/setup/store_exchange.h"
#include "test/communicator/control/network.h"

namespace wigwag::test {

class SimulatedMesh {
 public:
  SimulatedMesh(Network& network, int nodes);
  SimulatedMesh(const SimulatedMesh&) = delete;
  SimulatedMesh& operator=(const SimulatedMesh&) = delete;
  ~SimulatedMesh() { network_.onLoss({}); }

  // For one set-up. A node has one at a time.
  std::unique_ptr<detail::setup::NeighbourConnections> connectionsOf(int node);
  // Its process ends with a goodbye.
  void exit(int node);

  bool hasDied(int node) const { return !network_.isAlive(node) && !nodes_[node].hasExited; }
  std::int64_t dials() const { return dials_; }

  int nodesPerHost = 8;
  std::size_t longestMessage = std::numeric_limits<std::size_t>::max();  // others are dropped
  // On the node's program, before it opens a listener or sends. It may sleep or throw.
  std::function<void(int node)> beforeListening;
  std::function<void(int node)> beforeSending;

 private:
  class Connections;

  struct Node {
    Connections* connections = nullptr;
    std::map<int, Lost::Kind> losses;
    bool hasExited = false;
  };

  Network& network_;
  std::vector<Node> nodes_;
  std::int64_t dials_ = 0;
};

}  // namespace wigwag::test
