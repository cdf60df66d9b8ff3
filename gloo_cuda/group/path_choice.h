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
  };

  enum class Waiting : std::uint8_t {
    kInKernel,  // the fastest, while the peers' kernels can run at the same time
    kInStream,  // between kernels, which leaves the GPU to other processes
    kOnHost,    // the caller blocks, which is right even if all work runs one item at a time
  };

  Path path = Path::kFused;
  bool isOneContext = false;  // direct, and between threads
  bool isTimeSliced = false;  // some GPU serves several processes, so each barrier is slow
  bool usesNccl = false;      // for what NCCL can do; the path serves for the rest

  // This rank's own.
  Waiting waiting = Waiting::kInKernel;
  int ranksInContext = 1;

  bool usesProxy() const { return path == Path::kProxy; }
  std::string describe() const;
};

// Whether NCCL is worth loading: `choosePath` would take it if every rank had it.
bool wantsNccl(std::span<const devices::DeviceInfo> devices, std::span<const int> hostOf,
               CudaPath wanted);

// Throws SetupError if `wanted` is not possible.
PathChoice choosePath(std::span<const devices::DeviceInfo> devices, std::span<const int> hostOf,
                      int rank, CudaPath wanted);

}  // namespace wigwag::detail::gpu::group
