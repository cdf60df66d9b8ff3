#include "gloo_cuda/devices/host_operands.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace wigwag::detail::gpu {
namespace {

// How much of a strided operand is packed at a time.
constexpr std::size_t kPackedStretch = 16 << 10;

// How many of `most` bytes lie together from `offset` on.
std::size_t runFrom(Operand operand, std::size_t offset, std::size_t most) {
  if (operand.layout == nullptr) return most;
  const std::size_t run = operand.layout->runBytes;
  return std::min<std::size_t>(most, run - (operand.address + offset) % run);
}

Operand advanced(Operand operand, std::size_t bytes) {
  return {operand.address + bytes, operand.layout};
}

}  // namespace

void copyOnHost(Operand to, Operand from, Extent part) {
  const std::size_t end = part.offset + part.bytes;
  for (std::size_t at = part.offset; at < end;) {
    const std::size_t bytes = runFrom(to, at, runFrom(from, at, end - at));
    std::memcpy(to.at(at), from.at(at), bytes);
    at += bytes;
  }
}

void carryOutOnHost(const Order& order, const Reducer& reducer, Extent part) {
  if (part.bytes == 0) return;
  const std::size_t stretch = kPackedStretch - kPackedStretch % reducer.elementSize();
  std::vector<const void*> sources(order.sourceCount);
  std::vector<std::vector<std::byte>> rooms(order.sourceCount + 1);  // the last for the result
  const auto packedPlaceOf = [&](Operand operand, std::vector<std::byte>& room) {
    if (operand.layout == nullptr) return operand;
    room.resize(stretch);
    return Operand{reinterpret_cast<Address>(room.data()), nullptr};
  };

  for (std::size_t at = part.offset; at < part.offset + part.bytes; at += stretch) {
    const Extent all{0, std::min(stretch, part.offset + part.bytes - at)};
    for (int i = 0; i < order.sourceCount; ++i) {
      const Operand source = advanced(order.source(i), at);
      const Operand packed = packedPlaceOf(source, rooms[i]);
      if (source.layout != nullptr) copyOnHost(packed, source, all);
      sources[i] = packed.at(0);
    }
    const Operand result = packedPlaceOf(advanced(order.targets[0], at), rooms.back());
    reducer.combine(result.at(0), sources, all.bytes / reducer.elementSize(), /*finishes=*/true);
    for (int i = order.targets[0].layout != nullptr ? 0 : 1; i < order.targetCount; ++i) {
      copyOnHost(advanced(order.targets[i], at), result, all);
    }
  }
}

}  // namespace wigwag::detail::gpu
