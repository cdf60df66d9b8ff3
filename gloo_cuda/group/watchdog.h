#pragma once

#include <array>
#include <thread>

#include "communicator/fault/group_health.h"
#include "core/mutex.h"
#include "gloo_cuda/group/call_time_reader.h"
#include "gloo_cuda/group/workspace.h"
#include "gloo_cuda/nccl/nccl_watch.h"
#include "gloo_cuda/proxy/proxy.h"

namespace wigwag::detail::gpu::group {

// The thread that passes failures between a rank's kernels and its GroupHealth, in both directions,
// and gives a deadline to the waits that have none. It also takes the kernels' times to the job's
// status. It never calls CUDA.
class Watchdog {
 public:
  // `proxy` and `nccl` may be null.
  Watchdog(fault::GroupHealth& health, const Workspace& workspace, const proxy::Proxy* proxy,
           nccl::NcclWatch* nccl);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  // Passes the group's timeout on to the kernels.
  void updateTimeout();

 private:
  // Tells how long a word has kept one value other than 0.
  class StallTimer {
   public:
    Clock::duration observe(Word value);

   private:
    Word value_ = 0;
    Clock::time_point since_;
  };

  void watch() noexcept;
  bool sleep();  // false once the watchdog is closing
  void poll();
  void watchGates(bool hasDepartures);
  Word departures() const;

  fault::GroupHealth& health_;
  const Workspace& workspace_;
  const proxy::Proxy* const proxy_;
  nccl::NcclWatch* const nccl_;

  CallTimeReader callTimes_{health_, workspace_.control()};
  std::array<StallTimer, protocol::kEnds> gates_;
  StallTimer report_;

  Mutex mutex_;
  ConditionVariable woken_;
  bool isClosing_ WIGWAG_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace wigwag::detail::gpu::group
