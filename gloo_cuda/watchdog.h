#pragma once

#include <array>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "communicator/monitor.h"
#include "gloo_cuda/nccl/nccl_group.h"
#include "gloo_cuda/workspace.h"

namespace wigwag::detail::gpu {

// The thread that carries bad news between a rank's kernels and its monitor, in both directions,
// and gives a deadline to the waits that have none. It calls CUDA only to abort NCCL, after it has
// released every other wait.
class Watchdog {
 public:
  // `nccl` may be null.
  Watchdog(Monitor& monitor, const Workspace& workspace, bool isRelayed, NcclGroup* nccl);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  // Passes the monitor's timeout on to the kernels.
  void updateTimeout();

 private:
  // Tells how long a word has kept one value other than 0.
  class Stall {
   public:
    Clock::duration observe(Word value);

   private:
    Word value_ = 0;
    Clock::time_point since_;
  };

  void watch() noexcept;
  bool rest();
  void look();
  void watchGates(bool hasDepartures);
  void watchNccl();
  Word departures() const;
  Clock::duration patience() const;

  Monitor& monitor_;
  const Workspace& workspace_;
  const bool isRelayed_;
  NcclGroup* const nccl_;

  std::array<Stall, kEnds> gates_;
  Stall handover_;
  Stall ncclError_;
  Stall report_;

  std::mutex mutex_;
  std::condition_variable woken_;
  bool isClosing_ = false;
  std::thread thread_;
};

}  // namespace wigwag::detail::gpu
