#include "gloo_cuda/devices/cuda_device.h"

#include <fmt/core.h>
#include <wigwag/cuda/memory.h>
#include <wigwag/cuda/platform.h>
#include <wigwag/cuda/runtime.h>

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "core/hash.h"
#include "core/mutex.h"
#include "core/os/system.h"
#include "core/timing.h"
#include "core/wire.h"
#include "gloo_cuda/kernels/kernels.h"
#include "gloo_cuda/nccl/nccl_api.h"
#include "gloo_cuda/protocol/one_shot.h"
#include "gloo_cuda/runtime/compiled_reduction.h"
#include "gloo_cuda/runtime/driver.h"
#include "gloo_cuda/runtime/launch.h"
#include "gloo_cuda/runtime/platform.h"
#include "gloo_cuda/runtime/reclaimer.h"

namespace wigwag::detail::gpu::devices {
namespace {

using runtime::require;

int numberIn(const char* variable, int usual) {
  const char* const text = std::getenv(variable);
  return text != nullptr && std::atoi(text) > 0 ? std::atoi(text) : usual;
}

DeviceInfo infoOf(int ordinal) {
  static const std::uint64_t process = os::randomId();
  cudaDeviceProp properties{};
  require(cudaGetDeviceProperties(&properties, ordinal), "query the GPU");
  DeviceInfo info;
  std::ranges::copy(properties.uuid.bytes, info.gpu.begin());
  if (const char* const name = std::getenv("WIGWAG_GPU_ID"); name != nullptr && *name != '\0') {
    info.gpu =
        std::bit_cast<decltype(info.gpu)>(std::array{std::hash<std::string_view>()(name), Word{}});
  }
  info.context = mix(process, static_cast<std::uint64_t>(ordinal));
  info.process = process;
  info.multiprocessors = properties.multiProcessorCount;
  info.queues =
      numberIn("CUDA_LAUNCH_BLOCKING", 0) > 0 ? 1 : numberIn("CUDA_DEVICE_MAX_CONNECTIONS", 8);
  info.gpusInProcess = cudaDeviceCount();
  return info;
}

// All ranks on a GPU share one. Once a process has used more streams than it has hardware queues,
// the driver may put one rank's kernel behind another's that waits for it.
std::shared_ptr<CudaStream> housekeepingStream(int ordinal) {
  static struct {
    Mutex mutex;
    std::map<int, std::weak_ptr<CudaStream>> byGpu WIGWAG_GUARDED_BY(mutex);
  } streams;
  const MutexLock lock(streams.mutex);
  std::shared_ptr<CudaStream> stream = streams.byGpu[ordinal].lock();
  if (!stream) streams.byGpu[ordinal] = stream = std::make_shared<CudaStream>(ordinal);
  return stream;
}

const void* kernelFor(const KernelLaunch& launch) {
  const KernelPlan& plan = launch.plan;
  const Word addresses = reinterpret_cast<Word>(plan.input) | reinterpret_cast<Word>(plan.output);
  const bool isAligned = !protocol::isStrided(plan.output) && addresses % protocol::kPackBytes == 0;
  const bool isSum = plan.signature.op == ReduceOp::kSum ||
                     (plan.signature.op == ReduceOp::kAverage && plan.dividesByPowerOfTwo());
  const void* const special = protocol::ShortAllreduce::serves(launch) && isAligned && isSum
                                  ? kernels::shortSumKernel(plan.signature.type)
                                  : nullptr;
  return special != nullptr ? special : kernels::callKernel();
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(int ordinal) : ordinal_(ordinal), info_(infoOf(ordinal)), mark_(ordinal) {
    const CudaDeviceGuard onDevice(ordinal_);
    for (const void* kernel : {kernels::callKernel(), kernels::messageKernel(),
                               kernels::uploadKernel(), kernels::flagKernel()})
      kernels_[kernel] = runtime::loadKernel(kernel);
    for (int type = 0; isValid(static_cast<DataType>(type)); ++type) {
      if (const void* kernel = kernels::shortSumKernel(static_cast<DataType>(type)))
        kernels_[kernel] = runtime::loadKernel(kernel);
    }
    canStartEarly_ = runtime::canStartEarly(kernels_.at(kernels::callKernel()));
  }

  const DeviceInfo& info() const override { return info_; }

  Memory allocate(std::size_t bytes) override {
    const CudaDeviceGuard onDevice(ordinal_);
    Memory memory = allocateUninitialised(bytes);
    const CudaStream& stream = *housekeeping_;
    require(cudaMemsetAsync(memory.get(), 0, bytes, *stream), "clear GPU memory");
    stream.synchronize();
    return memory;
  }

  Memory allocateUninitialised(std::size_t bytes) override {
    const CudaDeviceGuard onDevice(ordinal_);
    return own(runtime::Allocation::kOnDevice, runtime::allocateOnDevice(bytes));
  }

  Memory allocateOnStream(std::size_t bytes, Stream stream) override {
    const CudaDeviceGuard onDevice(ordinal_);
    const auto buffer = std::make_shared<CudaStreamBuffer>(bytes, stream);
    return {buffer, static_cast<std::byte*>(buffer->data())};
  }

  Memory pin(Memory host, std::size_t bytes) override {
    const CudaDeviceGuard onDevice(ordinal_);
    return runtime::pin(host, bytes);
  }

  std::byte* viewOf(std::byte* pinned) override {
    const CudaDeviceGuard onDevice(ordinal_);
    return deviceView(pinned);
  }

  std::string exportMemory(const Memory& memory) override {
    const CudaDeviceGuard onDevice(ordinal_);
    cudaIpcMemHandle_t handle{};
    require(cudaIpcGetMemHandle(&handle, memory.get()), "share GPU memory between processes");
    return WireWriter().put(handle).bytes();
  }

  Memory importMemory(const std::string& handle) override {
    const CudaDeviceGuard onDevice(ordinal_);
    return own(runtime::Allocation::kShared,
               runtime::openShared(WireReader(handle).get<cudaIpcMemHandle_t>()));
  }

  Reach reach(const void* address) override {
    const CudaDeviceGuard onDevice(ordinal_);
    const cudaPointerAttributes attributes = runtime::attributesOf(address);
    if (attributes.type == cudaMemoryTypeUnregistered) return Reach::kNone;
    if (attributes.type == cudaMemoryTypeDevice) {
      return attributes.device == ordinal_ ? Reach::kDirect : Reach::kByCopy;
    }
    return attributes.type == cudaMemoryTypeManaged || attributes.devicePointer == address
               ? Reach::kDirect
               : Reach::kByCopy;
  }

  bool isAllocatedByCapture(const void* address, Stream stream) override {
    const CudaDeviceGuard onDevice(ordinal_);
    return liesInCapturedAllocation(address, stream);
  }

  StreamState inspect(Stream stream) override {
    if (stream == kStreamNotSet) throw ArgumentError("kStreamNotSet is not a stream");
    const CudaDeviceGuard onDevice(ordinal_);
    cudaStreamCaptureStatus status{};
    unsigned long long number = 0;
    require(cudaStreamGetCaptureInfo(stream, &status, &number), "query a stream");
    if (status == cudaStreamCaptureStatusInvalidated) {
      throw ArgumentError("the stream's capture has failed already");
    }
    if (status == cudaStreamCaptureStatusActive) return {.capture = number + 1};
    require(cudaStreamGetId(stream, &number), "query a stream");
    requireOwn(stream);
    return {.id = number + 1, .isShared = stream == nullptr || stream == cudaStreamLegacy};
  }

  void launch(const KernelLaunch& launch, int blocks, Stream stream) override {
    runtime::launchKernel(
        kernels_.at(kernelFor(launch)), &launch, blocks, kernels::kBlockThreads, stream,
        launch.mayStartEarly && canStartEarly_ ? runtime::Start::kEarly : runtime::Start::kInOrder);
  }

  void copyMessage(const protocol::MessageCopy& copy, int blocks, Stream stream) override {
    runtime::launchKernel(kernels_.at(kernels::messageKernel()), &copy, blocks,
                          kernels::kBlockThreads, stream);
  }

  void requireRunnable(const KernelPlan& plan) override {
    const runtime::CompiledReduction* const code = runtime::CompiledReduction::of(*plan.custom);
    if (code == nullptr) {
      throw ArgumentError("a custom reduction is host code. For the GPU use compileReduction.");
    }
    if (code->elementSize != plan.elementSize) {
      throw ArgumentError(
          fmt::format("the reduction is for elements of {} bytes, but these have {}",
                      code->elementSize, plan.elementSize));
    }
    if (code->kernel.device != ordinal_) {
      throw ArgumentError(fmt::format("the reduction was compiled on GPU {}, but this rank uses {}",
                                      code->kernel.device, ordinal_));
    }
  }

  void runReduceTask(protocol::ReduceTask* task, const KernelPlan& plan, int blocks,
                     Stream stream) override {
    const runtime::CompiledReduction& code = *runtime::CompiledReduction::of(*plan.custom);
    const bool isEarly = code.canStartEarly && blocks == 1 && plan.ticket != 0;  // not in a graph
    runtime::launchKernel(code.kernel, &task, blocks, kernels::kBlockThreads, stream,
                          isEarly ? runtime::Start::kEarly : runtime::Start::kInOrder);
  }

  void upload(Word* to, std::span<const Word> words, Stream stream) override {
    const CudaDeviceGuard onDevice(ordinal_);
    runtime::uploadWords(to, words, stream);
  }

  void copy(void* to, const void* from, std::size_t bytes, Stream stream) override {
    if (bytes == 0 || to == from) return;
    const CudaDeviceGuard onDevice(ordinal_);
    require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy a buffer");
  }

  // An empty kernel takes the risk of a shared queue, in place of one that waits. If another
  // thread's launch lands behind it, the queue is that stream's, so it is done twice.
  void claimQueue(Stream stream) override {
    const kernels::Upload nothing{};
    for (int attempt = 0; attempt < 2; ++attempt) {
      runtime::launchKernel(kernels_.at(kernels::uploadKernel()), &nothing, 1, 1, stream);
      awaitOtherLaunches();
    }
  }

  void runOnWords(std::span<const WordOperation> operations, Stream stream) override {
    using enum WordOperation::Kind;
    std::array<CUstreamBatchMemOpParams, kMostWordOperations> batch{};
    for (std::size_t i = 0; i < operations.size(); ++i) {
      const auto [kind, word, value] = operations[i];
      const auto address = reinterpret_cast<CUdeviceptr>(word);
      if (kind == kWrite) {
        batch.at(i).writeValue = {
            .operation = CU_STREAM_MEM_OP_WRITE_VALUE_64, .address = address, .value64 = value};
        continue;
      }
      batch.at(i).waitValue = {
          .operation = CU_STREAM_MEM_OP_WAIT_VALUE_64,
          .address = address,
          .value64 = value,
          .flags = kind == kAwaitEqual ? CU_STREAM_WAIT_VALUE_EQ : CU_STREAM_WAIT_VALUE_GEQ};
    }
    const CudaDeviceGuard onDevice(ordinal_);
    require(WIGWAG_DRIVER(cuStreamBatchMemOp)(stream, operations.size(), batch.data(), 0),
            "make a stream wait for a flag, or write one");
  }

  const nccl::NcclApi& loadNccl() override { return nccl::NcclApi::load(); }

  std::shared_ptr<Stream> makeStream() override {
    const auto owner =
        std::make_shared<std::pair<CudaStream, Stream>>(CudaStream(ordinal_), nullptr);
    owner->second = *owner->first;
    return {owner, &owner->second};
  }

  DeviceScope scope() const override {
    return [ordinal = ordinal_](const std::function<void()>& work) {
      const CudaDeviceGuard onDevice(ordinal);
      work();
    };
  }

  void runLaunch(const std::function<void()>& launch, bool holdsSharedMutex) override {
    const CudaDeviceGuard onDevice(ordinal_);
    std::unique_lock lock(CudaShared::getMutex(), std::defer_lock);
    if (holdsSharedMutex) lock.lock();
    launch();
  }

  void markCapture(Stream stream) override { mark_.record(stream); }
  void awaitCaptureMark(Stream stream) override { mark_.block(stream); }

  void attachToCapture(Stream stream, std::function<void()> onRelease) override {
    using Callback = std::function<void()>;
    const CudaDeviceGuard onDevice(ordinal_);
    const std::shared_ptr<void> unlessAttached(nullptr, [&](void*) {
      if (onRelease) onRelease();
    });
    cudaStreamCaptureStatus status{};
    cudaGraph_t graph = nullptr;
    require(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), "query a capture");
    auto callback = std::make_unique<Callback>();
    const cudaHostFn_t destroy = [](void* held) {
      (*std::unique_ptr<Callback>(static_cast<Callback*>(held)))();
    };
    cudaUserObject_t object = nullptr;
    require(
        cudaUserObjectCreate(&object, callback.get(), destroy, 1, cudaUserObjectNoDestructorSync),
        "attach the communicator to a graph");
    callback.release()->swap(onRelease);
    const cudaError_t retained = cudaGraphRetainUserObject(graph, object);
    cudaUserObjectRelease(object);
    require(retained, "attach the communicator to a graph");
  }

