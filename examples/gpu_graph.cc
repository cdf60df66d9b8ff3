// An allreduce on a GPU buffer: once by itself, and then replayed from a CUDA graph. The ranks may
// have a GPU each, or share one.
//
//   mpirun -np 2 ./gpu_graph

#include <wigwag/cuda.h>

#include <algorithm>
#include <cstdio>
#include <vector>

namespace {

void require(cudaError_t status) {
  if (status != cudaSuccess) throw wigwag::CudaError(cudaGetErrorString(status));
}

}  // namespace

int main() try {
  auto world = wigwag::Communicator::fromEnvironment();
  const wigwag::CudaDeviceGuard device(world.rank() % std::max(1, wigwag::cudaDeviceCount()));
  wigwag::CudaCommunicator gpu(world);

  std::vector<float> values(1 << 20, 1.0F);
  auto buffer = wigwag::CudaDevicePointer<float>::allocate(values.size());
  buffer.copyFromHostAsync(values.data());
  gpu.allreduce(buffer);  // only enqueued, behind the copy

  cudaGraph_t graph = nullptr;
  cudaGraphExec_t step = nullptr;
  require(cudaStreamBeginCapture(buffer.getStream(), cudaStreamCaptureModeThreadLocal));
  gpu.allreduce(buffer);
  require(cudaStreamEndCapture(buffer.getStream(), &graph));
  require(cudaGraphInstantiateWithFlags(&step, graph, 0));
  require(cudaGraphLaunch(step, buffer.getStream()));
  require(cudaGraphLaunch(step, buffer.getStream()));

  buffer.copyToHostAsync(values.data());
  buffer.waitAsync();  // throws if any of the three calls failed
  require(cudaGraphExecDestroy(step));
  require(cudaGraphDestroy(graph));

  const auto size = static_cast<float>(world.size());
  std::printf("rank %d: three sums turned 1 into %g\n", world.rank(), values.back());
  return values.back() == size * size * size ? 0 : 1;
} catch (const wigwag::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
