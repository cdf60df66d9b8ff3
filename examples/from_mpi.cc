// Wigwag inside an MPI program. The ranks meet through MPI, so no address is needed on any number
// of hosts.
//
//   mpirun -np 4 ./from_mpi

#include <mpi.h>
#include <wigwag/mpi.h>
#include <wigwag/wigwag.h>

#include <cstdio>
#include <span>
#include <vector>

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  try {
    wigwag::Communicator world = wigwag::fromMpi(MPI_COMM_WORLD);

    // MPI has no such type.
    std::vector<wigwag::BFloat16> values(1000, wigwag::BFloat16(0.5F * (world.rank() + 1)));
    world.allreduce(std::span(values));

    if (world.rank() == 0) {
      std::printf("%d ranks: sum %g\n", world.size(), static_cast<float>(values.back()));
    }
  } catch (const wigwag::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
