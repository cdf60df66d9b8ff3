#pragma once

#include <wigwag/options.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "transport/verbs/negotiation.h"

namespace wigwag::detail {

// One rank's use of RDMA devices. Peers are named by Endpoint::id. Thread-safe.
class Rdma {
 public:
  using Peers = std::span<const std::uint64_t>;
  using Rings = std::shared_ptr<verbs::RingPool>;

  struct Need {
    std::size_t least = 0;
    std::size_t preferred = 0;
  };

  struct Status {
    bool isUsed = false;
    std::string detail;  // the rails, once the link is up, or why RDMA is not used
  };

  // Loads and opens nothing.
  explicit Rdma(const Options& options);

  // A group's set-up makes the next four calls, in this order.

  // Those of `peers` that no earlier group has settled.
  std::vector<std::uint64_t> unsettled(Peers peers) const;
  // The memory to pin for them. Opens the devices, and throws SetupError, saying why, if none
  // serves, or ArgumentError if Options::rdmaDevices is wrong.
  Need needFor(Peers peers);
  // Makes do with less than `bytes` if the limit on locked memory leaves enough to be of use.
  // Otherwise throws ResourceError, with the limit and the need.
  Rings pinRings(Peers peers, std::size_t bytes);
  // With null `rings`, these peers are not reached by RDMA, because of `whyNot`.
  void settle(Peers peers, const Rings& rings, const std::string& whyNot = {});

  Status statusOf(std::uint64_t peer) const;

  // Call it once for a peer: to make its link if `statusOf(peer).isUsed`, or for its first message.
  // This object must outlive the result.
  std::unique_ptr<verbs::Negotiation> negotiate(std::uint64_t peer, Poller& poller,
                                                verbs::Negotiation::Hooks hooks);

  verbs::Pins& pins() noexcept { return *pins_; }

 private:
  struct Terms {
    Rings rings;
    Status status;
  };

  void record(std::uint64_t peer, Status status);

  const std::string deviceNames_;
  const bool wantsEncryption_;
  const std::shared_ptr<verbs::Pins> pins_ = std::make_shared<verbs::Pins>();
  mutable std::mutex mutex_;
  verbs::Devices devices_;
  std::map<std::uint64_t, Terms> terms_;
};

// A line for each RDMA port of this host, with its best address or why it is not used; or one line
// that says why there are none.
std::vector<std::string> describeRdmaPorts(const Options& options);

}  // namespace wigwag::detail
