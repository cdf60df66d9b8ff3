#include "gloo_cuda/route.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

namespace wigwag::detail::gpu {
namespace {

int ranksInContextOf(std::span<const DeviceFacts> devices, const DeviceFacts& device) {
  return static_cast<int>(std::ranges::count(devices, device.context, &DeviceFacts::context));
}

// A wait that is queued ahead of the signal that it waits for never ends. Each rank is left a
// second queue for its other work.
bool mustWaitOnHost(std::span<const DeviceFacts> devices, const DeviceFacts& device) {
  const int ranks = ranksInContextOf(devices, device);
  return device.isHost || (ranks > 1 && 2 * ranks > device.queues);
}

bool sharesGpuWithProcess(std::span<const DeviceFacts> devices, const DeviceFacts& device) {
  return std::ranges::any_of(devices, [&](const DeviceFacts& other) {
    return !device.isHost && other.gpu == device.gpu && other.context != device.context;
  });
}

}  // namespace

std::string Route::describe() const {
  constexpr std::array kPaths = {"the direct path", "the fused path", "the staged path"};
  constexpr std::array kWaits = {"in kernels", "in the stream", "on the host"};
  return fmt::format("{}{}, and wait {}", usesNccl ? "NCCL and " : "",
                     kPaths.at(static_cast<std::size_t>(path)),
                     kWaits.at(static_cast<std::size_t>(waiting)));
}

bool wantsNccl(std::span<const DeviceFacts> devices, std::span<const int> hostOf, CudaPath wanted) {
  if (wanted != CudaPath::kAuto) return wanted == CudaPath::kNccl;
  std::map<int, std::set<std::array<char, 16>>> gpusOfHost;
  std::set<std::uint64_t> processes;
  for (std::size_t rank = 0; rank < devices.size(); ++rank) {
    const DeviceFacts& device = devices[rank];
    if (!device.canRunNccl || !gpusOfHost[hostOf[rank]].insert(device.gpu).second) return false;
    // A launch that blocks would keep the shared mutex from the very thread that it waits for.
    if (!processes.insert(device.process).second) return false;
  }
  return gpusOfHost.size() < devices.size();
}

Route chooseRoute(std::span<const DeviceFacts> devices, std::span<const int> hostOf, int rank,
                  CudaPath wanted) {
  const DeviceFacts& own = devices[static_cast<std::size_t>(rank)];
  const bool kernelsMeet = std::ranges::max(hostOf) == 0 && devices.size() <= kMaxParties;
  const bool isOneGpu = std::ranges::all_of(
      devices, [&](const DeviceFacts& device) { return !device.isHost && device.gpu == own.gpu; });
  if (wanted == CudaPath::kDirect && !(kernelsMeet && isOneGpu)) {
    throw SetupError(fmt::format(
        "set-up on rank {}: WIGWAG_CUDA_PATH=direct needs all ranks, {} at most, on one GPU and "
        "able to share host memory",
        rank, kMaxParties));
  }

  Route route;
  route.ranksInContext = ranksInContextOf(devices, own);
  route.isTimeSliced = std::ranges::any_of(
      devices, [&](const DeviceFacts& device) { return sharesGpuWithProcess(devices, device); });
  if (!kernelsMeet) {
    route.path = Route::Path::kRelay;
  } else if (isOneGpu && (wanted == CudaPath::kAuto || wanted == CudaPath::kDirect)) {
    route.path = Route::Path::kDirect;
    route.isOneContext = !route.isTimeSliced;
  }
  // A kernel that spins opens no gates, so where kernels meet, all wait in the stream or none.
  if (kernelsMeet ? route.isTimeSliced : sharesGpuWithProcess(devices, own)) {
    route.waiting = Route::Waiting::kInStream;
  }
  if (mustWaitOnHost(devices, own)) route.waiting = Route::Waiting::kOnHost;
  return route;
}

}  // namespace wigwag::detail::gpu
