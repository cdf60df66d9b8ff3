#pragma once

// The one place where kernels are launched: a user's, through CudaPlatform, and this library's.

#include <wigwag/cuda/platform.h>

#include <cstdint>
#include <span>

namespace wigwag::detail::gpu::runtime {

enum class Start : std::uint8_t {
  kInOrder,
  // While the kernel before it on the stream is still ending. Only if canStartEarly.
  kEarly,
};

// For a kernel that begins with awaitEarlierKernel. That does nothing in code for a GPU before
// Hopper, which the driver may have compiled for this one.
bool canStartEarly(CudaKernel kernel);

void launchWithAddresses(CudaKernel kernel, const CudaLaunch& how, void** arguments,
                         Start start = Start::kInOrder);

// For a kernel of this library, which takes one argument.
void launchKernel(CudaKernel kernel, const void* argument, int blocks, int threads,
                  cudaStream_t stream, Start start = Start::kInOrder);

// Takes the words now, and writes them when the stream comes to it.
void uploadWords(std::uint64_t* to, std::span<const std::uint64_t> words, cudaStream_t stream);

}  // namespace wigwag::detail::gpu::runtime
