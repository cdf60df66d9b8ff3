#pragma once

// Converts Fortran's array descriptors, for C and C++. It is all in this header, because each
// Fortran compiler has its own CFI_cdesc_t: compile it with that compiler's
// <ISO_Fortran_binding.h>.
//
// The dimensions are reversed, so the elements keep Fortran's order, with the first index fastest.

#include <ISO_Fortran_binding.h>
#include <stdbool.h>  // CFI_type_Bool may name _Bool, which C++ lacks
#include <wigwag/c_api.h>

/// kWigwagOpaque for characters, derived types, and kinds that Wigwag has no type for.
static inline WigwagType wigwagTypeOfFortran(CFI_type_t type) {
  // Some codes are equal, and which ones depends on the compiler.
  const struct {
    int code;
    WigwagType type;
  } known[] = {
      {CFI_type_int8_t, kWigwagInt8},
      {CFI_type_signed_char, kWigwagInt8},
      {CFI_type_int16_t, kWigwagInt16},
      {CFI_type_short, kWigwagInt16},
      {CFI_type_int32_t, kWigwagInt32},
      {CFI_type_int, kWigwagInt32},
      {CFI_type_int64_t, kWigwagInt64},
      {CFI_type_long_long, kWigwagInt64},
      {CFI_type_long, sizeof(long) == 8 ? kWigwagInt64 : kWigwagInt32},
      {CFI_type_float, kWigwagFloat32},
      {CFI_type_double, kWigwagFloat64},
      {CFI_type_float_Complex, kWigwagComplex64},
      {CFI_type_double_Complex, kWigwagComplex128},
      {CFI_type_Bool, kWigwagBool},
  };
  for (size_t i = 0; i < sizeof known / sizeof known[0]; ++i) {
    if (known[i].code == type) return known[i].type;
  }
  return kWigwagOpaque;
}

/// Refuses an assumed-size array, and one that is not allocated or associated.
static inline WigwagStatus wigwagArrayFromFortran(WigwagArray* array, const CFI_cdesc_t* fortran) {
  ptrdiff_t extents[CFI_MAX_RANK] = {0};
  ptrdiff_t strides[CFI_MAX_RANK] = {0};
  // With no storage, the bounds mean nothing.
  if (fortran == NULL ||
      (fortran->base_addr == NULL && fortran->attribute != CFI_attribute_other)) {
    return wigwagArrayDescribe(array, NULL, kWigwagUInt8, 0, 0, NULL, NULL);
  }
  const int rank = fortran->rank;  // NOLINT(bugprone-signed-char-misuse)
  for (int i = 0; i < rank && rank <= CFI_MAX_RANK; ++i) {
    // gfortran gives an empty range, such as 5:2, an extent below 0.
    const ptrdiff_t extent = fortran->dim[i].extent;
    const bool isAssumedSize =
        extent == -1 && i == rank - 1 && fortran->attribute == CFI_attribute_other;
    extents[rank - 1 - i] = extent < 0 && !isAssumedSize ? 0 : extent;
    strides[rank - 1 - i] = fortran->dim[i].sm;
  }
  return wigwagArrayDescribe(array, fortran->base_addr, wigwagTypeOfFortran(fortran->type),
                             fortran->elem_len, rank, extents, strides);
}

#ifdef __cplusplus

#include <wigwag/array.h>
#include <wigwag/error.h>

namespace wigwag {

/// The same for C++. Throws `ArgumentError`.
inline ArrayDescriptor fromFortran(const CFI_cdesc_t& fortran) {
  WigwagArray array;
  if (wigwagArrayFromFortran(&array, &fortran) != kWigwagSuccess) {
    throw ArgumentError(wigwagLastError());
  }
  ArrayDescriptor result{
      array.base, array.elementSize, static_cast<DataType>(array.type), array.dimensionCount, {}};
  for (int i = 0; i < array.dimensionCount; ++i) {
    result.dimensions[i] = {array.dimensions[i].extent, array.dimensions[i].stride};
  }
  return result;
}

}  // namespace wigwag

#endif
