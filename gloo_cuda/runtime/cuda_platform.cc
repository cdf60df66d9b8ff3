#include <fmt/core.h>
#include <wigwag/cuda/platform.h>

#include <map>

#include "core/mutex.h"
#include "gloo_cuda/runtime/image_cache.h"
#include "gloo_cuda/runtime/launch.h"
#include "gloo_cuda/runtime/module.h"
#include "gloo_cuda/runtime/platform.h"
#include "gloo_cuda/runtime/profiler.h"

namespace wigwag {
namespace {

namespace runtime = detail::gpu::runtime;
using runtime::require;

struct PlatformDevice {
  detail::Mutex loading;
  std::map<const runtime::Image*, runtime::LoadedModule> modules WIGWAG_GUARDED_BY(loading);
};

template <class Void>
auto* rangeStart(std::string_view role, BasicBuffer<Void> buffer, std::size_t offset,
                 std::size_t bytes) {
  if (offset > buffer.bytes() || bytes > buffer.bytes() - offset) {
    throw ArgumentError(fmt::format("copy: {} bytes at offset {} leave the {}, which has {}", bytes,
                                    offset, role, buffer.bytes()));
  }
  if (buffer.data() == nullptr && buffer.bytes() > 0) {
    throw ArgumentError(fmt::format("copy: the {} is a null pointer", role));
  }
  using Byte = std::conditional_t<std::is_const_v<Void>, const std::byte, std::byte>;
  return static_cast<Byte*>(buffer.data()) + offset;
}

}  // namespace

struct CudaPlatform::State {
  PlatformDevice& at(int device) {
    if (devices.empty()) throw CudaError(whyNoDevices);
    if (device < 0 || device >= static_cast<int>(devices.size())) {
      throw ArgumentError(
          fmt::format("there is no GPU {}: this process sees {}", device, devices.size()));
    }
    return devices[device];
  }

  CudaDeviceGuard enter(int device) {
    at(device);
    return CudaDeviceGuard(device);
  }

  std::vector<PlatformDevice> devices;
  std::string whyNoDevices;
  runtime::ImageCache images;
};

// Never destroyed: threads may still launch while the process exits.
CudaPlatform& CudaPlatform::get() {
  static auto* const platform = new CudaPlatform;
  return *platform;
}

CudaPlatform::CudaPlatform() : state_(std::make_unique<State>()) {
  try {
    int count = 0;
    const cudaError_t status = cudaGetDeviceCount(&count);
    require(status == cudaSuccess && count == 0 ? cudaErrorNoDevice : status, "find a GPU");
    state_->devices = std::vector<PlatformDevice>(count);
  } catch (const Error& error) {
    state_->whyNoDevices = error.what();
  }
}

CudaPlatform::~CudaPlatform() = default;

int CudaPlatform::deviceCount() const noexcept { return static_cast<int>(state_->devices.size()); }

const std::string& CudaPlatform::whyNoDevices() const noexcept { return state_->whyNoDevices; }

std::string CudaPlatform::name(int device) const {
  state_->at(device);
  cudaDeviceProp properties{};
  require(cudaGetDeviceProperties(&properties, device), "query the GPU");
  return properties.name;
}

int CudaPlatform::attribute(int device, cudaDeviceAttr which) const {
  state_->at(device);
  int value = 0;
  require(cudaDeviceGetAttribute(&value, which, device), "query the GPU");
  return value;
}

CudaDeviceBuffer CudaPlatform::allocate(int device, std::size_t bytes) const {
  const CudaDeviceGuard onDevice = state_->enter(device);
  return CudaDeviceBuffer(bytes);
}

CudaPinnedBuffer CudaPlatform::allocatePinned(int device, std::size_t bytes) const {
  const CudaDeviceGuard onDevice = state_->enter(device);
  return CudaPinnedBuffer(bytes);
}

CudaManagedBuffer CudaPlatform::allocateManaged(int device, std::size_t bytes) const {
  const CudaDeviceGuard onDevice = state_->enter(device);
  return CudaManagedBuffer(bytes);
}

CudaStreamBuffer CudaPlatform::allocateOnStream(int device, std::size_t bytes,
                                                cudaStream_t stream) const {
  const CudaDeviceGuard onDevice = state_->enter(device);
  return {bytes, stream};
}

void CudaPlatform::copy(Buffer to, std::size_t toOffset, ConstBuffer from, std::size_t fromOffset,
                        std::size_t bytes, cudaStream_t stream) const {
  std::byte* const target = rangeStart("destination", to, toOffset, bytes);
  const std::byte* const source = rangeStart("source", from, fromOffset, bytes);
  if (stream == kStreamNotSet) throw ArgumentError("kStreamNotSet is not a stream");
  if (bytes == 0 || target == source) return;
  if (std::less<>()(target, source + bytes) && std::less<>()(source, target + bytes)) {
    throw ArgumentError("copy: the source and the destination overlap");
  }
  state_->at(0);
  require(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream), "copy a buffer");
}

void CudaPlatform::synchronize(int device) const {
  const CudaDeviceGuard onDevice = state_->enter(device);
  require(cudaDeviceSynchronize(), "wait for the GPU");
}

CudaModule CudaPlatform::compile(int device, const CudaSource& source) {
  const int architecture = 10 * attribute(device, cudaDevAttrComputeCapabilityMajor) +
                           attribute(device, cudaDevAttrComputeCapabilityMinor);
  const runtime::Image& image = state_->images.get(source, architecture);
  PlatformDevice& own = state_->at(device);
  const detail::MutexLock lock(own.loading);
  return CudaModule(own.modules.try_emplace(&image, image, device).first->second);
}

void CudaPlatform::setDumpDirectory(const std::string& directory) {
  state_->images.setDumpDirectory(directory);
}

void CudaPlatform::launchWithAddresses(CudaKernel kernel, const CudaLaunch& how, void** arguments) {
  if (kernel.function == nullptr) throw ArgumentError("launch: the kernel is empty");
  state_->at(kernel.device);
  runtime::launchWithAddresses(kernel, how, arguments);
}

void CudaPlatform::setProfiling(bool isOn) noexcept { runtime::Profiler::isOn = isOn; }

std::vector<CudaKernelTime> CudaPlatform::takeProfile(int device) {
  const CudaDeviceGuard onDevice = state_->enter(device);
  return runtime::Profiler::of(device).take();
}

}  // namespace wigwag
