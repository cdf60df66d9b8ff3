#include "communicator/call/address.h"

#include <algorithm>
#include <array>

#include "algorithms/schedule/geometry.h"

namespace wigwag::detail::call {
namespace {

// A few of these stay in L1 between packing and use.
constexpr std::size_t kSliceBytes = 4096;

}  // namespace

void copyStrided(Address target, ConstAddress source, std::size_t bytes) noexcept {
  if (!source.isStrided()) {
    if (target.isStrided()) target.array->unpack(target.offset, source.pointer(), bytes);
    return;
  }
  if (!target.isStrided()) return source.array->pack(target.pointer(), source.offset, bytes);
  if (target.array == source.array && target.offset == source.offset) return;
  std::array<std::byte, kSliceBytes> slice;
  for (std::size_t done = 0; done < bytes; done += slice.size()) {
    const std::size_t length = std::min(slice.size(), bytes - done);
    source.array->pack(slice.data(), source.offset + done, length);
    target.array->unpack(target.offset + done, slice.data(), length);
  }
}

void Combiner::inSlices(const reduce::Reducer& reducer, Address target, std::size_t bytes,
                        bool finishes) {
  const std::size_t slice = schedule::wholeElementsWithin(kSliceBytes, reducer.elementSize());
  slices_.resize((strided_.size() + 1) * slice);
  for (std::size_t done = 0; done < bytes; done += slice) {
    const std::size_t length = std::min(slice, bytes - done);
    std::byte* unused = slices_.data();
    for (const StridedSource& source : strided_) {
      copyStrided(unused, source.address + done, length);
      pointers_[source.index] = unused;
      unused += slice;
    }
    reducer.combine(target.isStrided() ? unused : target.pointer() + done, pointers_,
                    length / reducer.elementSize(), finishes);
    if (target.isStrided()) copyStrided(target + done, unused, length);
    for (const void*& pointer : pointers_)
      pointer = static_cast<const std::byte*>(pointer) + length;
  }
}

}  // namespace wigwag::detail::call
