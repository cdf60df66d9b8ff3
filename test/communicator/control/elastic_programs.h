#pragma once

// The program of an elastic job, on the ranks of a simulation. A group that has too few ranks tries
// twice to grow, and a newcomer tries a few times to join.
//
// The library's own protocol runs, with its admission, votes and bootstrap. Only the steps between
// the rounds of set-up, which open sockets and map memory, are imitated.

#include <wigwag/options.h>

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "test/communicator/control/programs.h"
#include "test/communicator/control/simulated_mesh.h"
#include "test/communicator/control/simulated_store.h"
#include "test/communicator/control/simulation.h"

namespace wigwag::test {

class ElasticPrograms {
 public:
  // A write to the store, the first read after one, a collective, or the connecting of neighbours.
  struct Step {
    bool isOfJoin = false;
    bool isWrite = false;
  };

  enum class Outcome : std::uint8_t {
    kGrown,
    kRefused,      // by a SetupError
    kGroupFailed,  // any other error, after which a program calls shrink
  };
  using Call = std::pair<std::uint64_t, int>;  // the group, and which of its tries

  // What `beforeStep` throws before a write is the store's error.
  ElasticPrograms(Simulation& job, const Simulation::Settings& settings, int wantedSize,
                  std::function<void(int rank, Step)> beforeStep);

  void start(int rank, Duration at);

  // What the members have got from each grow.
  const std::map<Call, std::set<Outcome>>& outcomes() const { return outcomes_; }
  const std::multimap<int, std::string>& joinErrors() const { return joinErrors_; }

 private:
  class Program;

  Simulation& job_;
  const int firstSize_;
  const int wantedSize_;
  const std::function<void(int, Step)> beforeStep_;
  Options options_;
  SimulatedStore store_;
  SimulatedMesh mesh_;
  std::map<Call, std::set<Outcome>> outcomes_;
  std::multimap<int, std::string> joinErrors_;
  Programs programs_;  // last, since they use the rest as they are unwound
};

}  // namespace wigwag::test
