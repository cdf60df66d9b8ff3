#pragma once

// Code that blocks, run in the time of a simulated network. Each program is a coroutine on the
// caller's thread, and stands still while its rank is paused or dead.

#include <functional>
#include <list>

#include "test/communicator/control/network.h"

namespace wigwag::test {

// There is one at a time, and the library's clock is the network's for that long.
class Programs {
 public:
  explicit Programs(Network& network);
  Programs(const Programs&) = delete;
  Programs& operator=(const Programs&) = delete;
  // Unwinds those that have not ended.
  ~Programs();

  // On `rank`, or on none if that is -1. `body` must let through what is no std::exception.
  void start(int rank, std::function<void()> body);
  // Has the program of `rank` look at what it is waiting for.
  void poll(int rank);

  // For a program.
  static void sleep(Duration time);
  // It ends early if `wake` is called meanwhile.
  static void sleepUnlessWoken(Duration time, std::function<void()>& wake);
  static void waitUntil(const std::function<bool()>& isMet);

 private:
  struct Program;

  void resume(Program& program);
  void suspend();

  Network& network_;
  std::list<Program> programs_;
  Program* running_ = nullptr;
  bool isEnding_ = false;
};

}  // namespace wigwag::test
