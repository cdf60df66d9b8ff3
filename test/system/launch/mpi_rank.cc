// One rank of an MPI job. The even and the odd ranks each make a communicator, in reverse order,
// and use it after MPI has ended.

#include <mpi.h>
#include <wigwag/mpi.h>

#include <cstdio>

#include "test/system/launch/print_ranks.h"

namespace {

void printRefusalOf(MPI_Comm comm) {
  try {
    wigwag::fromMpi(comm);
  } catch (const wigwag::ArgumentError& error) {
    std::puts(error.what());
  }
}

}  // namespace

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
  wigwag::Communicator group = wigwag::fromMpi(half);
  printRefusalOf(MPI_COMM_NULL);
  MPI_Comm_free(&half);
  MPI_Finalize();

  printRefusalOf(MPI_COMM_WORLD);
  wigwag::test::printRanks(group, rank);
}
