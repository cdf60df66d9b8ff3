#include "algorithms/cost.h"

#include <algorithm>

#include "algorithms/hierarchy.h"

namespace wigwag::detail {
namespace {

// A call takes as long as its first slice, and for each further one as long as its bottleneck.
class Bill {
 public:
  Bill(const NetworkModel& network, double bytes, int chunks, int rounds, int scratchSlots)
      : network_(network),
        slices_(bytes, chunks, rounds, scratchSlots, network.scratchBytes),
        sliceBytes_(chunks * (slices_.segmentBytes + kModelHeaderBytes)) {}

  // A piece among `size` members, `perHost` of which share each link to the network.
  void addRemote(const Piece& piece, int size, int perHost) {
    if (piece && size > 1) {
      const Effort effort = piece.effort(size, perHost);
      const double onWire = sliceBytes_ / network_.remote.bandwidth;
      addToFirstSlice(effort, network_.remote, onWire);
      linkBusy_ += effort.volume * onWire;
      if (effort.pacing == Pacing::kInStep) {
        stall_ = std::min(effort.hops, slices_.stride) * network_.remote.latency;
      }
    }
  }

  void addLocal(const Piece& piece, int size) {
    if (piece && size > 1) {
      const Effort effort = piece.effort(size, 1);
      // A member that both sends and receives makes two copies.
      const int copies = effort.pacing == Pacing::kInStep ? 2 : 1;
      const double copying = copies * sliceBytes_ / network_.local.bandwidth;
      addToFirstSlice(effort, network_.local, copying);
      processorBusy_ += effort.volume * copying;
    }
  }

  // The separate reductions of `method` among `size` members, in each of `lanes` teams.
  void addReductions(const Method& method, int size, int lanes) {
    if (reduces(method.collective)) {
      reducing_ = method.first.effort(size, 1).operands * sliceBytes_ / lanes / network_.reduceRate;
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
  void addToFirstSlice(const Effort& effort, const LinkModel& link, double perSlice) {
    // Messages beyond one a hop cost only the processor's time, while the data is on its way.
    double calls = std::max(0, effort.messages - effort.hops) * link.overhead;
    if (effort.pacing == Pacing::kInStep) {
      calls += std::max(0.0, calls - effort.hops * link.flightTime());
    }
    firstSlice_ += effort.hops * link.latency + std::max(calls, effort.path * perSlice);
    pacing_ = std::max(pacing_, effort.pacing);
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

double flatSeconds(const Method& method, const HostShape& shape, double bytes,
                   const NetworkModel& network) {
  const int size = shape.ranks;
  Bill bill(network, bytes, method.chunks(size), method.rounds(size) + 1,
            method.scratchSlots(size));
  for (const Piece& piece : {method.first, method.second}) {
    if (shape.hosts == 1) {
      bill.addLocal(piece, size);
    } else {
      bill.addRemote(piece, size, shape.mostPerHost);
    }
  }
  bill.addReductions(method, size, 1);
  return bill.total();
}

double hierarchicalSeconds(const Method& method, const HostShape& shape, double bytes,
                           const NetworkModel& network) {
  const Hierarchy hierarchy(method, shape);
  int rounds = method.rounds(shape.hosts) + 1;
  for (const Piece& piece : {hierarchy.merge, hierarchy.handOut}) {
    rounds += piece ? piece.effort(shape.mostPerHost, 1).rounds : 0;
  }
  Bill bill(network, bytes, hierarchy.chunks, rounds, hierarchy.scratchSlots);
  bill.addLocal(hierarchy.merge, shape.mostPerHost);
  bill.addRemote(method.first, shape.hosts, 1);
  bill.addRemote(method.second, shape.hosts, 1);
  bill.addLocal(hierarchy.handOut, shape.mostPerHost);
  bill.addReductions(method, shape.hosts, hierarchy.lanes);
  return bill.total();
}

}  // namespace

double estimateSeconds(const Method& method, bool hierarchical, const HostShape& shape,
                       double bytes, const NetworkModel& network) {
  return hierarchical ? hierarchicalSeconds(method, shape, bytes, network)
                      : flatSeconds(method, shape, bytes, network);
}

}  // namespace wigwag::detail
