#include <fmt/core.h>
#include <wigwag/cuda.h>

#include <algorithm>
#include <type_traits>

#include "benchmarks/device.h"
#include "benchmarks/own_contender.h"

namespace wigwag::bench {
namespace {

void require(cudaError_t status, const char* what) {
  if (status != cudaSuccess) {
    throw CudaError(fmt::format("cannot {}: {}", what, cudaGetErrorString(status)));
  }
}

template <class Handle, auto kDestroy>
using Owner = std::unique_ptr<std::remove_pointer_t<Handle>,
                              std::integral_constant<decltype(kDestroy), kDestroy>>;
using TimingEvent = Owner<cudaEvent_t, cudaEventDestroy>;
using Graph = Owner<cudaGraph_t, cudaGraphDestroy>;
using RunnableGraph = Owner<cudaGraphExec_t, cudaGraphExecDestroy>;

class CudaWigwag final : public OwnContender {
 public:
  CudaWigwag(Communicator& world, cudaStream_t stream)
      : OwnContender(world), gpu_(world), stream_(stream) {}

  void run(void* inputData, void* outputData) override {
    const ConstBuffer input(inputData, call_.inputCount, call_.type);
    const Buffer output(outputData, call_.outputCount, call_.type);
    switch (call_.collective) {
      case Collective::kAllreduce:
        return gpu_.allreduce(input, output, stream_, op_);
      case Collective::kBroadcast:
        return gpu_.broadcast(input, output, call_.root, stream_);
      case Collective::kReduce:
        return gpu_.reduce(input, output, call_.root, stream_, op_);
      case Collective::kAllgather:
        return gpu_.allgather(input, output, stream_);
      case Collective::kAllgatherv:
        return gpu_.allgatherv(input, output, call_.outputCounts, stream_);
      case Collective::kReduceScatter:
        return gpu_.reduceScatter(input, output, stream_, op_);
      case Collective::kGather:
        return gpu_.gather(input, output, call_.root, stream_);
      case Collective::kScatter:
        return gpu_.scatter(input, output, call_.root, stream_);
      case Collective::kAlltoall:
        return gpu_.alltoall(input, output, stream_);
      case Collective::kAlltoallv:
        return gpu_.alltoallv(input, call_.inputCounts, output, call_.outputCounts, stream_);
      case Collective::kBarrier:
        return gpu_.barrier(stream_);
      case Collective::kSendrecv: {
        const CudaSend send = {input, next_};
        const CudaReceive receive = {output, previous_};
        return gpu_.sendReceive({&send, 1}, {&receive, 1}, stream_);
      }
    }
  }

  void check() const { gpu_.check(); }

 private:
  CudaCommunicator gpu_;
  cudaStream_t stream_;
};

// Times with events on the stream, so a batch takes as long as the slower of the thread that
// enqueues it and the GPU that runs it.
class CudaDevice final : public Device {
 public:
  CudaDevice(Communicator& world, bool graph, bool timesHost)
      : wigwag_(world, *stream_), usesGraphs_(graph), timesHost_(timesHost) {
    require(cudaGetDeviceProperties(&properties_, stream_.getDeviceID()), "query the GPU");
  }

  std::string name() const override { return properties_.name; }
  void* stream() const override { return *stream_; }
  Contender& wigwag() override { return wigwag_; }
  std::size_t cacheBytes() const override { return properties_.l2CacheSize; }

  std::byte* allocate(std::size_t bytes) override {
    recordings_.clear();  // a new workload follows
    if (memory_.data() == nullptr || bytes > memory_.bytes()) {
      bytes = std::max<std::size_t>(bytes, 1 << 20);
      memory_ = CudaDeviceBuffer(bytes);
      staging_ = CudaPinnedBuffer(bytes);
    }
    return static_cast<std::byte*>(memory_.data());
  }

  void write(std::byte* data, std::size_t bytes,
             const std::function<void(std::byte*)>& fill) override {
    fill(static_cast<std::byte*>(staging_.data()));
    copy(data, staging_.data(), bytes);
  }

  const std::byte* read(const std::byte* data, std::size_t bytes) override {
    copy(staging_.data(), data, bytes);
    return static_cast<const std::byte*>(staging_.data());
  }

