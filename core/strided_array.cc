#include "core/strided_array.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string>
#include <type_traits>

#include "core/data_type.h"

namespace wigwag::detail {
namespace {

// No array spans more bytes, which keeps the sums of offsets below from overflowing.
constexpr std::size_t kMaxSpanBytes = std::size_t{1} << 57;

std::size_t magnitudeOf(std::ptrdiff_t stride) {
  return stride < 0 ? 0 - static_cast<std::size_t>(stride) : static_cast<std::size_t>(stride);
}

// Two runs overlap if some change of the indices moves less than a run's length. The search goes
// from the longest stride down, and tries only the moves that the shorter ones could undo. Where
// the dimensions nest, as in any slice or transpose of a dense array, there are none.
class OverlapSearch {
 public:
  OverlapSearch(std::span<const Dimension> dimensions, std::size_t runBytes)
      : count_(dimensions.size()) {
    const auto sorted = std::span(dimensions_).first(count_);
    std::ranges::copy(dimensions, sorted.begin());
    for (Dimension& dimension : sorted) dimension.stride = std::abs(dimension.stride);
    std::ranges::sort(sorted, {}, &Dimension::stride);
    reach_[0] = static_cast<std::ptrdiff_t>(runBytes) - 1;
    for (std::size_t i = 0; i < count_; ++i) reach_[i + 1] = reach_[i] + last(i) * sorted[i].stride;
  }

  bool findsOverlap() {
    return count_ > 0 && (dimensions_[0].stride == 0 || search(count_, 0, false));
  }
  bool gaveUp() const { return triesLeft_ < 0; }

 private:
  std::ptrdiff_t last(std::size_t i) const {
    return static_cast<std::ptrdiff_t>(dimensions_[i].extent) - 1;
  }

  // Whether the `left` shortest dimensions can bring `distance` within a run.
  bool search(std::size_t left, std::ptrdiff_t distance, bool hasMoved) {
    if (std::abs(distance) > reach_[left]) return false;
    if (left == 0) return hasMoved;
    const std::size_t i = left - 1;
    const std::ptrdiff_t stride = dimensions_[i].stride;
    // A move and its opposite find the same pair, so the first one goes forward.
    const std::ptrdiff_t first =
        std::max(hasMoved ? -last(i) : 0, (-reach_[i] - distance) / stride);
    for (auto move = first; move <= std::min(last(i), (reach_[i] - distance) / stride); ++move) {
      if (--triesLeft_ < 0 || search(i, distance + move * stride, hasMoved || move != 0))
        return true;
    }
    return false;
  }

