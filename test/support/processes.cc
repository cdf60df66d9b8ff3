#include "test/support/processes.h"

#include <gtest/gtest.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <string>
#include <thread>

namespace wigwag::test {
namespace {

using Clock = std::chrono::steady_clock;

std::filesystem::path makeFolder() {
  std::string path = testing::TempDir() + "wigwag-ranks-XXXXXX";
  if (mkdtemp(path.data()) == nullptr) throw std::runtime_error("cannot make " + path);
  return path;
}

int countFailures() {
  return testing::UnitTest::GetInstance()->current_test_info()->result()->total_part_count();
}

}  // namespace

void* mapForChildren(std::size_t bytes) {
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return memory;
}

void unmapForChildren(void* memory, std::size_t bytes) { munmap(memory, bytes); }

RankProcesses::RankProcesses(int size, Placement placement,
                             const std::function<void(Communicator&)>& body, const Options& options)
    : store_(makeFolder()), isJoined_(static_cast<std::size_t>(size)) {
  (void)std::fflush(nullptr);
  for (int rank = 0; rank < size; ++rank) {
    const pid_t child = fork();
    if (child < 0) throw std::runtime_error("cannot fork");
    pids_.push_back(child);
    if (child > 0) continue;

    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const int inherited = countFailures();
    SCOPED_TRACE("rank " + std::to_string(rank) + " of " + std::to_string(size));
    try {
      // A short timeout is meant for the calls, not for starting on a busy machine.
      Options forSetUp = place(options, placement, rank);
      forSetUp.timeout = testOptions().timeout;
      Communicator world(std::make_shared<FileStore>(store_), rank, size, forSetUp);
      world.setTimeout(options.timeout);
      body(world);
    } catch (const std::exception& error) {
      ADD_FAILURE() << "uncaught: " << error.what();
    }
    (void)std::fflush(nullptr);
    _exit(countFailures() > inherited ? 1 : 0);
  }
}

RankProcesses::~RankProcesses() {
  for (std::size_t rank = 0; rank < pids_.size(); ++rank) {
    if (isJoined_[rank]) continue;
    kill(pids_[rank], SIGKILL);
    waitpid(pids_[rank], nullptr, 0);
  }
  std::error_code ignored;
  std::filesystem::remove_all(store_, ignored);
}

void RankProcesses::signal(int rank, int number) const {
  if (!isJoined_.at(static_cast<std::size_t>(rank))) kill(pid(rank), number);
}

void RankProcesses::awaitSignals(const std::vector<int>& ranks) const {
  for (const int rank : ranks) {
    siginfo_t info{};
    waitid(P_PID, static_cast<id_t>(pid(rank)), &info, WEXITED | WSTOPPED | WNOWAIT);
  }
}

void RankProcesses::join(int rank, bool mayBeKilled, std::chrono::seconds limit) {
  if (isJoined_.at(static_cast<std::size_t>(rank))) return;
  int status = 0;
  for (const auto deadline = Clock::now() + limit; waitpid(pid(rank), &status, WNOHANG) == 0;) {
    if (Clock::now() > deadline) FAIL() << "rank " << rank << " hangs";
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  isJoined_[static_cast<std::size_t>(rank)] = true;
  if (mayBeKilled && WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL) return;
  EXPECT_EQ(status, 0) << "the wait status of rank " << rank;
}

void RankProcesses::joinAllBut(const std::vector<int>& victims) {
  for (int rank = 0; rank < static_cast<int>(pids_.size()); ++rank) {
    if (std::ranges::count(victims, rank) == 0) join(rank);
  }
  for (const int rank : victims) {
    signal(rank, SIGKILL);
    join(rank, /*mayBeKilled=*/true);
  }
}

void waitUntil(const std::function<bool()>& condition) {
  for (const auto deadline = Clock::now() + std::chrono::minutes(1); !condition();) {
    if (Clock::now() > deadline) FAIL() << "waited a minute in vain";
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

}  // namespace wigwag::test
