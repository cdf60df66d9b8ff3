#include "algorithms/cost.h"

#include <algorithm>
#include <cmath>

#include "algorithms/hierarchy.h"

namespace wigwag::detail {
namespace {

constexpr double kSegmentBytes = 256 << 10;
constexpr double kHeaderBytes = 32;

}  // namespace

double estimateSeconds(const Method& method, bool hierarchical, const HostShape& shape,
                       double bytes, const NetworkModel& network) {
  const Hierarchy hierarchy(method, shape);
  const int chunks = hierarchical ? hierarchy.chunks : method.chunks(shape.ranks);
  const double slices = std::max(1.0, std::ceil(bytes / chunks / kSegmentBytes));
  const double sliceBytes = bytes / slices + chunks * kHeaderBytes;

  double first = 0;
  double further = 0;
  const auto add = [&](const Piece& piece, int size, int perHost, const LinkModel& link) {
    if (piece && size > 1) {
      const Effort effort = piece.effort(size, perHost);
      first += effort.hops * link.latency +
               std::max(0, effort.messages - effort.hops) * link.overhead +
               effort.path * sliceBytes / link.bandwidth;
      further += effort.volume * sliceBytes / link.bandwidth;
    }
  };
  for (const Piece& piece : {method.first, method.second}) {
    if (hierarchical) {
      add(piece, shape.hosts, 1, network.remote);
    } else if (shape.hosts == 1) {
      add(piece, shape.ranks, 1, network.local);
    } else {
      add(piece, shape.ranks, shape.mostPerHost, network.remote);
    }
  }
  if (hierarchical) {
    add(hierarchy.merge, shape.mostPerHost, 1, network.local);
    add(hierarchy.handOut, shape.mostPerHost, 1, network.local);
  }
  return first + (slices - 1) * further;
}

}  // namespace wigwag::detail
