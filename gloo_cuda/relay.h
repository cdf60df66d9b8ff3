#pragma once

#include <wigwag/communicator.h>

#include <atomic>
#include <thread>
#include <vector>

#include "communicator/call.h"
#include "gloo_cuda/workspace.h"

namespace wigwag::detail::gpu {

// The thread that stands between a rank's kernels and the host's transports. A kernel tells it
// which call the stream has come to, so it serves graphs like any other call. It never calls CUDA.
class Relay {
 public:
  // `leaders` may be null. A failure there fails `ranks`.
  Relay(Communicator& ranks, Communicator* leaders, const Workspace& workspace);
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;
  // No call may be in flight, unless `ranks` has failed.
  ~Relay();

 private:
  void serve() noexcept;
  bool serveCall();
  bool awaitKernel(Word round);
  void answer(Word round);

  void exchange(std::uint32_t window, const std::byte* input, std::byte* output);
  void compareLengths();
  Call bringContributions(const CallMaker& make, ConstBuffer input, std::byte* output);
  void collect(std::uint32_t window, const std::byte* input, std::byte* output);
  std::size_t inWindow(std::size_t total, std::uint32_t window) const;

  Communicator& ranks_;
  Communicator* const leaders_;
  const Workspace& workspace_;
  const Addresses& at_;

  Word round_ = 0;
  Plan plan_;
  std::vector<std::size_t> partBytes_;
  std::vector<std::size_t> counts_;
  std::vector<std::size_t> contributions_;

  std::atomic<bool> isClosing_ = false;
  std::thread thread_;
};

}  // namespace wigwag::detail::gpu
