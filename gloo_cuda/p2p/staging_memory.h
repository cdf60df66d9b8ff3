#pragma once

#include <atomic>
#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "core/mutex.h"
#include "core/os/system.h"
#include "gloo_cuda/devices/device.h"

namespace wigwag::detail::gpu::p2p {

// The GPU memory in which a process's sends wait for receivers on the same GPU. All of its groups
// share it. Thread-safe.
class StagingMemory {
 public:
  // That of the device's context. It is allocated if there is none.
  static std::shared_ptr<StagingMemory> of(devices::Device& device, std::size_t bytes);

  StagingMemory(devices::Device& device, std::size_t bytes);

  Word id() const { return id_; }  // never 0
  const devices::Memory& memory() const { return memory_; }
  const std::string& handle() const { return handle_; }

  // The offset of the first gap that is large enough, if there is one.
  std::optional<std::size_t> take(std::size_t bytes);
  void giveBack(std::size_t offset);

  // A send has failed. Its receiver may not know that yet and still read it, so its part is never
  // given back. Groups that ask later get new memory.
  void noteFailure() { isRetired_ = true; }

 private:
  const Word id_ = os::randomId();
  const std::size_t bytes_;
  const devices::Memory memory_;
  const std::string handle_;
  std::atomic<bool> isRetired_ = false;
  Mutex mutex_;
  std::map<std::size_t, std::size_t> taken_ WIGWAG_GUARDED_BY(mutex_);  // from start to end
};

}  // namespace wigwag::detail::gpu::p2p
