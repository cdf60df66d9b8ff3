#pragma once

#include <chrono>
#include <memory>
#include <string_view>
#include <vector>

#include "python/backend/cuda/cuda_backend.h"
#include "python/backend/host/host_backend.h"

namespace wigwag::python {

// What shutting a process group down releases. A call shares it for as long as it runs.
class TorchGroup {
 public:
  static std::shared_ptr<TorchGroup> open(Communicator communicator,
                                          std::chrono::milliseconds timeout);

  // Those that this process has opened and not yet released.
  static std::vector<std::shared_ptr<TorchGroup>> all();

  host::HostBackend& host() noexcept { return host_; }

  // Null in a build without CUDA, where `requireCuda` throws.
  cuda::CudaBackend* cuda() const noexcept { return cuda_.get(); }
  cuda::CudaBackend& requireCuda() const;

  template <class Action>
  void forEachDevice(Action action) {
    if (cuda_) action(*cuda_);
    action(host_);
  }

  // These do nothing in a forked child, and throw no error of the group's.
  void abort(std::string_view reason);
  void drain();
  void drainCuda();
  void markFailureReported();  // or the library would print it when the group is released

  // An error that nobody has seen, of this group's calls or of any CUDA call, or else null.
  std::exception_ptr unseenError();

 private:
  TorchGroup(Communicator communicator, std::chrono::milliseconds timeout);

  // A forked child has none of the threads, and must leave the parent's connections and GPU alone.
  bool isInherited() const { return host_.isInherited(); }

  host::HostBackend host_;
  const std::unique_ptr<cuda::CudaBackend> cuda_;
};

}  // namespace wigwag::python
