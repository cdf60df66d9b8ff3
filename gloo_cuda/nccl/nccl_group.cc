#include "gloo_cuda/nccl/nccl_group.h"

#include <fmt/core.h>
#include <nccl.h>
#include <wigwag/cuda/runtime.h>

#include <algorithm>
#include <future>
#include <mutex>
#include <optional>
#include <utility>

#include "communicator/group.h"
#include "core/os/dynamic_library.h"
#include "core/os/system.h"
#include "core/timing.h"
#include "core/wait.h"
#include "core/wire.h"
#include "gloo_cuda/group/exchange.h"
#include "gloo_cuda/runtime/platform.h"

namespace wigwag::detail::gpu::nccl {
namespace {

struct NcclApi {
  os::DynamicLibrary library{std::vector<std::string>{"libnccl.so.2"}};
  WIGWAG_DYNAMIC_FUNCTION(library, ncclGetUniqueId);
  WIGWAG_DYNAMIC_FUNCTION(library, ncclCommInitRank);
  WIGWAG_DYNAMIC_FUNCTION(library, ncclCommDestroy);
  WIGWAG_DYNAMIC_FUNCTION(library, ncclCommAbort);
  WIGWAG_DYNAMIC_FUNCTION(library, ncclCommGetAsyncError);
  WIGWAG_DYNAMIC_FUNCTION(library, ncclGetErrorString);
  WIGWAG_DYNAMIC_FUNCTION(library, ncclGetLastError);
  WIGWAG_DYNAMIC_FUNCTION(library, ncclGroupStart);
  WIGWAG_DYNAMIC_FUNCTION(library, ncclGroupEnd);
  WIGWAG_DYNAMIC_FUNCTION(library, ncclAllReduce);
  WIGWAG_DYNAMIC_FUNCTION(library, ncclReduce);
  WIGWAG_DYNAMIC_FUNCTION(library, ncclReduceScatter);
  WIGWAG_DYNAMIC_FUNCTION(library, ncclBroadcast);
  WIGWAG_DYNAMIC_FUNCTION(library, ncclAllGather);
  WIGWAG_DYNAMIC_FUNCTION(library, ncclSend);
  WIGWAG_DYNAMIC_FUNCTION(library, ncclRecv);
};

const NcclApi& api() {
  static const auto* const loaded = new NcclApi;
  return *loaded;
}

std::string describe(ncclResult_t result) {
  const std::string_view detail = api().ncclGetLastError(nullptr);
  return fmt::format("{}{}{}", api().ncclGetErrorString(result), detail.empty() ? "" : ": ",
                     detail);
}

void requireOfNccl(ncclResult_t result) {
  if (result == ncclSuccess) return;
  throw CudaError(
      fmt::format("NCCL failed: {}. WIGWAG_CUDA_PATH=host does without it.", describe(result)));
}

// Empty for a type that NCCL only moves, as bytes.
std::optional<ncclDataType_t> typeOf(DataType type) {
  constexpr std::pair<DataType, ncclDataType_t> kTypes[] = {
      {DataType::kInt8, ncclInt8},       {DataType::kUInt8, ncclUint8},
      {DataType::kInt32, ncclInt32},     {DataType::kUInt32, ncclUint32},
      {DataType::kInt64, ncclInt64},     {DataType::kUInt64, ncclUint64},
      {DataType::kFloat16, ncclFloat16}, {DataType::kBFloat16, ncclBfloat16},
      {DataType::kFloat32, ncclFloat32}, {DataType::kFloat64, ncclFloat64}};
  for (const auto& [ours, theirs] : kTypes) {
    if (ours == type) return theirs;
  }
  return {};
}

ncclRedOp_t operationOf(ReduceOp op) {
  return op == ReduceOp::kAverage ? ncclAvg : op == ReduceOp::kProduct ? ncclProd : ncclSum;
}

class RealNcclGroup final : public NcclGroup {
 public:
  RealNcclGroup(std::vector<int> members, int rank, const ncclUniqueId& id, int device)
      : members_(std::move(members)), device_(device) {
    const CudaDeviceGuard onDevice(device_);
    const auto place = static_cast<int>(std::ranges::find(members_, rank) - members_.begin());
    requireOfNccl(api().ncclCommInitRank(&handle_, static_cast<int>(members_.size()), id, place));
  }

