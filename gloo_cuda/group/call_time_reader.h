#pragma once

#include <optional>
#include <span>
#include <vector>

#include "communicator/fault/group_health.h"
#include "gloo_cuda/protocol/layout.h"

namespace wigwag::detail::gpu::group {

// Tells a group's status::Activity of the calls that its kernels have run, or are waiting in. It is
// not for the proxy path, where the proxy's own calls tell that. One thread at a time.
class CallTimeReader {
 public:
  CallTimeReader(fault::GroupHealth& health, const protocol::HostControl& control)
      : health_(health), control_(control) {}

  void poll();

 private:
  // How far one of the kernels' rings has been read.
  struct Cursor {
    Word ended = 0;   // the number of a call
    Word latest = 0;  // the device's time
  };

  template <class OnNews>
  void read(std::span<const protocol::CallTimes> ring, Cursor& cursor, OnNews onNews);
  Clock::time_point onHost(Word time) const;
  void noteCollective(const protocol::CallTimes& call);
  void noteMessage(const protocol::CallTimes& call);

  fault::GroupHealth& health_;
  const protocol::HostControl& control_;
  Cursor collectives_;
  Cursor messages_;
  std::optional<fault::BlockedCallers::Entry> messageWait_;
  // The host's time minus the device's, at the latest polls that found news. The least is nearest.
  std::vector<Clock::duration> offsets_;
};

}  // namespace wigwag::detail::gpu::group
