// mpirun -np 4 ./from_c
//
// Sums a vector over the ranks, and then one column of a matrix, in C.

#include <stdio.h>
#include <stdlib.h>
#include <wigwag/c_api.h>

static void require(WigwagStatus status) {
  if (status == kWigwagSuccess) return;
  fprintf(stderr, "%s\n", wigwagLastError());
  exit(EXIT_FAILURE);
}

int main(void) {
  WigwagComm* world = NULL;
  int rank = 0;
  require(WIGWAG_CALL(wigwagCommFromEnvironment(&world)));
  require(WIGWAG_CALL(wigwagCommRank(world, &rank)));

  int values[] = {rank + 1, 10 * (rank + 1)};
  require(WIGWAG_CALL(wigwagAllreduce(world, values, values, 2, kWigwagInt32, kWigwagSum)));

  double matrix[2][3] = {{1, rank, 3}, {4, 2 * rank, 6}};
  const WigwagArray column = {.base = &matrix[0][1],
                              .elementSize = sizeof(double),
                              .type = kWigwagFloat64,
                              .dimensionCount = 1,
                              .dimensions = {{.extent = 2, .stride = sizeof matrix[0]}}};
  require(WIGWAG_CALL(wigwagAllreduceArray(world, &column, kWigwagSum)));

  if (rank == 0) {
    printf("sums %d %d, last row %g %g %g\n", values[0], values[1], matrix[1][0], matrix[1][1],
           matrix[1][2]);
  }
  wigwagCommDestroy(world);
  return EXIT_SUCCESS;
}
