#pragma once

// kernels/ is all of the library's device code. kernels.cu gives the code of protocol/ a CUDA
// thread block to run on, and the headers beside it load, reduce and store for it.

#include <wigwag/types.h>

#include <cstddef>
#include <cstdint>

// Kernels are named by their address, for cudaLaunchKernel, and each takes one argument. That keeps
// everything but the device code out of nvcc's hands.

namespace wigwag::detail::gpu::kernels {

inline constexpr int kBlockThreads = 256;

// Takes a KernelLaunch, and runs in blocks of kBlockThreads. It may start early: see
// runtime/launch.h.
const void* callKernel();

// The same, but faster, for a short allreduce of aligned buffers that is a sum, or an average over
// a power of two. Null for a type that has none.
const void* shortSumKernel(DataType type);

// Takes a MessageCopy, and runs in blocks of kBlockThreads.
const void* messageKernel();

struct Upload {
  static constexpr std::size_t kMaxWords = 128;

  std::uint64_t* to;  // null for a launch that is to have no effect
  std::uint64_t words[kMaxWords];
};

// Takes an Upload, and runs with a thread for each word. A graph keeps a kernel's argument, which
// it would not do for the source of a copy.
const void* uploadKernel();

// The value is `*sequence` if that is given.
struct FlagStep {
  enum class Kind : std::uint8_t { kWrite, kWait, kAdvance };

  Kind kind = Kind::kWrite;
  std::uint64_t* flag = nullptr;
  std::uint64_t value = 0;
  const std::uint64_t* sequence = nullptr;
  std::uint64_t timeoutNanoseconds = 0;
  const std::uint64_t* abort = nullptr;
  std::uint64_t* failed = nullptr;
};

// Takes a FlagStep, and runs as one thread. With one kernel for all steps, none can be launched for
// the first time, and so be loaded, while another waits.
const void* flagKernel();

}  // namespace wigwag::detail::gpu::kernels
