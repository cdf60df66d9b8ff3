#pragma once

#include <gtest/gtest.h>

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <functional>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <vector>

#include "core/wait.h"
#include "transport/mesh/mesh.h"

namespace wigwag::detail::transport {

inline constexpr std::chrono::seconds kTestTimeout{60};

// For what no event tells of.
inline void pollUntilTrue(const std::function<bool()>& isSo) {
  if (!waitUntil(isSo, deadlineAfter(kTestTimeout))) throw std::runtime_error("the wait timed out");
}

// A mesh that records what it is told.
class TestMesh : private mesh::MeshObserver {
 public:
  explicit TestMesh(const Options& options = {}) : TestMesh(options, builtInProviders(options)) {}
  TestMesh(const Options& options, Providers providers)
      : budget(options.memoryLimit), mesh_(options, *this, std::move(providers), budget) {}

  MemoryBudget budget;

  mesh::Mesh* operator->() { return &mesh_; }

  // Waits for something that changes only with an event of this mesh.
  void await(const std::function<bool()>& isSo) {
    std::unique_lock lock(mutex_);
    if (!changed_.wait_for(lock, kTestTimeout, isSo))
      throw std::runtime_error("the wait timed out");
  }

  Link& awaitLink(mesh::Peer& peer) {
    await([&] { return peer.link() != nullptr || peer.loss(); });
    if (peer.link() == nullptr) throw std::runtime_error("no link: " + peer.loss().value().detail);
    return *peer.link();
  }

  void awaitControl(mesh::Peer& peer) {
    peer.connectControl();
    await([&] { return peer.isControlConnected() || peer.loss(); });
    if (const auto loss = peer.loss()) throw std::runtime_error("lost: " + loss->detail);
  }

  mesh::Loss awaitLoss(const mesh::Peer& peer) {
    await([&] { return losses_.contains(&peer); });
    const std::lock_guard lock(mutex_);
    return losses_.at(&peer);
  }

  std::vector<std::string> awaitMessages(std::size_t count) {
    await([&] { return messages_.size() >= count; });
    const std::lock_guard lock(mutex_);
    return messages_;
  }

  // All that are lost or were never connected.
  void forgetPeers() {
    record([&] { mustForget_ = true; });
    mesh_.admit({});  // wakes its thread
    await([&] { return !mustForget_; });
  }

  // While this is held, the mesh's thread stops at its next event, as if its process were stopped.
  std::unique_lock<std::mutex> stall() { return std::unique_lock(mutex_); }

  int connections() {
    const std::lock_guard lock(mutex_);
    return connections_;
  }

 private:
  void record(const std::function<void()>& change) {
    const std::lock_guard lock(mutex_);
    change();
    changed_.notify_all();
  }

  void onMessage(mesh::Peer& from, std::string_view message) override {
    record([&] {
      EXPECT_FALSE(losses_.contains(&from)) << "a message came after the loss";
      messages_.emplace_back(message);
    });
  }
  void onDrainRequest(mesh::Peer& /*from*/) override {}
  void onLoss(mesh::Peer& peer, const mesh::Loss& loss) override {
    record([&] { EXPECT_TRUE(losses_.emplace(&peer, loss).second) << "a loss came twice"; });
  }
  void onConnected(mesh::Peer& /*peer*/) override {
    record([&] { ++connections_; });
  }
  Deadline onTick(Clock::time_point /*now*/) override {
    if (mustForget_ && mesh_.forgetPeers([](const mesh::Peer&) { return true; })) {
      record([&] {
        mustForget_ = false;
        losses_.clear();
      });
    }
    return Deadline::max();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<std::string> messages_;
  std::map<const mesh::Peer*, mesh::Loss> losses_;
  int connections_ = 0;
  std::atomic<bool> mustForget_ = false;
  mesh::Mesh mesh_;
};

// How two ranks are placed, which decides the kind of each connection.
struct Placement {
  const char* name;
  Transport transport;
  bool hostsDiffer;
  const char* certificates = nullptr;  // the folder, for TLS

  Options optionsOf(int rank) const {
    Options options;
    options.transport = transport;
    if (hostsDiffer) options.hostId = std::to_string(rank);
    if (certificates != nullptr) {
      options.tlsCertificate = std::string(certificates) + "rank.pem";
      options.tlsAuthority = std::string(certificates) + "authority.crt";
    }
    return options;
  }
};

inline constexpr Placement kShm{"Shm", Transport::kAuto, false};
inline constexpr Placement kForcedTcp{"ForcedTcp", Transport::kTcp, false};
inline constexpr Placement kTwoHosts{"TwoHosts", Transport::kAuto, true};
#ifdef WIGWAG_CERTIFICATES
inline constexpr Placement kTls{"Tls", Transport::kAuto, true, WIGWAG_CERTIFICATES};
#endif

inline std::string nameOfPlacement(const testing::TestParamInfo<Placement>& info) {
  return info.param.name;
}

// What the set-up of a group does, up to the point of connecting.
inline void introduce(TestMesh& one, TestMesh& other) {
  const std::vector members{one->self(), other->self()};
  one->admit(members);
  other->admit(members);
  one->peer(connect::Endpoint::parse(other->self().serialise()));
  other->peer(connect::Endpoint::parse(one->self().serialise()));
}

struct MeshPair {
  explicit MeshPair(const Placement& placement)
      : a(placement.optionsOf(0)), b(placement.optionsOf(1)) {
    introduce(a, b);
  }

  TestMesh a;
  TestMesh b;
  mesh::Peer& aToB = a->peer(b->self());
  mesh::Peer& bToA = b->peer(a->self());
};

}  // namespace wigwag::detail::transport
