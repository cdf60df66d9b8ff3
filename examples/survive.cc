// Four ranks fit a line by gradient descent. Rank 0 is killed half way, and the others train on.
//
//   ./survive
//
// The program forks its own ranks, because mpirun and torchrun end a job when one rank dies.

#include <sys/wait.h>
#include <unistd.h>
#include <wigwag/wigwag.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <memory>
#include <random>
#include <span>
#include <string>
#include <vector>

namespace {

constexpr int kRanks = 4;
constexpr int kSteps = 200;

struct Model {
  int step = 0;
  double slope = 0;
  double offset = 0;
};

// The gradient goes through a buffer of its own, so a failed call leaves the model as it was.
void trainOneStep(wigwag::Communicator& world, Model& model, std::mt19937& random) {
  const double x = std::normal_distribution()(random);
  const double miss = (model.slope * x + model.offset) - (3 * x - 2);
  std::array gradient{miss * x, miss};
  world.allreduce(std::span(gradient), wigwag::ReduceOp::kAverage);
  model = {model.step + 1, model.slope - 0.1 * gradient[0], model.offset - 0.1 * gradient[1]};
}

// The call that failed here may have succeeded elsewhere, so all take the model that got furthest.
void catchUp(wigwag::Communicator& world, Model& model) {
  std::vector<Model> models(world.size());
  world.allgather(std::span(&model, 1), std::span(models));
  model = std::ranges::max(models, {}, &Model::step);
}

void runRank(const std::string& folder, int rank) {
  wigwag::Communicator world(std::make_shared<wigwag::FileStore>(folder), rank, kRanks);
  std::mt19937 random(rank);
  for (Model model;; world = world.shrink()) {
    try {
      catchUp(world, model);
      while (model.step < kSteps) {
        if (rank == 0 && model.step == kSteps / 2) (void)std::raise(SIGKILL);
        trainOneStep(world, model, random);
      }
      std::printf("rank %d, now %d of %d: y = %.2f x %+.2f\n", rank, world.rank(), world.size(),
                  model.slope, model.offset);
      return;
    } catch (const wigwag::PeerError& error) {
      std::printf("%s\n", error.what());
    }
  }
}

}  // namespace

int main() {
  std::string folder = std::filesystem::temp_directory_path() / "survive-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return 1;
  for (int rank = 0; rank < kRanks; ++rank) {
    if (fork() != 0) continue;
    try {
      runRank(folder, rank);
      return 0;
    } catch (const wigwag::Error& error) {
      std::fprintf(stderr, "%s\n", error.what());
      return 1;
    }
  }
  int survivors = 0;
  for (int status = 0; wait(&status) > 0;) survivors += status == 0 ? 1 : 0;
  std::filesystem::remove_all(folder);
  return survivors == kRanks - 1 ? 0 : 1;
}
