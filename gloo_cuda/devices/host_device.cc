#include "gloo_cuda/devices/host_device.h"

#include <wigwag/error.h>

#include <algorithm>
#include <cstring>

#include "core/shared_memory.h"
#include "core/system.h"
#include "gloo_cuda/devices/host_block.h"
#include "gloo_cuda/devices/host_operands.h"
#include "gloo_cuda/polling.h"
#include "gloo_cuda/runtime/compiled_reduction.h"

namespace wigwag::detail::gpu {

HostDevice::HostDevice() : facts_{.context = randomId(), .isHost = true} {}

Memory HostDevice::allocate(std::size_t bytes) {
  const auto pages = std::make_shared<SharedMemory>(SharedMemory::createFile(bytes));
  return {pages, pages->data()};
}

std::string HostDevice::exportMemory(const Memory& /*memory*/) {
  throw SetupError("a rank with host buffers has no GPU memory to share");
}

Memory HostDevice::importMemory(const std::string& /*handle*/) {
  throw SetupError("a rank with host buffers cannot map GPU memory");
}

void HostDevice::launch(const Launch& launch, int /*blocks*/, Stream /*stream*/) {
  runBlockOnHost(launch, 0, 1);
}

void HostDevice::requireRunnable(const Plan& plan) {
  if (CompiledReduction::of(*plan.custom) == nullptr) return;
  throw ArgumentError("a rank with host buffers takes a Reduction::custom, not a compiled one");
}

void HostDevice::carryOut(const Order* order, const Plan& plan, int /*blocks*/, Stream /*stream*/) {
  const Reducer reducer(plan.signature.type, plan.elementSize, *plan.custom, 1);
  carryOutOnHost(*order, reducer, {0, order->bytes});
}

void HostDevice::upload(Word* to, std::span<const Word> words, Stream /*stream*/) {
  std::ranges::copy(words, to);
}

void HostDevice::copy(void* to, const void* from, std::size_t bytes, Stream /*stream*/) {
  if (bytes > 0 && to != from) std::memcpy(to, from, bytes);
}

void HostDevice::awaitZero(const Word* word, Stream /*stream*/) {
  pollUntil([&] { return loadWord(*word) == 0; });
}

void HostDevice::awaitAtLeast(const Word* word, Word value, Stream /*stream*/) {
  pollUntil([&] { return loadWord(*word) >= value; });
}

}  // namespace wigwag::detail::gpu
