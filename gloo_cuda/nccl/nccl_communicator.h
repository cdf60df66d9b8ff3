#pragma once

#include <wigwag/communicator.h>

#include <functional>
#include <memory>
#include <string>

#include "gloo_cuda/nccl/nccl_api.h"

namespace wigwag::detail::gpu::nccl {

// Owns NCCL's side of a group. Thread-safe, but one thread at a time launches.
//
// An abort frees a communicator, so no thread may be inside it. NCCL's answer is a non-blocking
// communicator, but that starts a thread for every call, which takes five times the call's own
// time. So there are two, split with `splitShare`, which gives them one abort flag:
//
// The *control* communicator is non-blocking and runs no calls. It is the one that is aborted, and
// that ends the kernels and the waits of both. The *data* communicator is blocking and runs all
// calls. It is freed only with this object.
//
// Freeing either may wait for the stream or for the host's other ranks, so a thread does it.
class NcclCommunicator {
 public:
  // What `launch` lends its caller. It keeps the first error.
  struct Group {
    template <class Function, class... Arguments>
    void add(Function* NcclApi::* function, Arguments... arguments) {
      keep((api.*function)(arguments..., comm, stream));
    }
    void keep(Result next) { result = result == Result::kSuccess ? next : result; }

    const NcclApi& api;
    Comm* comm;
    devices::Stream stream;
    Result result = Result::kSuccess;
  };

  // Why the ranks have no communicator. All of them get the same.
  struct Refusal {
    int rank = 0;
    std::string reason;
  };

  // A collective. `barred` is why this rank must not use NCCL, or empty. Gives null, and fills
  // `refusal`, if a rank cannot.
  static std::unique_ptr<NcclCommunicator> form(Communicator& ranks, devices::Device& device,
                                                const std::string& barred, Refusal& refusal);

  NcclCommunicator(const NcclApi& api, devices::DeviceScope scope);
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  // No graph may hold a call, and none may be in flight unless it has been aborted.
  ~NcclCommunicator();

  // Runs `enqueue` as one group of NCCL's. That waits for the peers if NCCL has to connect to them.
  // False if it fails or has been aborted.
  bool launch(devices::Stream stream, const std::function<void(Group&)>& enqueue);

  // NCCL's error, or empty. It has one whenever a rank has left, which harms no call that has
  // ended.
  std::string error();
  bool hasFailedToLaunch() const;

  // Makes its kernels end, now and later, as if they had done their work. Does not wait or call
  // CUDA.
  void abort();

 private:
  struct State;

  bool sendFirstBytes(Communicator& ranks, devices::Device& device, Refusal& refusal);
  bool allSucceed(Communicator& ranks, const std::function<bool()>& isDone, Refusal& refusal);

  const std::shared_ptr<State> state_;
};

}  // namespace wigwag::detail::gpu::nccl