  bool isIdle(Stream stream) override {
    const CudaDeviceGuard onDevice(ordinal_);
    const cudaError_t status = cudaStreamQuery(stream);
    if (status != cudaErrorNotReady) require(status, "wait for a stream");
    return status == cudaSuccess;
  }

  bool isLost() noexcept override {
    try {
      const CudaDeviceGuard onDevice(ordinal_);
      const runtime::CaptureModeGuard relaxed;  // another thread may be capturing
      housekeeping_->synchronize();
      return false;
    } catch (const Error&) {
      return true;
    }
  }

 private:
  Memory own(runtime::Allocation kind, void* address) const {
    return {static_cast<std::byte*>(address), [kind, device = ordinal_](std::byte* data) {
              runtime::release(kind, data, device, {});
            }};
  }

  // CUDA does not promise it, but the driver makes an event only between other threads' calls. One
  // of those may be a copy that waits for a collective, and then a pause has to do.
  void awaitOtherLaunches() const {
    if (runtime::Reclaimer::isQuiet()) return static_cast<void>(CudaEvent(ordinal_));
    const Deadline end = Clock::now() + timing::kGpuLaunchLatency;
    while (Clock::now() < end) os::cpuRelax();
  }

  // Older toolkits and drivers cannot tell, and there the launch fails.
  void requireOwn([[maybe_unused]] Stream stream) const {
#if CUDART_VERSION >= 12080
    if (info_.gpusInProcess == 1) return;
    int owner = ordinal_;
    const cudaError_t status = cudaStreamGetDevice(stream, &owner);
    if (status == cudaErrorCallRequiresNewerDriver) return static_cast<void>(cudaGetLastError());
    require(status, "query a stream");
    if (owner == ordinal_) return;
    throw ArgumentError(
        fmt::format("the stream belongs to GPU {}, but this rank uses GPU {}", owner, ordinal_));
#endif
  }

