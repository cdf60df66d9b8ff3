#pragma once

// Strided arrays in the protocol. It sees one as a contiguous buffer at a tagged address, and only
// the loads and stores look up where a byte really is. So an array is packed straight into the
// slots, a slice at a time, and a peer cannot tell it from a plain buffer.
//
// NVRTC compiles this file too, so it includes nothing.

#if defined(__CUDACC__)
#define WIGWAG_ANYWHERE __host__ __device__ inline
#else
#define WIGWAG_ANYWHERE inline
#endif

namespace wigwag::detail::gpu::protocol {

using Address = unsigned long long;

// A tagged address has this bit, the peer whose array it is, and the offset in the packed bytes.
inline constexpr Address kStridedBit = Address{1} << 62;
inline constexpr int kOffsetBits = 48;

WIGWAG_ANYWHERE bool isStrided(const void* address) {
  return (reinterpret_cast<Address>(address) & kStridedBit) != 0;
}

WIGWAG_ANYWHERE int ownerOfStrided(const void* address) {
  return static_cast<int>((reinterpret_cast<Address>(address) ^ kStridedBit) >> kOffsetBits);
}

WIGWAG_ANYWHERE Address offsetOfStrided(const void* address) {
  return reinterpret_cast<Address>(address) % (Address{1} << kOffsetBits);
}

// A StridedArray as kernels read it, in its peer's table. A run holds whole elements.
struct StridedLayout {
  struct Axis {
    Address extent;
    long long stride;
    Address reciprocal;  // of the extent
  };

  // A kernel multiplies by this in place of dividing.
  static constexpr Address reciprocalOf(Address divisor) { return ~Address{0} / divisor; }

  WIGWAG_ANYWHERE char* locate(Address offset) const {
    Address rest = offset / runBytes;
    char* place = base + (offset - rest * runBytes);
    for (unsigned i = 0; i + 1 < axisCount; ++i) {
      const Address next = rest / axes[i].extent;
      place += static_cast<long long>(rest - next * axes[i].extent) * axes[i].stride;
      rest = next;
    }
    return place + static_cast<long long>(rest) * axes[axisCount - 1].stride;
  }

  char* base;
  Address runBytes;
  Address runReciprocal;
  unsigned axisCount;  // at least 1
  unsigned grain;      // the largest of 1, 2, 4 and 8 that divides every run's address and length
  Axis axes[15];       // the fastest first
};

}  // namespace wigwag::detail::gpu::protocol
