#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <vector>

#include "core/os/caches.h"
#include "core/reduce/reducer.h"
#include "core/strided_array.h"

namespace wigwag::detail::call {

// A pointer that can also point into a strided array, as if that were packed. Whatever touches a
// caller's memory takes these, so an array is packed a slice at a time, and no peer needs to know.
template <class Byte>
struct BasicAddress {
  BasicAddress() = default;
  // `strided`, unless it is null, stands for all that lies at `at`.
  BasicAddress(Byte* at, const StridedArray* strided = nullptr, std::size_t skipped = 0) noexcept
      : start(at), array(strided), offset(skipped) {}

  template <class Other>
    requires(std::is_const_v<Byte> && !std::is_const_v<Other>)
  BasicAddress(BasicAddress<Other> other) noexcept
      : start(other.start), array(other.array), offset(other.offset), scale(other.scale) {}

  // For a Combiner, which alone can mix narrow floats with float32. The elements here have `stored`
  // bytes, and those of its reducer, by which bytes are counted from now on, have `counted`.
  BasicAddress scaled(std::size_t stored, std::size_t counted) const noexcept {
    BasicAddress result = *this;
    if (stored != counted) result.scale = static_cast<std::uint8_t>(kUnscaled * stored / counted);
    return result;
  }

  std::size_t storedBytes(std::size_t counted) const noexcept {
    return counted * scale / kUnscaled;
  }

  BasicAddress operator+(std::size_t bytes) const noexcept {
    BasicAddress result = *this;
    result.offset += storedBytes(bytes);
    return result;
  }

  bool isScaled() const noexcept { return scale != kUnscaled; }
  bool isStrided() const noexcept { return array != nullptr; }
  // Only if it is not strided.
  Byte* pointer() const noexcept { return start + offset; }

  static constexpr std::uint8_t kUnscaled = 4;

  Byte* start = nullptr;
  const StridedArray* array = nullptr;
  std::size_t offset = 0;
  std::uint8_t scale = kUnscaled;
};

using Address = BasicAddress<std::byte>;
using ConstAddress = BasicAddress<const std::byte>;

// memcpy, for buffers that may be empty and null, or the same memory.
inline void copyBytes(void* target, const void* source, std::size_t bytes) {
  if (bytes > 0 && target != source) std::memcpy(target, source, bytes);
}

// One of the two is strided, or both.
void copyStrided(Address target, ConstAddress source, std::size_t bytes) noexcept;

inline void copyAt(Address target, ConstAddress source, std::size_t bytes) {
  if (target.isStrided() || source.isStrided()) return copyStrided(target, source, bytes);
  copyBytes(target.pointer(), source.pointer(), bytes);
}

// The same, with non-temporal stores if it `bypassesCaches`. For an output that cannot stay in the
// caches, that saves reading it from memory.
inline void copyAt(Address target, ConstAddress source, std::size_t bytes, bool bypassesCaches) {
  constexpr std::size_t kLeastBytes = 4096;  // each such copy ends with a fence
  if (!bypassesCaches || bytes < kLeastBytes || target.isStrided() || source.isStrided())
    return copyAt(target, source, bytes);
  if (target.pointer() != source.pointer())
    os::copyNonTemporal(target.pointer(), source.pointer(), bytes);
}

// Reducer::prepare, from an address.
inline void prepareAt(const reduce::Reducer& reducer, std::byte* target, ConstAddress source,
                      std::size_t bytes) {
  if (source.isStrided()) copyStrided(target, source, bytes);
  reducer.prepare(target, source.isStrided() ? target : source.pointer(),
                  bytes / reducer.elementSize());
}

// Reducer::combine, for addresses. If any is scaled, it works in float32, and rounds only for a
// target that is narrow. It is reused, so that it does not allocate.
class Combiner {
 public:
  // Follow with an `add` for each source, and then with `combine`.
  void begin() noexcept {
    pointers_.clear();
    staged_.clear();
  }

  void add(ConstAddress source) {
    const bool isStaged = source.isStrided() || source.isScaled();
    if (isStaged) staged_.push_back({pointers_.size(), source});
    pointers_.push_back(isStaged ? nullptr : source.pointer());
  }

  void combine(const reduce::Reducer& reducer, Address target, std::size_t bytes, bool finishes) {
    if (target.isStrided() || target.isScaled() || !staged_.empty())
      return inSlices(reducer, target, bytes, finishes);
    reducer.combine(target.pointer(), pointers_, bytes / reducer.elementSize(), finishes);
  }

 private:
  // One that may have to be packed or converted, a slice at a time.
  struct StagedSource {
    std::size_t index;
    ConstAddress address;
  };

  void inSlices(const reduce::Reducer& reducer, Address target, std::size_t bytes, bool finishes);

  std::vector<const void*> pointers_;
  std::vector<StagedSource> staged_;
  std::vector<std::byte> slices_;
};

}  // namespace wigwag::detail::call
