#pragma once

// How the elements of a tagged message (p2p/) get between the program's array and packed bytes.

#include <algorithm>
#include <cstddef>

#include "gloo_cuda/protocol/layout.h"

namespace wigwag::detail::gpu::protocol {

// What a receive's stream and the host tell each other, in pinned memory. The two counts are of
// bytes from the message's start, and end at kWhole.
struct ReceiveFlags {
  // A stream compares by the sign of a difference, so this is not the largest word.
  static constexpr Word kWhole = Word{1} << 62;

  // Reads of one address cross the bus one at a time, so the blocks spread over several copies.
  static constexpr int kSourceCopies = 32;
  struct alignas(64) Source {
    Word address;  // of the whole message in its sender's GPU memory, or 0 for the ring
  };

  Source sources[kSourceCopies];
  Word hasFailed;  // these two are set before `arrived` grows
  Word arrived;
  alignas(128) Word consumed;  // only the stream writes it
};

// The argument of the kernel that packs a strided send, or unpacks a receive.
struct MessageCopy {
  // A message from the host comes in chunks, through a ring in pinned memory that holds this many.
  static constexpr std::size_t kRingChunks = 2;

  std::byte* array = nullptr;   // may be a tagged address, for `layout`
  std::byte* packed = nullptr;  // all of a send, or a receive's ring
  std::size_t bytes = 0;        // of the message
  bool isPackedOnHost = true;

  // Only for a receive.
  ReceiveFlags* flags = nullptr;
  Word* hasFailed = nullptr;  // may be null
  std::size_t chunkBytes = 0;
  // With one block it may take all chunks, wait for each, and say when it has consumed it.
  // Otherwise it takes one chunk, and the stream does those two things.
  bool takesAllChunks = false;
  std::size_t firstChunk = 0;

  StridedLayout layout{};

  // An empty message has one.
  constexpr std::size_t chunks() const {
    return std::max<std::size_t>(1, schedule::divideRoundingUp(bytes, chunkBytes));
  }
  constexpr schedule::Extent chunk(std::size_t index) const {
    return schedule::Extent{0, bytes}.slice(index, chunkBytes);
  }
  constexpr std::size_t offsetInRing(std::size_t index) const {
    return index % kRingChunks * chunkBytes;
  }
  // The value of a count in ReceiveFlags after that chunk.
  constexpr Word countAfter(std::size_t index) const {
    return index + 1 < chunks() ? (index + 1) * chunkBytes : ReceiveFlags::kWhole;
  }
};

// The kernel's body. The host ends every wait. `Block` is as in primitives.h, with two differences:
// the last argument of `copy` says whether the bytes cross the bus, and `share(word)` is a barrier
// that gives all threads what the first one loads.
template <class Block>
WIGWAG_PROTOCOL void runMessageCopy(Block& block, const MessageCopy& copy) {
  if (copy.flags == nullptr)
    return block.copy(copy.packed, copy.array, copy.bytes, copy.isPackedOnHost);
  ReceiveFlags& flags = *copy.flags;
  const std::size_t end = copy.takesAllChunks ? copy.chunks() : copy.firstChunk + 1;
  for (std::size_t index = copy.firstChunk; index < end; ++index) {
    // Acquires: pairs with the store in IncomingMessage::release.
    while (copy.takesAllChunks && block.thread() == 0 &&
           block.load(flags.arrived) < copy.countAfter(index)) {
      block.pause();
    }
    const auto* const source = reinterpret_cast<const std::byte*>(
        block.share(flags.sources[block.index() % ReceiveFlags::kSourceCopies].address));
    const schedule::Extent chunk = copy.chunk(index);
    block.copy(copy.array + chunk.offset,
               source != nullptr ? source + chunk.offset : copy.packed + copy.offsetInRing(index),
               chunk.bytes, source == nullptr);
    block.sync();
    if (block.index() != 0 || block.thread() != 0) continue;
    if (copy.hasFailed != nullptr) block.store(*copy.hasFailed, block.load(flags.hasFailed));
    if (!copy.takesAllChunks) continue;
    block.fenceForHost();
    block.store(flags.consumed, copy.countAfter(index));
  }
}

}  // namespace wigwag::detail::gpu::protocol
