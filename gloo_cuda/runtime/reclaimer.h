#pragma once

#include <functional>
#include <memory>

#include "core/mutex.h"

namespace wigwag::detail::gpu::runtime {

// Freeing CUDA memory waits for all kernels of the process, and keeps other threads from launching
// meanwhile. If one of those kernels waits for a rank that has yet to launch, nothing moves again.
// So memory is freed only while no communicator has a call in flight, and is kept until then.
class Reclaimer {
 public:
  // While it lives, memory is freed only with `launches` locked and `isQuiet` true.
  struct Registration {
    Registration(Mutex& ofLaunches, std::function<bool()> check);
    Registration(const Registration&) = delete;
    Registration& operator=(const Registration&) = delete;
    ~Registration();

    Mutex& launches;
    const std::function<bool()> isQuiet;
  };

  // Runs `release` now if it may, or else in a later sweep.
  static void free(std::function<void()> release);

  // Leaves `object` for a sweep to drop, once `isReady` holds. Neither calls CUDA nor blocks.
  static void adopt(std::shared_ptr<void> object, std::function<bool()> isReady = {});

  static void sweep();

  // Whether no communicator has a call in flight at this moment. Never blocks.
  static bool isQuiet();
};

}  // namespace wigwag::detail::gpu::runtime
