// Sums gradients over the ranks, and shares rank 0's weights.
//
//   mpirun -np 4 ./allreduce

#include <wigwag/wigwag.h>

#include <cstdio>
#include <span>
#include <vector>

int main() try {
  auto world = wigwag::Communicator::fromEnvironment();

  std::vector<float> weights(1000, world.rank() == 0 ? 0.5F : 0.0F);
  world.broadcast(std::span(weights), /*root=*/0);

  std::vector<float> gradients(weights.size(), static_cast<float>(world.rank() + 1));
  world.allreduce(std::span(gradients));  // in place; a sum unless told otherwise

  std::printf("rank %d of %d: weight %g, gradient %g\n", world.rank(), world.size(), weights.back(),
              gradients.back());
  world.barrier();
} catch (const wigwag::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
