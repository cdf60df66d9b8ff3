#pragma once

#include <wigwag/options.h>

#include <cstdint>
#include <span>
#include <string>

#include "gloo_cuda/devices/device.h"

namespace wigwag::detail::gpu::group {

// How one rank's calls travel and wait. All ranks get the same, except where a field says not.
struct PathChoice {
  enum class Path : std::uint8_t {
    kDirect,  // the slots lie in the memory of the one GPU
    kFused,   // they lie in pinned memory that the ranks of the one host share
    kProxy,   // they are the rank's own, and its proxy runs the host's collectives on them
    kNccl,    // there are none, and NCCL moves the data
  };

  enum class Waiting : std::uint8_t {
    kInKernel,  // the fastest, while the peers' kernels can run at the same time
    kInStream,  // between kernels, which leaves the GPU to other processes
    kOnHost,    // the caller blocks, which is right even if all work runs one item at a time
  };

  Path path = Path::kFused;
  bool isOneContext = false;  // direct, and between threads
  bool isTimeSliced = false;  // some GPU serves several processes, so each barrier is slow

  // This rank's own.
  Waiting waiting = Waiting::kInKernel;
  int ranksInContext = 1;

  bool usesProxy() const { return path == Path::kProxy; }
  bool usesNccl() const { return path == Path::kNccl; }
  std::string describe() const;
};

// Whether the ranks try NCCL. If that cannot be set up, they take the path of `choosePath`.
bool wantsNccl(std::span<const devices::DeviceInfo> devices, const Options& options);

// Why this rank must keep its data off NCCL's network. Empty if it need not.
std::string whyNcclIsBarred(const Options& options, bool spansHosts);

PathChoice chooseNccl(std::span<const devices::DeviceInfo> devices, int rank);

// Throws SetupError if `wanted` is not possible.
PathChoice choosePath(std::span<const devices::DeviceInfo> devices, std::span<const int> hostOf,
                      int rank, CudaPath wanted);

}  // namespace wigwag::detail::gpu::group