  RealNcclGroup(const RealNcclGroup&) = delete;
  RealNcclGroup& operator=(const RealNcclGroup&) = delete;

  ~RealNcclGroup() override {
    if (!isAborted_) end(api().ncclCommDestroy);
  }

  // NCCL connects inside the first call of each kind and size, and waits for its peers there. So
  // those calls are made now, without the mutex that ranks in one process share.
  void connect(std::span<std::byte> scratch) {
    const CudaDeviceGuard onDevice(device_);
    const CudaStream stream;
    const std::size_t size = members_.size();
    const std::size_t most = scratch.size() / 2 / size / sizeof(float);
    std::byte* const in = scratch.data();
    std::byte* const out = in + scratch.size() / 2;
    for (const std::size_t count : {std::size_t{1}, most / 16, most}) {
      run({Collective::kAllreduce, in, out, count * size, 0, DataType::kFloat32}, *stream);
      run({Collective::kReduce, in, out, count * size, 0, DataType::kFloat32}, *stream);
      run({Collective::kReduceScatter, in, out, count, 0, DataType::kFloat32}, *stream);
      const std::size_t bytes = count * sizeof(float);
      run({Collective::kBroadcast, in, out, bytes}, *stream);
      run({Collective::kAllgather, in, out, bytes}, *stream);
      std::vector<launch::Outgoing> sends;
      std::vector<launch::Incoming> receives;
      for (int peer = 0; peer < static_cast<int>(size); ++peer) {
        sends.push_back({in, bytes, peer});
        receives.push_back({out + peer * bytes, bytes, peer});
      }
      exchange(sends, receives, *stream);
    }
    stream.synchronize();
    isConnected_ = true;
  }

  const std::vector<int>& members() const override { return members_; }

  // NCCL keeps partial sums in the type, which a float16 average would overflow.
  bool reduces(DataType type, ReduceOp op) const override {
    const bool isSafeAverage = isFloating(type) && type != DataType::kFloat16;
    return typeOf(type) && (op == ReduceOp::kSum || op == ReduceOp::kProduct ||
                            (op == ReduceOp::kAverage && isSafeAverage));
  }

  bool run(const NcclCall& call, devices::Stream stream) override {
    const ncclDataType_t type = typeOf(call.type).value();
    const ncclRedOp_t op = operationOf(call.op);
    const auto launchWith = [&](auto* function, auto... arguments) {
      const void* const input = call.input != nullptr ? call.input : call.output;
      launch([&] {
        return function(input, call.output, call.count, type, arguments..., handle_, stream);
      });
      return true;
    };
    switch (call.collective) {
      case Collective::kAllreduce:
        return launchWith(api().ncclAllReduce, op);
      case Collective::kReduce:
        return launchWith(api().ncclReduce, op, call.root);
      case Collective::kReduceScatter:
        return launchWith(api().ncclReduceScatter, op);
      case Collective::kBroadcast:
        return launchWith(api().ncclBroadcast, call.root);
      case Collective::kAllgather:
        return launchWith(api().ncclAllGather);
      case Collective::kGather:
      case Collective::kScatter:
      case Collective::kAlltoall:
      case Collective::kAlltoallv:
      case Collective::kBarrier:
        break;
    }
    return false;
  }

