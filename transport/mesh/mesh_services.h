#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>

#include "core/log.h"
#include "core/mutex.h"
#include "transport/mesh/mesh.h"
#include "transport/resume/resend_buffer.h"

namespace wigwag::detail::mesh {

// Asks the mesh `to` to dial the mesh `from`, which cannot reach it.
struct ReverseConnect {
  std::uint64_t from = 0;
  std::uint64_t to = 0;
  std::uint64_t nonce = 0;
  std::uint64_t hopsLeft = 0;
};

class MeshPeer;

// What a peer needs of its mesh.
class MeshServices {
 public:
  virtual ~MeshServices() = default;

  // Guards the mesh and all its peers. The last four calls are made with it held.
  virtual Mutex& mutex() = 0;
  virtual const connect::DialContext& dialContext() = 0;
  virtual const transport::Providers& providers() = 0;
  virtual bool isTransportForced() = 0;
  virtual Clock::duration linkTimeout() = 0;
  virtual resume::ResendPool& resendPool() = 0;
  // Has the mesh's thread call `MeshPeer::advance` soon.
  virtual void wake() noexcept = 0;
  // Has the mesh's thread make this call once it has released the mutex.
  virtual void notify(std::function<void(MeshObserver&)> call) = 0;
  // The mesh looks after a peer only from now on, so that unused ones cost no time.
  virtual void activate(MeshPeer& peer) = 0;
  virtual void route(const ReverseConnect& request) = 0;
  virtual bool reserveDescriptors(std::size_t count) = 0;

  void warn(std::string_view text) { log(dialContext().log, LogLevel::kWarn, "{}", text); }

  // The place in `providers` of the first that can reach `peer`.
  std::size_t chooseProvider(const connect::Endpoint& peer) {
    std::size_t place = 0;
    while (!providers().at(place)->canReach(dialContext().self, peer)) ++place;
    return place;
  }
  std::size_t fallbackProvider(const connect::Endpoint& peer) {
    return isTransportForced() ? chooseProvider(peer) : providers().size() - 1;
  }
};

// What the two channels to a peer need of that peer. They call it with the mesh's mutex held, and
// none of these destroys them.
class ChannelOwner {
 public:
  virtual ~ChannelOwner() = default;

  // Runs a callback of the poller. If it throws, the peer is lost.
  virtual void guarded(const std::function<void()>& step) = 0;
  virtual void lose(Loss loss) = 0;
  // Has the observer get `onConnected`.
  virtual void notifyConnected() = 0;

  // Whether nothing holds the connections, and the data link has long carried nothing.
  virtual bool isUnused() = 0;
  // The control connection is about to be closed as unused. False if the link is in use again.
  virtual bool closeUnusedLink() = 0;

  virtual void onControlReconnected() = 0;
  virtual void onControlFrame(connect::Frame frame) = 0;
  // All of the peer's frames have been passed on, and no more will come.
  virtual void onControlEnded(Loss loss) = 0;
};

}  // namespace wigwag::detail::mesh
