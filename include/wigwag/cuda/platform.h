#pragma once

#include <cuda_runtime_api.h>
#include <wigwag/buffer.h>
#include <wigwag/cuda/memory.h>
#include <wigwag/cuda/module.h>
#include <wigwag/export.h>

#include <chrono>
#include <cstddef>
#include <memory>
#include <string>
#include <type_traits>
#include <vector>

namespace wigwag {

/// How a kernel is launched: what stands between `<<<` and `>>>`.
struct CudaLaunch {
  dim3 blocks = 1;
  dim3 threads = 1;
  std::size_t sharedBytes = 0;
  cudaStream_t stream = nullptr;
};

/// The launches of one kernel since the profile was last taken.
struct CudaKernelTime {
  std::string name;
  std::size_t launches = 0;
  std::chrono::nanoseconds total{0};
};

/// The process's CUDA devices. Any thread may call, and no call changes the current device. A
/// device number that does not exist is an `ArgumentError`, or a `CudaError` if there is no GPU.
class WIGWAG_API CudaPlatform {
 public:
  /// Works with no driver and no GPU too.
  static CudaPlatform& get();

  CudaPlatform(const CudaPlatform&) = delete;
  CudaPlatform& operator=(const CudaPlatform&) = delete;

  // Queries.

  int deviceCount() const noexcept;
  /// Empty if there are some.
  const std::string& whyNoDevices() const noexcept;
  std::string name(int device) const;
  /// A feature or limit, such as `cudaDevAttrManagedMemory`.
  int attribute(int device, cudaDeviceAttr which) const;

  // Memory. A lack of it is a `ResourceError`.

  CudaDeviceBuffer allocate(int device, std::size_t bytes) const;
  CudaPinnedBuffer allocatePinned(int device, std::size_t bytes) const;
  CudaManagedBuffer allocateManaged(int device, std::size_t bytes) const;
  CudaStreamBuffer allocateOnStream(int device, std::size_t bytes, cudaStream_t stream) const;

  /// Enqueues a copy between any two of the host and the devices, on a stream of the current one.
  /// Offsets count bytes. A range that leaves its buffer or overlaps the other is refused.
  void copy(Buffer to, std::size_t toOffset, ConstBuffer from, std::size_t fromOffset,
            std::size_t bytes, cudaStream_t stream) const;

  /// Blocks until all work on `device` is done.
  void synchronize(int device) const;

  // Code.

  /// Compiles `source` for `device` and loads it, unless that has been done before. Loading may
  /// wait for running kernels. Throws `CudaCompileError`.
  CudaModule compile(int device, const CudaSource& source);

  /// What is compiled from now on is also written there. An empty path turns that off.
  void setDumpDirectory(const std::string& directory);

  /// Enqueues `kernel`. The arguments must have exactly the types of its parameters.
  template <class... Arguments>
    requires(std::is_trivially_copyable_v<Arguments> && ...)
  void launch(CudaKernel kernel, const CudaLaunch& how, Arguments... arguments) {
    void* addresses[] = {&arguments..., nullptr};
    launchWithAddresses(kernel, how, addresses);
  }

  /// The same, with the address of each argument.
  void launchWithAddresses(CudaKernel kernel, const CudaLaunch& how, void** arguments);

  // Profiling. It covers the collectives' kernels too, but nothing that is captured in a graph.

  /// Puts events around each launch from now on. Launches still return at once.
  void setProfiling(bool isOn) noexcept;

  /// Waits for the timed launches on `device`, and gives their times, the longest total first.
  std::vector<CudaKernelTime> takeProfile(int device);

 private:
  CudaPlatform();
  ~CudaPlatform();

  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace wigwag
