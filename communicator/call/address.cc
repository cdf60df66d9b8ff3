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
  const std::size_t size = reducer.elementSize();
  const auto isScaled = [](const StagedSource& source) { return source.address.isScaled(); };
  const bool widens = target.isScaled() || std::ranges::any_of(staged_, isScaled);
  const auto isConverted = [&](ConstAddress address) {
    return widens && address.storedBytes(size) != sizeof(float);
  };
  for (std::size_t index = 0; widens && index < pointers_.size(); ++index) {
    if (const auto* plain = static_cast<const std::byte*>(pointers_[index]))
      staged_.push_back({index, plain});
  }
  const reduce::Reducer arithmetic = widens ? reducer.widened() : reducer;
  const std::size_t slice = schedule::wholeElementsWithin(kSliceBytes, arithmetic.elementSize());
  const std::size_t step = slice / arithmetic.elementSize() * size;
  slices_.resize((staged_.size() + 2) * slice);
  std::byte* const packed = slices_.data();

  for (std::size_t done = 0; done < bytes; done += step) {
    const std::size_t length = std::min(step, bytes - done);
    const std::size_t count = length / size;
    std::byte* unused = packed + slice;
    for (const StagedSource& source : staged_) {
      ConstAddress from = source.address + done;
      const bool converts = isConverted(from);
      if (from.isStrided()) {
        copyStrided(converts ? packed : unused, from, from.storedBytes(length));
        from = converts ? packed : unused;
      }
      if (converts) reducer.widen(unused, from.pointer(), count);
      pointers_[source.index] = converts ? unused : from.pointer();
      unused += slice;
    }
    const Address to = target + done;
    std::byte* const result = to.isStrided() ? packed : to.pointer();
    arithmetic.combine(isConverted(to) ? unused : result, pointers_, count, finishes);
    if (isConverted(to)) reducer.narrow(result, unused, count);
    if (to.isStrided()) copyStrided(to, result, to.storedBytes(length));
    for (const void*& pointer : pointers_)
      pointer = static_cast<const std::byte*>(pointer) + length;
  }
}

}  // namespace wigwag::detail::call
