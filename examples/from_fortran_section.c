// The C half of from_fortran.f90. Only C can look into a Fortran descriptor.

#include <stdio.h>
#include <stdlib.h>
#include <wigwag/fortran.h>

WigwagStatus sumSection(WigwagComm* comm, const CFI_cdesc_t* section) {
  WigwagArray array;
  const WigwagStatus status = wigwagArrayFromFortran(&array, section);
  return status != kWigwagSuccess ? status : wigwagAllreduceArray(comm, &array, kWigwagSum);
}

void require(WigwagStatus status) {
  if (status == kWigwagSuccess) return;
  fprintf(stderr, "%s\n", wigwagLastError());
  exit(EXIT_FAILURE);
}
