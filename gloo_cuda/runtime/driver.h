#pragma once

#include <cuda.h>

#include <string_view>

#include "gloo_cuda/runtime/platform.h"

// The driver's function of that name, looked up once. <cuda.h> turns some names into a later
// version's, hence the two steps.
#define WIGWAG_DRIVER(name) WIGWAG_DRIVER_SPELLED(name)
#define WIGWAG_DRIVER_SPELLED(name)                                   \
  [] {                                                                \
    static const auto function = reinterpret_cast<decltype(&(name))>( \
        ::wigwag::detail::gpu::runtime::driverFunction(#name));       \
    return function;                                                  \
  }()

namespace wigwag::detail::gpu::runtime {

// The two interfaces number their errors alike.
inline void require(CUresult status, std::string_view what) {
  require(static_cast<cudaError_t>(status), what);
}

}  // namespace wigwag::detail::gpu::runtime
