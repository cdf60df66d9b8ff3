// Two ranks as threads. Exits with 0 if their sum is right and an error crosses the library's edge.

#include <wigwag/wigwag.h>

#include <future>
#include <memory>
#include <span>
#include <vector>

#if defined(CUDART_VERSION) || defined(CUDA_VERSION) || defined(MPI_VERSION) || defined(FMT_VERSION)
#error "wigwag.h must need no header but the standard library's"
#endif

namespace {

bool runRank(const std::shared_ptr<wigwag::Store>& store, int rank) {
  wigwag::Communicator world(store, rank, 2);
  std::vector values{wigwag::BFloat16(1.0F + static_cast<float>(rank))};
  world.allreduce(std::span(values));
  try {
    world.broadcast(std::span(values), /*root=*/2);
    return false;
  } catch (const wigwag::ArgumentError&) {
    return static_cast<float>(values[0]) == 3.0F;
  }
}

}  // namespace

int main() {
  const auto store = std::make_shared<wigwag::MemoryStore>();
  auto other = std::async(std::launch::async, runRank, store, 1);
  return runRank(store, 0) && other.get() ? 0 : 1;
}
