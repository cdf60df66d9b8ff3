#pragma once

// Stands for NCCL on the simulated device. A test fails if Wigwag breaks one of NCCL's rules for
// threads, non-blocking calls, abort and destroy. It has NCCL's dangers too: the first call
// of a kind waits for the peers, a mismatch goes unnoticed, and an aborted kernel sends rubbish.

#include <atomic>
#include <functional>

#include "gloo_cuda/nccl/nccl_api.h"

namespace wigwag::test {

struct SimulatedNccl {
  static const detail::gpu::nccl::NcclApi& api();
  // The one of the process. A test puts back what it changes.
  static SimulatedNccl& get();

  // Faults.
  std::atomic<int> rankThatCannotSetUp = -1;
  std::atomic<bool> dropsAllData = false;   // as behind a firewall
  std::atomic<bool> isNetworkDown = false;  // the same, but NCCL has an error
  std::atomic<bool> destroysTogether =
      false;  // a destroy waits for the other ranks', as on one host

  // Counts, over all ranks.
  std::atomic<int> groups = 0;
  std::atomic<int> calls = 0;
  std::atomic<int> communicators = 0;  // that have not been freed
};

// What it needs of the simulated device. A kernel that is captured lives as long as its graph.
void launchOnSimulatedStream(detail::gpu::devices::Stream stream, std::function<void()> kernel);
bool isSimulatedStreamCaptured(detail::gpu::devices::Stream stream);

}  // namespace wigwag::test
