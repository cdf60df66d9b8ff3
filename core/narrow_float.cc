#include <wigwag/types.h>

#include <cstdint>

#include "core/kernels/formats.h"

namespace wigwag {
namespace {

// A single value goes through the first lane of the reductions' own code, so the two round alike.
template <DataType kType>
struct FormatOf;
template <>
struct FormatOf<DataType::kFloat8E4M3> : detail::Float8E4M3Format {};
template <>
struct FormatOf<DataType::kFloat8E5M2> : detail::Float8E5M2Format {};
template <>
struct FormatOf<DataType::kFloat16> : detail::Float16Format {};
template <>
struct FormatOf<DataType::kBFloat16> : detail::BFloat16Format {};

}  // namespace

template <DataType kType, class Bits>
NarrowFloat<kType, Bits>::NarrowFloat(float value) noexcept {
  using Format = FormatOf<kType>;
  const detail::Floats parts[Format::kParts] = {detail::withPlainNans(detail::Floats{value})};
  bits = static_cast<Bits>(Format::pack(parts)[0]);
}

template <DataType kType, class Bits>
NarrowFloat<kType, Bits>::operator float() const noexcept {
  using Format = FormatOf<kType>;
  return Format::unpack(typename Format::Stored{bits}, 0)[0];
}

template struct NarrowFloat<DataType::kFloat8E4M3, std::uint8_t>;
template struct NarrowFloat<DataType::kFloat8E5M2, std::uint8_t>;
template struct NarrowFloat<DataType::kFloat16, std::uint16_t>;
template struct NarrowFloat<DataType::kBFloat16, std::uint16_t>;

}  // namespace wigwag
