#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "transport/channel.h"
#include "transport/dial.h"
#include "transport/tcp/striped_link.h"

namespace wigwag::detail {

// Gives the StripedLink to one peer more stripes once it carries bulk, and watches over them.
//
// Each side says kWantStripes on the control connection if it can spare the descriptors. When both
// have, the side that dialled the link dials the stripes, and each side tells the other of every
// stripe that it has attached. A stripe that cannot be had is done without.
//
// It is guarded by the mesh's mutex.
class Striping {
 public:
  struct Hooks {
    std::function<void(FrameType, std::string_view)> tellPeer;
    std::function<bool(std::size_t descriptors)> reserve;
    // Has `advance` called soon. This one runs on the thread that uses the link, with no lock.
    std::function<void()> wake;
  };

  Striping(const DialContext& context, Hooks hooks);

  // `dialledAt` is given on the side that dialled `first`. The link and this object must end
  // together.
  std::unique_ptr<Link> makeLink(std::unique_ptr<Conduit> first,
                                 const std::optional<SocketAddress>& dialledAt);

  // Takes kWantStripes and kHasStripe.
  void hear(const Frame& frame);
  // Takes a connection on which the peer has proved itself, and tells it the verdict.
  void accept(std::uint64_t index, std::unique_ptr<Channel> channel);

  void advance(const Endpoint& peer, bool isTick);
  bool needsTicks() const { return !dials_.empty(); }
  void stopDialling() noexcept { dials_.clear(); }

  // Throws Error if the path of a stripe has been cut. Heartbeats take only one of the paths.
  void checkPaths(Clock::time_point now);

 private:
  struct Path {
    const FileDescriptor* socket;
    Clock::time_point lastWell;
  };

  void startDials(const Endpoint& peer, const SocketAddress& first);
  void attach(std::uint64_t index, Channel& channel);
  void logMiss(std::string_view why) const;

  const DialContext& context_;
  Hooks hooks_;
  StripedLink* link_ = nullptr;
  std::vector<Path> paths_;
  std::optional<SocketAddress> toDial_;

  std::atomic<bool> carriesBulk_{false};
  bool peerWants_ = false;
  std::optional<bool> canSpare_;
  std::map<std::uint64_t, Dial> dials_;
};

}  // namespace wigwag::detail
