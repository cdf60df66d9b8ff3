#include <wigwag/cuda/descriptors.h>

#include <array>
#include <cstdint>
#include <cstring>

#include "gloo_cuda/runtime/launch.h"
#include "gloo_cuda/runtime/platform.h"

namespace wigwag {

void syncDescriptor(ArrayDescriptor* deviceCopy, const ArrayDescriptor& host, cudaStream_t stream) {
  void* const address = detail::gpu::runtime::deviceAddressOf(deviceCopy, alignof(ArrayDescriptor));
  if (address == nullptr) {
    throw ArgumentError(
        "syncDescriptor: the copy must be an aligned descriptor in device, managed or pinned "
        "memory. For a __device__ variable, call syncDescriptorToSymbol.");
  }
  std::array<std::uint64_t, sizeof host / sizeof(std::uint64_t)> words{};
  std::memcpy(words.data(), &host, sizeof host);
  detail::gpu::runtime::uploadWords(static_cast<std::uint64_t*>(address), words, stream);
}

}  // namespace wigwag
