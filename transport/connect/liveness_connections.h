#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>

#include "transport/connect/dial.h"

namespace wigwag::detail::connect {

// Connections to other meshes that carry nothing, and are held only to see them end. They leave no
// trace in either mesh, so they suit ranks that may turn out to be no peers. One thread uses it.
class LivenessConnections {
 public:
  enum class State : std::uint8_t {
    kDialling,
    kHeld,
    kReleased,  // the other mesh lives, and does not offer that key, or no longer does
    kCut,       // it ended with no goodbye: proof of death
    kGone,      // it was never held: that mesh was in this network namespace, and is no more
  };

  // `tls` may be null, and must outlive this object.
  LivenessConnections(Endpoint self, const Tls* tls);

  // Dials the mesh that offers `key`, unless that has been done.
  void hold(const Endpoint& target, std::uint64_t key);
  void drop(std::uint64_t key) { connections_.erase(key); }
  std::size_t size() const { return connections_.size(); }

  // Does what can be done now. Like `hold`, it throws if this rank is out of resources.
  void poll();
  std::optional<State> stateOf(std::uint64_t key) const;

 private:
  struct Connection {
    State state = State::kDialling;
    std::unique_ptr<Dial> dial;
    std::unique_ptr<FramedSocket> socket;

    void advance(bool isTick);
    void read();
  };

  Poller poller_;
  const Endpoint self_;
  const DialContext context_;
  std::map<std::uint64_t, Connection> connections_;
  Deadline nextTick_;
};

}  // namespace wigwag::detail::connect