  double time(Contender& contender, const Batch& batch, std::vector<double>* eachCall) override {
    const bool marksEachCall = eachCall != nullptr;
    const std::size_t intervals = marksEachCall ? batch.calls : 1;
    // No rank's stream may be waiting while another rank of its process sets things up.
    contender.barrier();
    while (events_.size() <= intervals) {
      cudaEvent_t event = nullptr;
      require(cudaEventCreate(&event), "create an event");
      events_.emplace_back(event);
    }
    cudaGraphExec_t graph = usesGraphs_ ? graphOf(contender, batch, marksEachCall) : nullptr;
    contender.barrier();

    const auto began = std::chrono::steady_clock::now();
    if (graph != nullptr) {
      require(cudaGraphLaunch(graph, *stream_), "launch a graph");
    } else {
      enqueue(contender, batch, marksEachCall);
    }
    const std::chrono::duration<double> onHost = std::chrono::steady_clock::now() - began;
    stream_.synchronize();
    wigwag_.check();

    for (std::size_t i = 0; marksEachCall && i < intervals; ++i) {
      eachCall->push_back(secondsBetween(i, i + 1));
    }
    return timesHost_ ? onHost.count() : secondsBetween(0, intervals);
  }

 private:
  struct Recording {
    Batch batch;
    bool marksEachCall;
    RunnableGraph graph;
  };

  void copy(void* to, const void* from, std::size_t bytes) {
    require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, *stream_), "copy a buffer");
    stream_.synchronize();
  }

  void mark(std::size_t event) {
    // In a capture, only an external record becomes a node that keeps the time.
    const unsigned flags = usesGraphs_ ? cudaEventRecordExternal : cudaEventRecordDefault;
    require(cudaEventRecordWithFlags(events_[event].get(), *stream_, flags), "record an event");
  }

  double secondsBetween(std::size_t first, std::size_t last) const {
    float milliseconds = 0;
    require(cudaEventElapsedTime(&milliseconds, events_[first].get(), events_[last].get()),
            "read the events");
    return std::max(kLeastSeconds, milliseconds / 1e3);
  }

  void enqueue(Contender& contender, const Batch& batch, bool marksEachCall) {
    mark(0);
    for (std::size_t call = 0; call < batch.calls; ++call) {
      batch.run(contender, call);
      if (marksEachCall) mark(call + 1);
    }
    if (!marksEachCall) mark(1);
  }

  cudaGraphExec_t graphOf(Contender& contender, const Batch& batch, bool marksEachCall) {
    for (const Recording& known : recordings_) {
      if (known.batch == batch && known.marksEachCall == marksEachCall) return known.graph.get();
    }
    require(cudaStreamBeginCapture(*stream_, cudaStreamCaptureModeThreadLocal), "begin a capture");
    enqueue(contender, batch, marksEachCall);
    cudaGraph_t captured = nullptr;
    require(cudaStreamEndCapture(*stream_, &captured), "end a capture");
    const Graph graph(captured);

    cudaGraphExec_t runnable = nullptr;
    require(cudaGraphInstantiateWithFlags(&runnable, captured, 0), "instantiate a graph");
    recordings_.push_back({batch, marksEachCall, RunnableGraph(runnable)});
    require(cudaGraphUpload(runnable, *stream_), "upload a graph");
    stream_.synchronize();
    return runnable;
  }

  CudaStream stream_;
  CudaWigwag wigwag_;
  bool usesGraphs_;
  bool timesHost_;
  cudaDeviceProp properties_{};
  CudaDeviceBuffer memory_;
  CudaPinnedBuffer staging_;
  std::vector<TimingEvent> events_;
  std::vector<Recording> recordings_;
};

}  // namespace

std::unique_ptr<Device> makeCudaDevice(Communicator& world, bool graph, bool timesHost) {
  const int gpus = cudaDeviceCount();
  if (gpus == 0) throw CudaError("--device cuda: there is no GPU");
  require(cudaSetDevice(world.rank() % gpus), "choose a GPU");
  return std::make_unique<CudaDevice>(world, graph, timesHost);
}

}  // namespace wigwag::bench
