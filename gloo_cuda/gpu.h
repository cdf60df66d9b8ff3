#pragma once

// Collectives on GPU buffers. As a rule a call only enqueues kernels: docs/gpu.md lists where it
// waits.
//
// A CudaCommunicator (api/) is a handle on a CudaGroup (group/). For each call, the group's Planner
// makes a KernelPlan, and its KernelLauncher (launch/) puts that on a stream through a Device
// (devices/). One kernel (kernels/) runs every plan, with the code of protocol/. Between hosts the
// kernel hands its data to the Proxy (proxy/). Where each rank has a GPU of its own, NCCL takes the
// kernel's place (nccl/). p2p/ has tagged messages, which need no group on the GPU. runtime/ wraps
// CUDA itself: memory, launches and compilation.
//
// The caller's thread enqueues. Each group has a watchdog thread, which passes failures between the
// kernels and the other ranks, and on the proxy and NCCL paths one thread more. A CudaP2p has one
// too.

#include <atomic>

#include "gloo_cuda/protocol/layout.h"

namespace wigwag::detail::gpu {

using protocol::KernelLaunch;
using protocol::KernelPlan;
using protocol::Word;

// The host's side of the words that it shares with kernels.
inline Word loadWord(const Word& word) { return std::atomic_ref(const_cast<Word&>(word)).load(); }
inline void storeWord(Word& word, Word value) { std::atomic_ref(word).store(value); }

}  // namespace wigwag::detail::gpu
