#include "gloo_cuda/launch/messages.h"

#include <wigwag/error.h>

#include <map>
#include <utility>

namespace wigwag::detail::gpu::launch {
namespace {

struct MessagePair {
  Outgoing out;
  Incoming in;
  bool isFloating = false;
};

}  // namespace

std::vector<KernelPlan> planMessages(const Planner& planner, int rank, int size,
                                     std::span<const CudaSend> sends,
                                     std::span<const CudaReceive> receives) {
  std::map<std::pair<int, int>, MessagePair> pairs;
  std::map<int, int> earlier;
  for (const auto& [data, peer, typeLabel] : sends) {
    pairs[{earlier[peer]++, (peer - rank + size) % size}].out = {
        static_cast<const std::byte*>(data.data()), data.bytes(), peer, typeLabel};
  }
  earlier.clear();
  for (const auto& [data, peer, typeLabel] : receives) {
    MessagePair& pair = pairs[{earlier[peer]++, (rank - peer + size) % size}];
    pair.in = {static_cast<std::byte*>(data.data()), data.bytes(), peer, typeLabel};
    pair.isFloating = isFloating(data.type());
  }

  std::vector<KernelPlan> plans;
  for (const auto& [place, pair] : pairs) {
    const bool isToSelf = place.second == 0;
    if (isToSelf && (pair.out.peer != pair.in.peer || pair.out.bytes != pair.in.bytes ||
                     pair.out.typeLabel != pair.in.typeLabel)) {
      throw ArgumentError(
          "a message to this rank itself needs a receive of the same length and type in the same "
          "call");
    }
    KernelPlan& plan =
        plans.emplace_back(isToSelf ? Planner::local({}, pair.out.data, pair.in.data, pair.in.bytes)
                                    : planner.message(pair.out, pair.in));
    plan.poisonBytes = pair.in.bytes;
    plan.poisonsWithNan = pair.isFloating;
  }
  return plans;
}

}  // namespace wigwag::detail::gpu::launch
