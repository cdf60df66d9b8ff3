#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "transport/link.h"
#include "transport/poller.h"
#include "transport/verbs/ring_pool.h"

namespace wigwag::detail::verbs {

// Makes the RDMA link to one peer, by talking to its twin over the control connection. Either side
// may begin, or both, and they reach the same outcome. It is guarded as its poller is.
class Negotiation {
 public:
  // They must not destroy the negotiation.
  struct Hooks {
    std::function<void(std::string_view message)> send;
    std::function<void(std::unique_ptr<Link> link, const std::string& rails)> onLink;
    std::function<void(const std::string& why)> onRefusal;
    // Runs a step that the poller calls for, and treats what it throws as it does for `onMessage`.
    std::function<void(const std::function<void()>& step)> guard;
  };

  // What this side brings. With no rings it refuses, because of `whyNot`.
  struct Means {
    Devices devices;
    std::shared_ptr<RingPool> rings;
    std::shared_ptr<Pins> pins;
    std::string whyNot;
  };

  // Begins at once, so the hooks may be called before it returns.
  static std::unique_ptr<Negotiation> begin(Means means, Poller& poller, Hooks hooks);

  virtual ~Negotiation() = default;

  // Throws Error if the peer breaks the protocol, or if the agreed link cannot be made.
  virtual void onMessage(std::string_view message) = 0;

  // Ends the negotiation, or the link that it made. A device does not tell of a peer's death.
  virtual void onPeerLost() noexcept = 0;
};

}  // namespace wigwag::detail::verbs
