#pragma once

// Flags and time, as every kernel that waits or signals needs them.

#include <cstdint>
#include <cuda/atomic>

namespace wigwag::detail::gpu::kernels {

using SystemWord = cuda::atomic_ref<std::uint64_t, cuda::thread_scope_system>;

__device__ __forceinline__ std::uint64_t loadAcquire(const std::uint64_t& word) {
  return SystemWord(const_cast<std::uint64_t&>(word)).load(cuda::memory_order_acquire);
}

__device__ __forceinline__ std::uint64_t loadRelaxed(const std::uint64_t& word) {
  return SystemWord(const_cast<std::uint64_t&>(word)).load(cuda::memory_order_relaxed);
}

__device__ __forceinline__ void storeRelaxed(std::uint64_t& word, std::uint64_t value) {
  SystemWord(word).store(value, cuda::memory_order_relaxed);
}

__device__ __forceinline__ void releaseToSystem() {
  cuda::atomic_thread_fence(cuda::memory_order_acq_rel, cuda::thread_scope_system);
}

__device__ __forceinline__ void releaseToDevice() {
  cuda::atomic_thread_fence(cuda::memory_order_acq_rel, cuda::thread_scope_device);
}

__device__ __forceinline__ std::uint64_t nanosecondsNow() {
  std::uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

}  // namespace wigwag::detail::gpu::kernels
