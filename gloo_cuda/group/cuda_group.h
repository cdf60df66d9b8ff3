#pragma once

// group/ holds what one rank has for a group of GPU ranks. A `CudaGroup` chooses a path
// (`PathChoice`), allocates its `Workspace`, and checks and enqueues each call. A `SlotLease` gets
// it larger slots from the rank's `SlotPool`, and a `FailureDomain` ties it to the rank's other
// groups.
//
// Callers enqueue, one at a time. The group's `Watchdog` is the one thread here.

#include <wigwag/cuda/communicator.h>

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "communicator/call/call.h"
#include "communicator/group.h"
#include "core/mutex.h"
#include "gloo_cuda/api/device_array.h"
#include "gloo_cuda/api/status.h"
#include "gloo_cuda/devices/device.h"
#include "gloo_cuda/group/failure_domain.h"
#include "gloo_cuda/group/watchdog.h"
#include "gloo_cuda/group/workspace.h"
#include "gloo_cuda/launch/kernel_launcher.h"
#include "gloo_cuda/launch/planner.h"
#include "gloo_cuda/nccl/nccl_path.h"
#include "gloo_cuda/proxy/proxy.h"
#include "gloo_cuda/runtime/reclaimer.h"

namespace wigwag::detail::gpu::group {

// What is behind a CudaCommunicator. Graphs that hold its calls share it.
class CudaGroup : public std::enable_shared_from_this<CudaGroup> {
 public:
  using DeviceMaker = std::function<std::unique_ptr<devices::Device>()>;

  // A collective. `ordinal` is what getDeviceID gives.
  static CudaCommunicator form(Communicator& world, const DeviceMaker& makeDevice, int ordinal,
                               const CudaFailureDomain* domain = nullptr);

  // Throws if the communicator was moved from, or belongs to the parent of a forked process.
  static CudaGroup& of(const CudaCommunicator& communicator);

  CudaGroup(Communicator& world, const DeviceMaker& makeDevice, int ordinal,
            std::shared_ptr<FailureDomain> domain);
  CudaGroup(const CudaGroup&) = delete;
  CudaGroup& operator=(const CudaGroup&) = delete;
  ~CudaGroup();

  int rank() const noexcept { return host_.rank(); }
  int globalRank() const noexcept { return host_.roster().globalRank(); }
  int size() const noexcept { return host_.size(); }
  int ordinal() const noexcept { return ordinal_; }
  bool isInherited() const noexcept { return host_.isInherited(); }
  fault::GroupHealth& health() const noexcept { return host_.health(); }
  const PathChoice& pathChoice() const noexcept { return choice_; }
  const Workspace& workspace() const noexcept { return *workspace_; }
  const launch::KernelLauncher& launcher() const noexcept { return *launcher_; }
  call::CallBuilder callBuilder() const noexcept { return host_.callBuilder(); }

  // One call. On the NCCL path its collectives run as one group, and elsewhere one after the other.
  void run(std::span<const CollectiveOp> ops, devices::Stream stream);
  void sendReceive(std::span<const CudaSend> sends, std::span<const CudaReceive> receives,
                   devices::Stream stream, const api::DeviceArray* array = nullptr);

  api::DeviceArray describe(const ConstArrayDescriptor& array, Access access,
                            std::string_view what) const {
    return {array, access, what, globalRank(), workspace_->onDevice()};
  }

  // Buffer number `own` is on this rank's GPU, and the root's data is in number `source`.
  void allreduceReplicas(std::span<const Buffer> buffers, std::size_t own, const Reduction& op,
                         devices::Stream stream);
  void broadcastReplicas(std::span<const Buffer> buffers, std::size_t own, int root,
                         std::size_t source, devices::Stream stream);

  // Waits for the calls that are not in graphs.
  void drain() noexcept;
  bool isIdle() const { return launcher_->isIdle() && graphs_ == 0; }

  void abort(std::string_view reason) noexcept { host_.health().abort(reason); }
  void check(std::string_view what);
  void checkDevice();
  const std::function<void()>& interruptCheck() const { return host_.options().interruptCheck; }
  void abortOnInterrupt() noexcept { abort("interrupted while it waited for the GPU"); }
  void setTimeout(std::chrono::milliseconds timeout);
  const std::uint64_t* failureFlag() const;
  const std::shared_ptr<api::CudaStatus>& status() const noexcept { return status_; }

 private:
  // Where a call is about to be enqueued.
  struct Target {
    devices::Stream stream;
    bool isCaptured;
  };

  std::vector<devices::DeviceInfo> exchangeDeviceInfo(const DeviceMaker& makeDevice);
  std::unique_ptr<nccl::NcclCommunicator> tryNccl(std::span<const devices::DeviceInfo> devices);
  void makeWorkspace(std::span<const devices::DeviceInfo> devices);
  void checkForInterrupt();

  template <class Prepare>
  void enqueue(std::string_view what, devices::Stream stream, Prepare prepare,
               launch::LaunchSequencer::Peers peers = {});
  void takeBuffer(Target target, std::string_view role, const void* address);
  void takeArray(Target target, const api::DeviceArray& array);
  void requireUsable(Target target, const call::Call& call, const KernelPlan& plan,
                     const api::DeviceArray* array = nullptr);
  void attachToGraph(devices::Stream stream, std::uint64_t capture);
  void runCollectives(std::span<const nccl::PlannedCall> calls);
  void runWithLease(const call::Call& call, KernelPlan plan);
  void runInSlots(const call::Call& call, const KernelPlan& plan, const protocol::Addresses& at);
  void runAlltoallv(const call::Call& call, const KernelPlan& plan, const protocol::Addresses& at);
  void publishSignature(const call::Call& call);

  // A group of their own gives the GPU's calls an order apart from the host's.
  Communicator ranks_;
  communicator::Group& host_;
  const int ordinal_;
  const std::shared_ptr<FailureDomain> domain_;  // may be null
  std::unique_ptr<devices::Device> device_;
  PathChoice choice_;
  std::optional<Workspace> workspace_;

  // Held while a call is enqueued, through the next three. It also keeps the Reclaimer from
  // freeing memory.
  Mutex launches_;
  std::optional<launch::Planner> planner_;
  std::optional<launch::KernelLauncher> launcher_;
  std::optional<nccl::NcclPath> nccl_;
  std::atomic<int> graphs_ = 0;

  std::optional<proxy::Proxy> proxy_;
  std::optional<Watchdog> watchdog_;
  std::optional<runtime::Reclaimer::Registration> registration_;
  const std::shared_ptr<api::CudaStatus> status_ = std::make_shared<api::CudaStatus>();
};

}  // namespace wigwag::detail::gpu::group
