#pragma once

#include <wigwag/wigwag.h>

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "test/system/network/lab.h"

namespace wigwag::test {

using Variables = std::map<std::string, std::string>;

struct Rank {
  const Host* host;
  Variables variables = {};
};

// Ranks that are started as a launcher would start them, and check that they reach each other.
// They share a home folder, which is new for each run.
struct Job {
  std::vector<Rank> ranks;
  std::string master = "10.0.0.1";
  Variables variables = {};
  // Runs in each rank's process, and must call its argument.
  std::function<void(const std::function<void()>&)> wrapper = [](const auto& rest) { rest(); };
  std::function<void(Communicator&)> afterwards = [](Communicator&) {};
};

// What each rank printed: just "ok" if all went well and the library kept quiet.
std::vector<std::string> run(const Job& job);

// For the ranks' processes, which GoogleTest's assertions do not get out of. They throw.
void require(bool isSo, const char* what);
void limitDescriptors(std::size_t count);
void checkAllreduce(Communicator& group, std::size_t count = 1000);

}  // namespace wigwag::test
