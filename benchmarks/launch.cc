#include "benchmarks/launch.h"

#include <fmt/core.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <map>
#include <optional>
#include <system_error>
#include <thread>

namespace wigwag::bench {
namespace {

using Body = std::function<int(Communicator&)>;

// After one rank has failed, the others get this long to say what they saw.
constexpr auto kGrace = std::chrono::seconds(2);

[[noreturn]] void throwSystemError(const std::string& what) {
  throw std::system_error(errno, std::generic_category(), what);
}

// Binds the calling thread, and those that it starts. Ranks fill the cores before they share one.
void pinToCore(int rank) {
  cpu_set_t set;
  if (sched_getaffinity(0, sizeof set, &set) != 0) throwSystemError("cannot list the cores");
  std::vector<int> processors;
  std::vector<int> secondThreads;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (!CPU_ISSET(cpu, &set)) continue;
    int first = cpu;
    std::ifstream(
        fmt::format("/sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu)) >>
        first;
    (first != cpu && CPU_ISSET(first, &set) ? secondThreads : processors).push_back(cpu);
  }
  processors.insert(processors.end(), secondThreads.begin(), secondThreads.end());
  CPU_ZERO(&set);
  CPU_SET(processors[rank % processors.size()], &set);
  if (sched_setaffinity(0, sizeof set, &set) != 0) throwSystemError("cannot bind to a core");
}

// A failure ends the whole process at once: its other threads may be in a peer that waits for ever.
int runRank(const std::function<Communicator()>& join, const Body& body) {
  std::optional<Communicator> world;
  try {
    world = join();
    return body(*world);
  } catch (const std::exception& error) {
    fmt::print(stderr, "wigwag-bench: {}\n", error.what());
    if (world) world->abort(error.what());
    std::fflush(stdout);
    std::_Exit(EXIT_FAILURE);
  }
}

Communicator joinSpawned(const Settings& settings, std::shared_ptr<Store> store, int rank) {
  if (settings.pin) pinToCore(rank);
  return {std::move(store), rank, settings.spawn};
}

int spawnThreads(const Settings& settings, const Body& body) {
  const auto store = std::make_shared<MemoryStore>();
  std::atomic<int> status = EXIT_SUCCESS;
  std::vector<std::thread> threads;
  threads.reserve(settings.spawn);
  for (int rank = 0; rank < settings.spawn; ++rank) {
    threads.emplace_back(
        [&, rank] { status |= runRank([&] { return joinSpawned(settings, store, rank); }, body); });
  }
  for (auto& thread : threads) thread.join();
  return status;
}

// The processes of a job, and the directory where they meet.
class Children {
 public:
  Children() : directory_(std::filesystem::temp_directory_path() / "wigwag-bench-XXXXXX") {
    if (mkdtemp(directory_.data()) == nullptr) throwSystemError("cannot create " + directory_);
  }
  Children(const Children&) = delete;
  Children& operator=(const Children&) = delete;

  ~Children() {
    for (const auto& [pid, rank] : ranks_) kill(pid, SIGKILL);
    for (const auto& [pid, rank] : ranks_) waitpid(pid, nullptr, 0);
    removeDirectory();
  }

  void start(const Settings& settings, int rank, const Body& body) {
    const pid_t parent = getpid();
    const pid_t pid = fork();
    if (pid < 0) throwSystemError(fmt::format("cannot start rank {}", rank));
    if (pid > 0) {
      ranks_[pid] = rank;
      return;
    }
    // The parent may have died before the request took effect.
    if (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent) std::_Exit(EXIT_FAILURE);
    const auto join = [&] {
      auto world = joinSpawned(settings, std::make_shared<FileStore>(directory_), rank);
      world.barrier();
      if (rank == 0) removeDirectory();  // now, so that a killed job leaves nothing behind
      return world;
    };
    std::exit(runRank(join, body));
  }

  // Returns when all have ended, or a little after the first failure.
  int wait() {
    std::optional<std::chrono::steady_clock::time_point> deadline;
    while (!ranks_.empty() && (!deadline || std::chrono::steady_clock::now() < *deadline)) {
      int status = 0;
      const pid_t pid = waitpid(-1, &status, deadline ? WNOHANG : 0);
      if (pid < 0 && errno != EINTR) throwSystemError("cannot wait for the ranks");
      if (pid == 0) std::this_thread::sleep_for(std::chrono::milliseconds(10));
      const auto ended = ranks_.extract(pid);
      if (!ended || status == 0) continue;
      if (WIFSIGNALED(status)) {
        fmt::print(stderr, "wigwag-bench: rank {} ended on a signal: {}\n", ended.mapped(),
                   strsignal(WTERMSIG(status)));
      }
      if (!deadline) deadline = std::chrono::steady_clock::now() + kGrace;
    }
    return deadline ? EXIT_FAILURE : EXIT_SUCCESS;
  }

 private:
  void removeDirectory() const {
    std::error_code ignored;
    std::filesystem::remove_all(directory_, ignored);
  }

  std::string directory_;
  std::map<pid_t, int> ranks_;
};

int spawnProcesses(const Settings& settings, const Body& body) {
  std::signal(SIGCHLD, SIG_DFL);  // if it was inherited as ignored, waitpid would see no status
  Children children;
  for (int rank = 0; rank < settings.spawn; ++rank) children.start(settings, rank, body);
  return children.wait();
}

}  // namespace

int launch(const Settings& settings, const Body& body) {
  if (settings.spawn == 0) return runRank([] { return Communicator::fromEnvironment(); }, body);
  return settings.threads ? spawnThreads(settings, body) : spawnProcesses(settings, body);
}

}  // namespace wigwag::bench
