#include "algorithms/cost/cost.h"

#include <algorithm>

#include "algorithms/collectives/hierarchy.h"

namespace wigwag::detail::cost {
namespace {

// How many times its bytes a reducing phase moves, if partial sums are `wide`.
double widthOf(const collectives::Phase& phase, int size, bool wide) {
  return wide ? 1 + (kModelWidening - 1) * phase.costTerms(size, 1).forwarded() : 1;
}

// A call takes as long as its first slice, and for each further one as long as its bottleneck.
class CostAccumulator {
 public:
  CostAccumulator(const NetworkModel& network, double bytes, int chunks, int rounds,
                  int scratchSlots, bool wide, bool hierarchical)
      : network_(network),
        slices_(bytes, chunks, rounds, scratchSlots, wide, hierarchical, network.scratchBytes),
        sliceBytes_(chunks * (slices_.segmentBytes + kModelHeaderBytes)) {}

  // A phase among `size` members, `perHost` of which share each link to the network.
  void addRemote(const collectives::Phase& phase, int size, int perHost, double width = 1) {
    if (phase && size > 1) {
      const CostTerms terms = phase.costTerms(size, perHost);
      const double onWire = width * sliceBytes_ / network_.remote.bandwidth;
      addToFirstSlice(terms, network_.remote, onWire);
      linkBusy_ += terms.volume * onWire;
      if (terms.pacing == Pacing::kInStep) {
        stall_ = std::min(terms.hops, slices_.stride) * network_.remote.latency;
      }
    }
  }

  void addLocal(const collectives::Phase& phase, int size, double width = 1) {
    if (phase && size > 1) {
      const CostTerms terms = phase.costTerms(size, 1);
      // A member that both sends and receives makes two copies.
      const int copies = terms.pacing == Pacing::kInStep ? 2 : 1;
      const double copying = copies * width * sliceBytes_ / network_.local.bandwidth;
      addToFirstSlice(terms, network_.local, copying);
      processorBusy_ += terms.volume * copying;
    }
  }

  // The separate reductions of `algorithm` among `size` members, in each of `lanes` teams.
  void addReductions(const collectives::AlgorithmEntry& entry, int size, int lanes) {
    if (reduces(entry.collective)) {
      reducing_ =
          entry.first.costTerms(size, 1).operands * sliceBytes_ / lanes / network_.reduceRate;
      firstSlice_ += reducing_;
    }
  }

  double total() const {
    if (slices_.count == 1) {
      return firstSlice_;
    }
    double interval = std::max(linkBusy_ + stall_, processorBusy_) + reducing_;
    // Short of scratch, a slice has to wait for an earlier one to get all the way through. Coupled
    // flows share their links, and take twice as long over that as they would alone.
    if (slices_.stride > 1 && pacing_ != Pacing::kFree) {
      const int sharing = pacing_ == Pacing::kCoupled ? 2 : 1;
      interval = std::max(interval, sharing * firstSlice_ / slices_.inFlight);
    }
    const double further = slices_.count - 2 + slices_.lastSegmentBytes / slices_.segmentBytes;
    return firstSlice_ + further * interval;
  }

 private:
  void addToFirstSlice(const CostTerms& terms, const LinkModel& link, double perSlice) {
    // Messages beyond one a hop cost only the processor's time, while the data is on its way.
    double calls = std::max(0, terms.messages - terms.hops) * link.overhead;
    if (terms.pacing == Pacing::kInStep) {
      calls += std::max(0.0, calls - terms.hops * link.flightTime());
    }
    firstSlice_ += terms.hops * link.latency + std::max(calls, terms.path * perSlice);
    pacing_ = std::max(pacing_, terms.pacing);
  }

  const NetworkModel& network_;
  ModelSlices slices_;
  double sliceBytes_;
  double firstSlice_ = 0;
  Pacing pacing_ = Pacing::kFree;

  // For each further slice.
  double linkBusy_ = 0;
  double processorBusy_ = 0;
  double reducing_ = 0;
  double stall_ = 0;
};

double flatSeconds(const collectives::AlgorithmEntry& entry, collectives::Rounding rounding,
                   const algorithms::HostShape& shape, double bytes, const NetworkModel& network) {
  const int size = shape.ranks;
  const bool wide = entry.isWide(rounding, size);
  CostAccumulator cost(network, bytes, entry.chunks(size), entry.rounds(size) + 1,
                       entry.slots(rounding, size), wide, false);
  if (shape.hosts == 1) {
    cost.addLocal(entry.first, size, widthOf(entry.first, size, wide));
    cost.addLocal(entry.second, size);
  } else {
    cost.addRemote(entry.first, size, shape.mostPerHost, widthOf(entry.first, size, wide));
    cost.addRemote(entry.second, size, shape.mostPerHost);
  }
  cost.addReductions(entry, size, 1);
  return cost.total();
}

double hierarchicalSeconds(const collectives::AlgorithmEntry& entry, collectives::Rounding rounding,
                           const algorithms::HostShape& shape, double bytes,
                           const NetworkModel& network) {
  const collectives::Hierarchy hierarchy(entry, rounding, shape);
  int rounds = entry.rounds(shape.hosts) + 1;
  for (const collectives::Phase& phase : {hierarchy.merge, hierarchy.handOut}) {
    rounds += phase ? phase.costTerms(shape.mostPerHost, 1).rounds : 0;
  }
  CostAccumulator cost(network, bytes, hierarchy.chunks, rounds, hierarchy.scratchSlots,
                       hierarchy.wide, true);
  cost.addLocal(hierarchy.merge, shape.mostPerHost,
                widthOf(hierarchy.merge, shape.mostPerHost, hierarchy.wide));
  cost.addRemote(entry.first, shape.hosts, 1, hierarchy.wideHostSums ? kModelWidening : 1);
  cost.addRemote(entry.second, shape.hosts, 1);
  cost.addLocal(hierarchy.handOut, shape.mostPerHost);
  cost.addReductions(entry, shape.hosts, hierarchy.lanes);
  return cost.total();
}

}  // namespace

double estimateSeconds(const collectives::AlgorithmEntry& entry, collectives::AlgorithmId id,
                       const algorithms::HostShape& shape, double bytes,
                       const NetworkModel& network) {
  return id.hierarchical ? hierarchicalSeconds(entry, id.rounding, shape, bytes, network)
                         : flatSeconds(entry, id.rounding, shape, bytes, network);
}

}  // namespace wigwag::detail::cost
