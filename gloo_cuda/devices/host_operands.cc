#include "gloo_cuda/devices/host_operands.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace wigwag::detail::gpu::devices {
namespace {

// How much of a strided operand is packed at a time.
constexpr std::size_t kPackedSliceBytes = 16 << 10;

// How many of `most` bytes lie together from `offset` on.
std::size_t runFrom(protocol::Operand operand, std::size_t offset, std::size_t most) {
  if (operand.layout == nullptr) return most;
  const std::size_t run = operand.layout->runBytes;
  return std::min<std::size_t>(most, run - (operand.address + offset) % run);
}

protocol::Operand advanced(protocol::Operand operand, std::size_t bytes) {
  return {operand.address + bytes, operand.layout};
}

}  // namespace

void copyOnHost(protocol::Operand to, protocol::Operand from, schedule::Extent range) {
  const std::size_t end = range.offset + range.bytes;
  for (std::size_t at = range.offset; at < end;) {
    const std::size_t bytes = runFrom(to, at, runFrom(from, at, end - at));
    std::memcpy(to.at(at), from.at(at), bytes);
    at += bytes;
  }
}

void reduceOnHost(const protocol::ReduceTask& task, const reduce::Reducer& reducer,
                  schedule::Extent range) {
  if (range.bytes == 0) return;
  const std::size_t sliceBytes = kPackedSliceBytes - kPackedSliceBytes % reducer.elementSize();
  std::vector<const void*> sources(task.sourceCount);
  std::vector<std::vector<std::byte>> buffers(task.sourceCount + 1);  // the last for the result
  const auto packedPlaceOf = [&](protocol::Operand operand, std::vector<std::byte>& buffer) {
    if (operand.layout == nullptr) return operand;
    buffer.resize(sliceBytes);
    return protocol::Operand{reinterpret_cast<protocol::Address>(buffer.data()), nullptr};
  };

  for (std::size_t at = range.offset; at < range.offset + range.bytes; at += sliceBytes) {
    const schedule::Extent all{0, std::min(sliceBytes, range.offset + range.bytes - at)};
    for (int i = 0; i < task.sourceCount; ++i) {
      const protocol::Operand source = advanced(task.source(i), at);
      const protocol::Operand packed = packedPlaceOf(source, buffers[i]);
      if (source.layout != nullptr) copyOnHost(packed, source, all);
      sources[i] = packed.at(0);
    }
    const protocol::Operand result = packedPlaceOf(advanced(task.targets[0], at), buffers.back());
    reducer.combine(result.at(0), sources, all.bytes / reducer.elementSize(), /*finishes=*/true);
    for (int i = task.targets[0].layout != nullptr ? 0 : 1; i < task.targetCount; ++i) {
      copyOnHost(advanced(task.targets[i], at), result, all);
    }
  }
}

}  // namespace wigwag::detail::gpu::devices
