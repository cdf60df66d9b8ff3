#pragma once

#include <wigwag/communicator.h>

#include <atomic>
#include <thread>
#include <vector>

#include "communicator/call/call.h"
#include "communicator/fault/group_health.h"
#include "gloo_cuda/group/workspace.h"

namespace wigwag::detail::gpu::proxy {

// The thread that runs the host's collectives and messages on a rank's slots, for the proxy path.
// A kernel tells it which call the stream has reached, so it serves graphs like any other call. It
// never calls CUDA. protocol/proxy.h is the kernel's side.
class Proxy {
 public:
  Proxy(Communicator& ranks, const group::Workspace& workspace);
  Proxy(const Proxy&) = delete;
  Proxy& operator=(const Proxy&) = delete;
  // No call may be in flight, unless `ranks` has failed.
  ~Proxy();

  // Whether it is in a call. If that call fails, the proxy fails the group and stops the kernels.
  bool isServing() const { return isServing_; }

 private:
  void serve() noexcept;
  bool serveCall();
  bool awaitKernel(Word round);
  void signalKernel(Word round);

  void exchange(std::uint32_t slice, const std::byte* input, std::byte* output);
  void compareMessages();
  CollectiveOp gatherContributions(ConstBuffer input, std::byte* output);
  void collect(std::uint32_t slice, const std::byte* input, std::byte* output);

  Communicator& ranks_;
  fault::GroupHealth& health_;
  const group::Workspace& workspace_;
  const protocol::Addresses& at_;

  Word round_ = 0;
  KernelPlan plan_;
  std::vector<std::size_t> partBytes_;
  std::vector<std::size_t> counts_;
  std::vector<std::size_t> contributions_;

  std::atomic<bool> isServing_ = false;
  std::atomic<bool> isClosing_ = false;
  std::thread thread_;
};

}  // namespace wigwag::detail::gpu::proxy
