// Measures how long the other ranks take to hear of a fault, to go on after a kill, and to admit
// a newcomer.
//
//   fault_times [RANKS [ROUNDS]]
//
// Each figure is that of the slowest rank. The WIGWAG_* variables apply.

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#include <wigwag/wigwag.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <new>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace wigwag::bench {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

constexpr auto kShortTimeout = 1s;

// Shared by the ranks of one round.
struct Stopwatch {
  std::atomic<Clock::time_point> started;
  std::atomic<Clock::duration> slowest;
  std::atomic<int> stopped;

  void start(Clock::duration grace = {}) { started = Clock::now() + grace; }

  void stop() {
    const Clock::duration took = Clock::now() - started.load();
    for (auto known = slowest.load();
         known < took && !slowest.compare_exchange_weak(known, took);) {
    }
    ++stopped;
  }
};

void checkedAllreduce(Communicator& group, std::size_t count = 1024) {
  std::vector<int> values(count, group.rank() + 1);
  group.allreduce(std::span(values));
  if (values != std::vector(count, group.size() * (group.size() + 1) / 2))
    throw std::runtime_error("a wrong sum");
}

// Rank 0 is always the guilty one.
struct Drill {
  const char* name;
  std::function<void(Communicator&)> fault;
  bool shortensTimeout = false;
  bool recovers = false;
  bool grows = false;
};

// Rank 0 leaves, and has been waiting as a newcomer when the others grow.
void playGrow(Communicator& world, Stopwatch& stopwatch, const std::string& folder) {
  const auto store = std::make_shared<FileStore>(folder);
  const bool isNewcomer = world.rank() == 0;
  std::optional<Communicator> members = world.split(isNewcomer ? kNoColour : 0);
  if (members) {
    std::this_thread::sleep_for(200ms);
    members->barrier();
    if (members->rank() == 0) stopwatch.start();
  }
  Communicator grown = members ? members->grow(store, 1) : Communicator::join(store);
  checkedAllreduce(grown);
  if (!isNewcomer) stopwatch.stop();
}

void playRank(Communicator& world, const Drill& drill, Stopwatch& stopwatch) {
  if (drill.shortensTimeout) world.setTimeout(kShortTimeout);
  try {
    for (int call = 0;; ++call) {
      if (world.rank() == 0 && call == 1000) {
        stopwatch.start(drill.shortensTimeout ? kShortTimeout : 0s);
        drill.fault(world);
      }
      checkedAllreduce(world);
    }
  } catch (const Error& error) {
    if (world.rank() == 0) return;
    if (error.ranks() != std::vector{0}) throw;
  }
  if (!drill.recovers) return stopwatch.stop();
  Communicator rest = world.shrink();
  checkedAllreduce(rest);
  stopwatch.stop();
}

double playRound(const Drill& drill, int size, Stopwatch* memory, const std::string& folder) {
  Stopwatch& stopwatch = *new (memory) Stopwatch();
  std::vector<pid_t> ranks;
  for (int rank = 0; rank < size; ++rank) {
    if (ranks.emplace_back(fork()) != 0) continue;
    try {
      Communicator world(std::make_shared<FileStore>(folder), rank, size);
      drill.grows ? playGrow(world, stopwatch, folder) : playRank(world, drill, stopwatch);
    } catch (const std::exception& error) {
      fmt::print(stderr, "{}\n", error.what());
    }
    _exit(0);
  }
  if (std::ranges::min(ranks) < 0) throw std::runtime_error("cannot fork");
  for (std::size_t rank = 1; rank < ranks.size(); ++rank) waitpid(ranks[rank], nullptr, 0);
  kill(ranks[0], SIGKILL);
  waitpid(ranks[0], nullptr, 0);
  if (stopwatch.stopped != size - 1) throw std::runtime_error("not every rank named rank 0");
  return std::chrono::duration<double, std::milli>(stopwatch.slowest.load()).count();
}

void run(int size, int rounds, const std::string& folder) {
  if (size < 3 || rounds < 1) throw std::runtime_error("it takes at least 3 ranks and 1 round");
  void* memory =
      mmap(nullptr, sizeof(Stopwatch), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();

  const auto die = [](auto&) { (void)std::raise(SIGKILL); };
  const std::array<Drill, 7> drills{{
      {"kill, to the error", die},
      {"kill, to the first allreduce after shrink", die, false, true},
      {"grow, to the first allreduce with a newcomer", {}, false, false, true},
      {"another count, to the error", [](auto& world) { checkedAllreduce(world, 999); }},
      {"abort, to the error", [](auto& world) { world.abort("a drill"); }},
      {"freeze, beyond the timeout", [](auto&) { (void)std::raise(SIGSTOP); }, true},
      {"no call, beyond the timeout", [](auto&) { std::this_thread::sleep_for(1h); }, true},
  }};
  fmt::print("{:<46}{:>10}{:>10}\n", fmt::format("{} ranks, ms", size), "median", "worst");
  for (const Drill& drill : drills) {
    (void)std::fflush(stdout);
    std::vector<double> times(static_cast<std::size_t>(rounds));
    for (double& time : times)
      time = playRound(drill, size, static_cast<Stopwatch*>(memory), folder);
    std::ranges::sort(times);
    fmt::print("{:<46}{:>10.1f}{:>10.1f}\n", drill.name, times[times.size() / 2], times.back());
  }
}

}  // namespace
}  // namespace wigwag::bench

int main(int argc, char** argv) {
  std::string folder = std::filesystem::temp_directory_path() / "wigwag-faults-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return 1;
  int status = 0;
  try {
    wigwag::bench::run(argc > 1 ? std::stoi(argv[1]) : 4, argc > 2 ? std::stoi(argv[2]) : 9,
                       folder);
  } catch (const std::exception& error) {
    fmt::print(stderr, "fault_times [RANKS [ROUNDS]]: {}\n", error.what());
    status = 1;
  }
  std::filesystem::remove_all(folder);
  return status;
}
