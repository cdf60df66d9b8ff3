#include "gloo_cuda/group/path_choice.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>
#include <set>

namespace wigwag::detail::gpu::group {
namespace {

int ranksInContextOf(std::span<const devices::DeviceInfo> devices,
                     const devices::DeviceInfo& device) {
  return static_cast<int>(
      std::ranges::count(devices, device.context, &devices::DeviceInfo::context));
}

// A wait that is queued ahead of the signal that it waits for never ends. Each rank is left a
// second queue for its other work.
bool mustWaitOnHost(std::span<const devices::DeviceInfo> devices,
                    const devices::DeviceInfo& device) {
  const int ranks = ranksInContextOf(devices, device);
  return device.isHost || (ranks > 1 && 2 * ranks > device.queues);
}

bool sharesGpuWithProcess(std::span<const devices::DeviceInfo> devices,
                          const devices::DeviceInfo& device) {
  return std::ranges::any_of(devices, [&](const devices::DeviceInfo& other) {
    return !device.isHost && other.gpu == device.gpu && other.context != device.context;
  });
}

bool isAnyTimeSliced(std::span<const devices::DeviceInfo> devices) {
  return std::ranges::any_of(devices, std::bind_front(sharesGpuWithProcess, devices));
}

}  // namespace

std::string PathChoice::describe() const {
  if (usesNccl()) return "NCCL";
  constexpr std::array kPaths = {"the direct path", "the fused path", "the proxy path"};
  constexpr std::array kWaits = {"in kernels", "in the stream", "on the host"};
  return fmt::format("{}, and wait {}", kPaths.at(static_cast<std::size_t>(path)),
                     kWaits.at(static_cast<std::size_t>(waiting)));
}

// NCCL blocks a thread in the driver now and then, and with it the other ranks of its process.
bool wantsNccl(std::span<const devices::DeviceInfo> devices, const Options& options) {
  if (options.cudaPath != CudaPath::kAuto) return options.cudaPath == CudaPath::kNccl;
  std::set<std::array<char, 16>> gpus;
  std::set<std::uint64_t> processes;
  const auto hasItsOwn = [&](const devices::DeviceInfo& device) {
    return !device.isHost && gpus.insert(device.gpu).second &&
           processes.insert(device.process).second;
  };
  return devices.size() > 1 && options.transport == Transport::kAuto &&
         std::ranges::all_of(devices, hasItsOwn);
}

std::string whyNcclIsBarred(const Options& options, bool spansHosts) {
  if (!spansHosts) return "";
  if (!options.tlsCertificate.empty()) return "TLS is on, and NCCL does not encrypt";
  const auto isSet = [](const char* variable) { return std::getenv(variable) != nullptr; };
  if (options.networkInterface.empty() || isSet("NCCL_SOCKET_IFNAME") ||
      (isSet("GLOO_SOCKET_IFNAME") && !isSet("WIGWAG_INTERFACE"))) {
    return "";
  }
  return "WIGWAG_INTERFACE keeps the job to some networks, and NCCL_SOCKET_IFNAME is not set to do "
         "the same for NCCL";
}

PathChoice chooseNccl(std::span<const devices::DeviceInfo> devices, int rank) {
  return {.path = PathChoice::Path::kNccl,
          .isTimeSliced = isAnyTimeSliced(devices),
          .ranksInContext = ranksInContextOf(devices, devices[static_cast<std::size_t>(rank)])};
}

PathChoice choosePath(std::span<const devices::DeviceInfo> devices, std::span<const int> hostOf,
                      int rank, CudaPath wanted) {
  const devices::DeviceInfo& own = devices[static_cast<std::size_t>(rank)];
  const bool kernelsSynchronise =
      std::ranges::max(hostOf) == 0 && devices.size() <= protocol::kMaxPeers;
  const bool isOneGpu = std::ranges::all_of(devices, [&](const devices::DeviceInfo& device) {
    return !device.isHost && device.gpu == own.gpu;
  });
  if (wanted == CudaPath::kDirect && !(kernelsSynchronise && isOneGpu)) {
    throw SetupError(fmt::format(
        "set-up on rank {}: WIGWAG_CUDA_PATH=direct needs all ranks, {} at most, on one GPU and "
        "able to share host memory",
        rank, protocol::kMaxPeers));
  }

  PathChoice choice;
  choice.ranksInContext = ranksInContextOf(devices, own);
  choice.isTimeSliced = isAnyTimeSliced(devices);
  if (!kernelsSynchronise) {
    choice.path = PathChoice::Path::kProxy;
  } else if (isOneGpu && (wanted == CudaPath::kAuto || wanted == CudaPath::kDirect)) {
    choice.path = PathChoice::Path::kDirect;
    choice.isOneContext = !choice.isTimeSliced;
  }
  // A kernel that spins opens no gates, so where ranks' kernels synchronise, all wait in the
  // stream or none.
  if (kernelsSynchronise ? choice.isTimeSliced : sharesGpuWithProcess(devices, own)) {
    choice.waiting = PathChoice::Waiting::kInStream;
  }
  if (mustWaitOnHost(devices, own)) choice.waiting = PathChoice::Waiting::kOnHost;
  return choice;
}

}  // namespace wigwag::detail::gpu::group
