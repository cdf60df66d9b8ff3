// Four ranks as threads of one process. Each goes on working while its allreduce is in flight.
//
//   ./threads

#include <wigwag/wigwag.h>

#include <cstdio>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <span>
#include <thread>
#include <vector>

namespace {

constexpr int kRanks = 4;

void runRank(const std::shared_ptr<wigwag::Store>& store, int rank) try {
  wigwag::Communicator world(store, rank, kRanks);

  std::vector<double> losses = {1.0 + rank, 10.0 * rank};
  const wigwag::Request average =
      world.allreduceAsync(std::span(losses), wigwag::ReduceOp::kAverage);

  std::vector<int> nextBatch(1000);  // other work, which leaves `losses` alone
  std::iota(nextBatch.begin(), nextBatch.end(), rank);

  average.wait();
  if (rank == 0) std::printf("mean losses: %g and %g\n", losses[0], losses[1]);
} catch (const wigwag::Error& error) {
  std::fprintf(stderr, "%s\n", error.what());
  std::_Exit(1);
}

}  // namespace

int main() {
  const auto store = std::make_shared<wigwag::MemoryStore>();
  std::vector<std::jthread> threads;
  threads.reserve(kRanks);
  for (int rank = 0; rank < kRanks; ++rank) threads.emplace_back(runRank, store, rank);
}