  std::size_t count_;
  std::array<Dimension, kMaxDimensions> dimensions_{};
  std::array<std::ptrdiff_t, kMaxDimensions + 1> reach_{};
  int triesLeft_ = 1 << 22;
};

// What is wrong with the descriptor, or nothing.
std::string findDefect(const ConstArrayDescriptor& array) {
  if (array.dimensionCount < 0 || array.dimensionCount > kMaxDimensions)
    return fmt::format("has {} dimensions, but may have 0 to 15", array.dimensionCount);
  if (!isValid(array.type)) return "has no valid type";
  if (array.elementSize == 0 ||
      (array.type != DataType::kOpaque && array.elementSize != sizeOf(array.type))) {
    return fmt::format("holds {}, which cannot have {} bytes", wigwag::nameOf(array.type),
                       array.elementSize);
  }
  const auto dimensions =
      std::span(array.dimensions, static_cast<std::size_t>(array.dimensionCount));
  if (std::ranges::count(dimensions, 0, &Dimension::extent) > 0) return {};
  if (array.base == nullptr) return "is a null pointer";
  std::size_t bytes = array.elementSize;
  bool isTooLarge = bytes > kMaxSpanBytes;
  for (const Dimension dimension : dimensions) {
    isTooLarge = isTooLarge || dimension.extent > kMaxSpanBytes / bytes ||
                 (dimension.extent > 1 &&
                  magnitudeOf(dimension.stride) > kMaxSpanBytes / (dimension.extent - 1));
    if (!isTooLarge) bytes *= dimension.extent;
  }
  return isTooLarge ? "is larger than memory can be" : "";
}

template <class Byte>
void copyRun(Byte* packed, std::byte* strided, std::size_t bytes) {
  if constexpr (std::is_const_v<Byte>) {
    std::memcpy(strided, packed, bytes);
  } else {
    std::memcpy(packed, strided, bytes);
  }
}

// A run of a length that is known here costs a load and a store, and not a call.
template <std::size_t kBytes = 16, class Byte>
void copyRuns(Byte* packed, std::byte* strided, std::ptrdiff_t stride, std::size_t runs,
              std::size_t bytes) {
  if constexpr (kBytes > 0) {
    if (bytes != kBytes) return copyRuns<kBytes / 2>(packed, strided, stride, runs, bytes);
    bytes = kBytes;
  }
  for (std::size_t run = 0; run < runs; ++run)
    copyRun(packed + run * bytes, strided + static_cast<std::ptrdiff_t>(run) * stride, bytes);
}

}  // namespace

StridedArray::StridedArray(const ConstArrayDescriptor& descriptor, Access access,
                           std::string_view where, int rank)
    : runBytes_(descriptor.elementSize) {
  const auto refuse = [&](std::string_view defect) {
    throw ArgumentError(fmt::format("{} on rank {}: the array {}", where, rank, defect));
  };
  if (const std::string defect = findDefect(descriptor); !defect.empty()) refuse(defect);

  const auto all =
      std::span(descriptor.dimensions, static_cast<std::size_t>(descriptor.dimensionCount));
  std::size_t count = 1;
  for (const Dimension dimension : all) count *= dimension.extent;
  whole_ = {const_cast<void*>(descriptor.base), count, descriptor.type, descriptor.elementSize};
  if (count == 0) return;
  for (std::size_t i = all.size(); i-- > 0;) append(all[i]);

  if (access == Access::kRead) return;
  OverlapSearch search(dimensions(), runBytes_);
  if (!search.findsOverlap()) return;
  refuse(search.gaveUp()
             ? "is to be written, but its strides are too tangled to rule out an overlap"
             : "is to be written, but overlaps itself");
}

void StridedArray::append(Dimension dimension) noexcept {
  if (dimension.extent == 1) return;
  if (dimensionCount_ == 0 && dimension.stride == static_cast<std::ptrdiff_t>(runBytes_)) {
    runBytes_ *= dimension.extent;
    return;
  }
  if (dimensionCount_ > 0) {
    Dimension& faster = dimensions_[dimensionCount_ - 1];
    if (dimension.stride == faster.stride * static_cast<std::ptrdiff_t>(faster.extent)) {
      faster.extent *= dimension.extent;
      return;
    }
  }
  dimensions_[dimensionCount_++] = dimension;
}

template <class Byte>
void StridedArray::copy(std::size_t offset, Byte* packed, std::size_t bytes) const noexcept {
  if (bytes == 0) return;
  auto* const base = static_cast<std::byte*>(whole_.data());
  if (isContiguous()) return copyRun(packed, base + offset, bytes);

  std::array<std::size_t, kMaxDimensions> index{};
  std::ptrdiff_t position = 0;
  for (std::size_t i = 0, rest = offset / runBytes_; i < dimensionCount_; ++i) {
    index[i] = rest % dimensions_[i].extent;
    rest /= dimensions_[i].extent;
    position += static_cast<std::ptrdiff_t>(index[i]) * dimensions_[i].stride;
  }

  const Dimension row = dimensions_[0];
  for (std::size_t skipped = offset % runBytes_; bytes > 0; skipped = 0) {
    const bool isPartial = skipped > 0 || bytes < runBytes_;
    const std::size_t runs = isPartial ? 1 : std::min(row.extent - index[0], bytes / runBytes_);
    const std::size_t length = std::min(bytes, runBytes_ - skipped);
    copyRuns(packed, base + position + skipped, row.stride, runs, length);
    packed += runs * length;
    bytes -= runs * length;

    index[0] += runs;
    position += static_cast<std::ptrdiff_t>(runs) * row.stride;
    for (std::size_t i = 0; i + 1 < dimensionCount_ && index[i] == dimensions_[i].extent; ++i) {
      position +=
          dimensions_[i + 1].stride - static_cast<std::ptrdiff_t>(index[i]) * dimensions_[i].stride;
      index[i] = 0;
      ++index[i + 1];
    }
  }
}

void StridedArray::pack(std::byte* target, std::size_t offset, std::size_t bytes) const noexcept {
  copy(offset, target, bytes);
}

void StridedArray::unpack(std::size_t offset, const std::byte* source,
                          std::size_t bytes) const noexcept {
  copy(offset, source, bytes);
}

}  // namespace wigwag::detail
