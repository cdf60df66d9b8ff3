#pragma once

#include <wigwag/options.h>

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "communicator/context.h"
#include "communicator/setup/store_exchange.h"

namespace wigwag::detail::setup {

// The control connections of a mesh, which the new group goes on to use.
class MeshNeighbours final : public NeighbourConnections {
 public:
  // A null `context` stands for this thread's.
  MeshNeighbours(std::shared_ptr<communicator::Context> context, Options options);
  MeshNeighbours(const MeshNeighbours&) = delete;
  MeshNeighbours& operator=(const MeshNeighbours&) = delete;
  ~MeshNeighbours() override;

  void open(bootstrap::RankRecord& own) override;
  std::string endpoint() const override;
  bool connect(const control::Bootstrap::Address& address) override;
  void send(int rank, std::string_view message) override;
  void check() override;
  std::vector<Event> takeEvents(bool isLate) override;
  void wait(Deadline deadline) override;
  bool isGone(const bootstrap::RankRecord& record) const override;

 private:
  struct Inbox;
  class Handler;

  struct Neighbour {
    int rank;
    std::uint64_t nonce;
    std::string name;
    crypto::CipherKey key;
    mesh::Peer* peer;
    std::shared_ptr<const void> hold;
  };

  void addHandler();

  std::shared_ptr<communicator::Context> context_;
  const Options options_;
  const std::shared_ptr<Inbox> inbox_;
  std::uint64_t nonce_ = 0;
  crypto::CipherKey key_{};
  std::uint8_t listensFor_ = 0;
  std::vector<connect::Endpoint> dialled_;  // this rank, and then `neighbours_`
  std::vector<Neighbour> neighbours_;
};

}  // namespace wigwag::detail::setup