  int ordinal_;
  DeviceInfo info_;
  std::map<const void*, CudaKernel> kernels_;  // looking one up in CUDA takes its locks
  bool canStartEarly_ = false;
  CudaEvent mark_;
  const std::shared_ptr<CudaStream> housekeeping_ = housekeepingStream(ordinal_);
};

}  // namespace

bool liesInCapturedAllocation(const void* address, Stream stream) {
  cudaStreamCaptureStatus status{};
  cudaGraph_t graph = nullptr;
  require(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), "query a capture");
  if (status != cudaStreamCaptureStatusActive) return false;
  std::size_t count = 0;
  require(cudaGraphGetNodes(graph, nullptr, &count), "query a capture");
  std::vector<cudaGraphNode_t> nodes(count);
  if (count > 0) require(cudaGraphGetNodes(graph, nodes.data(), &count), "query a capture");
  return std::ranges::any_of(nodes, [&](cudaGraphNode_t node) {
    // The runtime has no name for some kinds of node, such as a stream's wait.
    const auto typeOf = WIGWAG_DRIVER(cuGraphNodeGetType);
    CUgraphNodeType type{};
    if (typeOf(node, &type) != CUDA_SUCCESS || type != CU_GRAPH_NODE_TYPE_MEM_ALLOC) return false;
    cudaMemAllocNodeParams made{};
    require(cudaGraphMemAllocNodeGetParams(node, &made), "query a capture");
    return reinterpret_cast<Word>(address) - reinterpret_cast<Word>(made.dptr) < made.bytesize;
  });
}

std::unique_ptr<Device> makeCudaDevice(int ordinal) {
  return std::make_unique<CudaDevice>(ordinal);
}

}  // namespace wigwag::detail::gpu::devices
