#include <list>

#include "gloo_cuda/devices/cuda_device.h"
#include "gloo_cuda/runtime/platform.h"
#include "test/gloo_cuda/rig.h"
#include "test/gloo_cuda/user_kernels.h"

namespace wigwag::test {
namespace {

using detail::gpu::runtime::require;

class CudaRig final : public Rig {
 public:
  explicit CudaRig(int ordinal) : ordinal_(ordinal), onDevice_(ordinal) {
    require(loadUserKernels(), "load a kernel");
  }

  CudaCommunicator join(Communicator& world, const CudaFailureDomain* domain) override {
    return domain != nullptr ? CudaCommunicator(world, *domain) : CudaCommunicator(world);
  }

  std::shared_ptr<std::byte> allocate(std::size_t bytes, bool isElsewhere) override {
    const CudaDeviceGuard there((ordinal_ + (isElsewhere ? 1 : 0)) % cudaDeviceCount());
    const auto owner = std::make_shared<CudaDeviceBuffer>(bytes);
    return {owner, static_cast<std::byte*>(owner->data())};
  }

  std::unique_ptr<detail::gpu::devices::Device> makeDevice() override {
    return detail::gpu::devices::makeCudaDevice(ordinal_);
  }

  // Freed only with the rig, as by a framework's pool.
  std::shared_ptr<std::byte> allocatePinned(std::size_t bytes) override {
    const auto& owner = pinned_.emplace_back(std::make_shared<CudaPinnedBuffer>(bytes));
    return {owner, static_cast<std::byte*>(owner->data())};
  }

  cudaStream_t newStream() override { return *streams_.emplace_back(); }
  void synchronize(cudaStream_t stream) override { require(cudaStreamSynchronize(stream), "wait"); }

  void copyNow(void* to, const void* from, std::size_t bytes, cudaStream_t stream) override {
    synchronize(stream);
    if (bytes > 0) require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy");
    synchronize(stream);
  }

  void copyLater(void* to, const void* from, std::size_t bytes, std::chrono::milliseconds delay,
                 cudaStream_t stream) override {
    require(launchSlowCopy(to, from, bytes, delay.count(), stream), "launch");
  }

  std::shared_ptr<void> block(cudaStream_t stream) override {
    const auto pinned = std::make_shared<CudaPinnedBuffer>(sizeof(std::uint64_t));
    auto* const flag = static_cast<std::uint64_t*>(pinned->data());
    *flag = 0;
    waitFlag(deviceView(flag), 1, stream, {.timeout = std::chrono::seconds(20)});
    return {flag, [pinned](std::uint64_t* word) { std::atomic_ref(*word).store(1); }};
  }

  void follow(cudaStream_t stream, cudaStream_t earlier) override {
    CudaEvent event;
    event.record(earlier);
    event.block(stream);
  }

  Graph capture(cudaStream_t stream, const std::function<void()>& enqueue) override {
    require(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "begin a capture");
    enqueue();
    cudaGraph_t graph = nullptr;
    require(cudaStreamEndCapture(stream, &graph), "end a capture");
    cudaGraphExec_t runnable = nullptr;
    require(cudaGraphInstantiateWithFlags(&runnable, graph, 0), "instantiate a graph");
    cudaGraphDestroy(graph);
    return [owner = std::shared_ptr<CUgraphExec_st>(runnable, cudaGraphExecDestroy)](
               cudaStream_t on) { require(cudaGraphLaunch(owner.get(), on), "launch a graph"); };
  }

 private:
  int ordinal_;
  CudaDeviceGuard onDevice_;
  std::list<CudaStream> streams_;
  std::list<std::shared_ptr<CudaPinnedBuffer>> pinned_;
};

}  // namespace

std::unique_ptr<Rig> makeCudaRig(int ordinal) { return std::make_unique<CudaRig>(ordinal); }

}  // namespace wigwag::test
