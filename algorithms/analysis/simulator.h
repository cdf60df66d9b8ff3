#pragma once

#include "algorithms/cost/network_model.h"
#include "algorithms/cost/selection.h"

namespace wigwag::detail::analysis {

// Plays every rank's schedule as the executor would, message by message, on a modelled network.
class Simulator {
 public:
  Simulator(const cost::Topology& topology, Collective collective, collectives::AlgorithmId id,
            int root = 0);

  // Seconds for a call, in place, until the last rank is done. With several `calls` it is their
  // mean when made back to back, as a benchmark does; rooted ones then overlap. `bytes` is the
  // whole of the larger buffer at the root, in equal chunks.
  double seconds(double bytes, const cost::NetworkModel& network, int calls = 1) const;

  // At most how many messages a call takes, which is what simulating it costs.
  double messages(double bytes, const cost::NetworkModel& network) const;

 private:
  class Run;

  // All the chunks that a round moves to one peer or from it. A wide one counts for more.
  struct PeerChunks {
    int peer = 0;
    int chunksOut = 0;
    int chunksIn = 0;
  };

  struct Round {
    int number = 0;
    int operands = 0;  // of its separate reductions
    std::vector<PeerChunks> transfers;
  };

  static std::vector<Round> busyRoundsOf(const schedule::Schedule& schedule,
                                         std::vector<int>& indexOfPeer);

  std::vector<int> hostOf_;
  int chunks_ = 0;
  int rounds_ = 0;
  int scratchSlots_ = 0;
  bool wide_ = false;
  bool hierarchical_;
  std::vector<std::vector<Round>> busyRounds_;  // for each rank
};

}  // namespace wigwag::detail::analysis
