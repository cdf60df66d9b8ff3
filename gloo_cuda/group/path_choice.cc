#include "gloo_cuda/group/path_choice.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <array>
#include <map>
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

}  // namespace

std::string PathChoice::describe() const {
  constexpr std::array kPaths = {"the direct path", "the fused path", "the proxy path"};
  constexpr std::array kWaits = {"in kernels", "in the stream", "on the host"};
  return fmt::format("{}{}, and wait {}", usesNccl ? "NCCL and " : "",
                     kPaths.at(static_cast<std::size_t>(path)),
                     kWaits.at(static_cast<std::size_t>(waiting)));
}

bool wantsNccl(std::span<const devices::DeviceInfo> devices, std::span<const int> hostOf,
               CudaPath wanted) {
  if (wanted != CudaPath::kAuto) return wanted == CudaPath::kNccl;
  std::map<int, std::set<std::array<char, 16>>> gpusOfHost;
  std::set<std::uint64_t> processes;
  for (std::size_t rank = 0; rank < devices.size(); ++rank) {
    const devices::DeviceInfo& device = devices[rank];
    if (!device.canRunNccl || !gpusOfHost[hostOf[rank]].insert(device.gpu).second) return false;
    // A launch that blocks would keep the shared mutex from the very thread that it waits for.
    if (!processes.insert(device.process).second) return false;
  }
  return gpusOfHost.size() < devices.size();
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
  choice.isTimeSliced = std::ranges::any_of(devices, [&](const devices::DeviceInfo& device) {
    return sharesGpuWithProcess(devices, device);
  });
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
