#pragma once

#include <wigwag/communicator.h>

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "gloo_cuda/nccl/nccl_api.h"

namespace wigwag::detail::gpu::nccl {

// Owns NCCL's communicator over a whole group, and keeps to NCCL's rules for it. Thread-safe.
//
// No thread may be inside NCCL when a communicator is revoked or aborted. So this one is
// non-blocking: its calls return at once, and are then polled. An abort waits until all graphs that
// hold the communicator are gone, and a destroy for the other ranks of the host, so both have a
// thread.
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

  // A collective. `barred` is why this rank must not use NCCL, or empty. It also sends two bytes
  // through NCCL, whose set-up does not try the network. Gives null, and fills `refusal`, if a rank
  // cannot.
  static std::unique_ptr<NcclCommunicator> form(Communicator& ranks, devices::Device& device,
                                                const std::string& barred, Refusal& refusal);

  NcclCommunicator(const NcclApi& api, devices::DeviceScope scope);
  NcclCommunicator(const NcclCommunicator&) = delete;
  NcclCommunicator& operator=(const NcclCommunicator&) = delete;
  // No call may be in flight, unless it has been revoked.
  ~NcclCommunicator();

  // Runs `enqueue` as one group of NCCL's, and waits until that is on the stream. That needs the
  // peers if NCCL has to connect to them. False if it fails or is revoked; nothing more reaches the
  // stream then. `whileWaiting` must not throw.
  bool launch(devices::Stream stream, bool isCaptured, const std::function<void(Group&)>& enqueue,
              const std::function<void()>& whileWaiting);

  // NCCL's error, or empty. It has one whenever a rank has left, which harms no call that has
  // ended.
  std::string error();
  bool hasFailedToLaunch() const;

  // Makes its kernels end, now and later, as if they had done their work. Does not wait or call
  // CUDA.
  void revoke();

 private:
  struct State;

  std::optional<bool> outcome();
  bool allSucceed(Communicator& ranks, const std::function<bool()>& isDone, Refusal& refusal);

  const std::shared_ptr<State> state_;
};

}  // namespace wigwag::detail::gpu::nccl