  // The end of a group gives the first error within it.
  void exchange(std::span<const launch::Outgoing> sends, std::span<const launch::Incoming> receives,
                devices::Stream stream) override {
    launch([&] {
      api().ncclGroupStart();
      for (const launch::Outgoing& out : sends) {
        api().ncclSend(out.data, out.bytes, ncclUint8, out.peer, handle_, stream);
      }
      for (const launch::Incoming& in : receives) {
        api().ncclRecv(in.data, in.bytes, ncclUint8, in.peer, handle_, stream);
      }
      return api().ncclGroupEnd();
    });
  }

  std::string error() override {
    ncclResult_t result = ncclSuccess;
    if (!isAborted_) api().ncclCommGetAsyncError(handle_, &result);
    return result == ncclSuccess || result == ncclInProgress ? "" : describe(result);
  }

  // A launch that lasts is itself waiting for the stream, and only the abort can release it.
  void abort() noexcept override {
    if (isAborted_.exchange(true)) return;
    const std::unique_lock lock(launching_, timing::kGpuNcclLaunchTimeout);
    end(api().ncclCommAbort);
  }

 private:
  // NCCL returns to the thread's device afterwards, which must not mean a new context on GPU 0.
  void end(ncclResult_t (*how)(ncclComm_t)) noexcept {
    runtime::cleanUpOn(device_, [&] {
      how(handle_);
      return cudaSuccess;
    });
  }

  template <class Enqueue>
  void launch(Enqueue enqueue) {
    const CudaDeviceGuard onDevice(device_);
    std::unique_lock shared(CudaShared::getMutex(), std::defer_lock);
    if (isConnected_) shared.lock();
    const std::lock_guard own(launching_);
    if (!isAborted_) requireOfNccl(enqueue());
  }

  std::vector<int> members_;
  int device_;
  ncclComm_t handle_ = nullptr;
  bool isConnected_ = false;
  std::timed_mutex launching_;  // keeps an abort from freeing handle_ under a launch
  std::atomic<bool> isAborted_ = false;
};

}  // namespace

std::string NcclGroup::whyUnavailable() { return api().library.error(); }

// NCCL's set-up has no deadline and does not notice a death, so it runs on a thread that can be
// left behind.
std::unique_ptr<NcclGroup> NcclGroup::form(Communicator& ranks, std::span<std::byte> scratch) {
  const communicator::Group& group = communicator::Group::of(ranks);
  const std::vector<int>& hostOf = group.topology().hostOf;
  const int rank = ranks.rank();
  std::vector<int> members;
  for (int other = 0; other < ranks.size(); ++other) {
    if (hostOf[other] == hostOf[rank]) members.push_back(other);
  }
  const std::vector<std::string> ids = group::onAllRanks(ranks, [&] {
    ncclUniqueId id{};
    if (rank == members.front()) requireOfNccl(api().ncclGetUniqueId(&id));
    return WireWriter().put(id).bytes();
  });

  const auto connect = std::make_shared<std::packaged_task<std::unique_ptr<NcclGroup>()>>(
      [=, id = WireReader(ids[members.front()]).get<ncclUniqueId>(),
       device = runtime::currentDevice()] {
        auto nccl = std::make_unique<RealNcclGroup>(members, rank, id, device);
        nccl->connect(scratch);
        return nccl;
      });
  std::future<std::unique_ptr<NcclGroup>> connected = connect->get_future();
  os::startThread("wigwag-nccl", [connect] { (*connect)(); }).detach();
  fault::GroupHealth& health = group.health();
  const auto isConnected = [&] {
    if (connected.wait_for(Clock::duration::zero()) == std::future_status::ready) return true;
    health.failIfAnyDied();
    health.check("set-up");
    return false;
  };
  try {
    if (!waitUntil(isConnected, deadlineAfter(health.timeout()), group.options().interruptCheck)) {
      throw TimeoutError("NCCL did not connect in " + health.timeoutName());
    }
    return connected.get();
  } catch (...) {
    health.abort(std::current_exception());
    throw;
  }
}

}  // namespace wigwag::detail::gpu::nccl
