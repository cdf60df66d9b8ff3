#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <filesystem>
#include <functional>
#include <new>
#include <vector>

#include "test/support/ranks.h"

namespace wigwag::test {

void* mapForChildren(std::size_t bytes);
void unmapForChildren(void* memory, std::size_t bytes);

// A value that this process shares with those that it forks.
template <class T>
class Shared {
 public:
  Shared() : value_(new(mapForChildren(sizeof(T))) T()) {}
  Shared(const Shared&) = delete;
  Shared& operator=(const Shared&) = delete;
  ~Shared() { unmapForChildren(value_, sizeof(T)); }

  T& operator*() const { return *value_; }
  T* operator->() const { return value_; }

 private:
  T* value_;
};

// Real ranks, each in a process of its own, for tests that kill or freeze them. A failed
// expectation in a rank fails the test. This process must have no other thread.
class RankProcesses {
 public:
  RankProcesses(int size, Placement placement, const std::function<void(Communicator&)>& body,
                const Options& options = testOptions());
  RankProcesses(const RankProcesses&) = delete;
  RankProcesses& operator=(const RankProcesses&) = delete;
  ~RankProcesses();

  pid_t pid(int rank) const { return pids_.at(static_cast<std::size_t>(rank)); }
  void signal(int rank, int number) const;
  // Waits until these ranks have stopped or ended.
  void awaitSignals(const std::vector<int>& ranks) const;

  // Fails the test unless the rank ends well within the time, or by SIGKILL if it `mayBeKilled`.
  void join(int rank, bool mayBeKilled = false,
            std::chrono::seconds limit = std::chrono::seconds(90));
  // Joins all but `victims`, which are then killed if they are still there.
  void joinAllBut(const std::vector<int>& victims = {});

 private:
  std::filesystem::path store_;
  std::vector<pid_t> pids_;
  std::vector<bool> isJoined_;
};

// Polls. Fails the test, and returns, if that takes a minute.
void waitUntil(const std::function<bool()>& condition);

}  // namespace wigwag::test
