#pragma once

#include <memory>

#include "gloo_cuda/devices/device.h"

namespace wigwag::detail::gpu::devices {

// GPU number `ordinal`, with its kernels loaded. No call on it changes the current device.
std::unique_ptr<Device> makeCudaDevice(int ordinal);

// Whether the capture that `stream` is in, if any, has allocated `address`.
bool liesInCapturedAllocation(const void* address, Stream stream);

}  // namespace wigwag::detail::gpu::devices
