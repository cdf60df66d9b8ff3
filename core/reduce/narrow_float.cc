#include <wigwag/types.h>

#include <cstdint>

#include "core/reduce/float_mode.h"
#include "core/reduce/kernels/formats.h"

namespace wigwag {
namespace {

// A single value goes through the first lane of the reductions' own code, so the two round alike.
template <DataType kType>
struct FormatOf;
template <>
struct FormatOf<DataType::kFloat8E4M3> : detail::kernels::Float8E4M3Format {};
template <>
struct FormatOf<DataType::kFloat8E5M2> : detail::kernels::Float8E5M2Format {};
template <>
struct FormatOf<DataType::kFloat16> : detail::kernels::PortableFloat16Format {};
template <>
struct FormatOf<DataType::kBFloat16> : detail::kernels::BFloat16Format {};

}  // namespace

template <DataType kType, class Bits>
NarrowFloat<kType, Bits>::NarrowFloat(float value) noexcept {
  using Format = FormatOf<kType>;
  const detail::reduce::DefaultFloatMode mode;
  // Volatile, so that the rounding cannot be moved out from between the two changes of mode.
  const volatile float input = value;
  const detail::kernels::Floats vectors[Format::kVectors] = {
      detail::kernels::withPlainNans(detail::kernels::Floats{input})};
  const volatile auto output = static_cast<Bits>(Format::pack(vectors)[0]);
  bits = output;
}

// Widening is exact, and does no arithmetic on a subnormal float, so the mode makes no difference.
template <DataType kType, class Bits>
NarrowFloat<kType, Bits>::operator float() const noexcept {
  using Format = FormatOf<kType>;
  return Format::unpack(typename Format::Stored{bits}, 0)[0];
}

template struct WIGWAG_API NarrowFloat<DataType::kFloat8E4M3, std::uint8_t>;
template struct WIGWAG_API NarrowFloat<DataType::kFloat8E5M2, std::uint8_t>;
template struct WIGWAG_API NarrowFloat<DataType::kFloat16, std::uint16_t>;
template struct WIGWAG_API NarrowFloat<DataType::kBFloat16, std::uint16_t>;

}  // namespace wigwag
