#include "communicator/address.h"

#include <algorithm>
#include <array>

#include "communicator/layout.h"

namespace wigwag::detail {
namespace {

// A few of these stay in L1 between packing and use.
constexpr std::size_t kPackedBlock = 4096;

}  // namespace

void copyStrided(Address target, ConstAddress source, std::size_t bytes) noexcept {
  if (!source.isStrided()) {
    if (target.isStrided()) target.array->unpack(target.offset, source.pointer(), bytes);
    return;
  }
  if (!target.isStrided()) return source.array->pack(target.pointer(), source.offset, bytes);
  if (target.array == source.array && target.offset == source.offset) return;
  std::array<std::byte, kPackedBlock> block;
  for (std::size_t done = 0; done < bytes; done += block.size()) {
    const std::size_t length = std::min(block.size(), bytes - done);
    source.array->pack(block.data(), source.offset + done, length);
    target.array->unpack(target.offset + done, block.data(), length);
  }
}

void Combiner::inBlocks(const Reducer& reducer, Address target, std::size_t bytes, bool finishes) {
  const std::size_t block = wholeElementsWithin(kPackedBlock, reducer.elementSize());
  blocks_.resize((strided_.size() + 1) * block);
  for (std::size_t done = 0; done < bytes; done += block) {
    const std::size_t length = std::min(block, bytes - done);
    std::byte* spare = blocks_.data();
    for (const StridedSource& source : strided_) {
      copyStrided(spare, source.address + done, length);
      pointers_[source.index] = spare;
      spare += block;
    }
    reducer.combine(target.isStrided() ? spare : target.pointer() + done, pointers_,
                    length / reducer.elementSize(), finishes);
    if (target.isStrided()) copyStrided(target + done, spare, length);
    for (const void*& pointer : pointers_)
      pointer = static_cast<const std::byte*>(pointer) + length;
  }
}

}  // namespace wigwag::detail
