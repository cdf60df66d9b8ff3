#include "gloo_cuda/messages.h"

#include <wigwag/error.h>

#include <map>
#include <utility>

namespace wigwag::detail::gpu {
namespace {

struct Step {
  Outgoing out;
  Incoming in;
  bool isFloating = false;
};

}  // namespace

std::vector<Plan> planMessages(const Planner& planner, int rank, int size,
                               std::span<const CudaSend> sends,
                               std::span<const CudaReceive> receives) {
  std::map<std::pair<int, int>, Step> steps;
  std::map<int, int> earlier;
  for (const auto& [data, peer] : sends) {
    steps[{earlier[peer]++, (peer - rank + size) % size}].out = {
        static_cast<const std::byte*>(data.data()), data.bytes(), peer};
  }
  earlier.clear();
  for (const auto& [data, peer] : receives) {
    Step& step = steps[{earlier[peer]++, (rank - peer + size) % size}];
    step.in = {static_cast<std::byte*>(data.data()), data.bytes(), peer};
    step.isFloating = isFloating(data.type());
  }

  std::vector<Plan> plans;
  for (const auto& [place, step] : steps) {
    const bool isToSelf = place.second == 0;
    if (isToSelf && (step.out.peer != step.in.peer || step.out.bytes != step.in.bytes)) {
      throw ArgumentError(
          "a message to this rank itself needs a receive of the same length in the same call");
    }
    Plan& plan =
        plans.emplace_back(isToSelf ? Planner::local({}, step.out.data, step.in.data, step.in.bytes)
                                    : planner.message(step.out, step.in));
    plan.spoilBytes = step.isFloating ? step.in.bytes : 0;
  }
  return plans;
}

}  // namespace wigwag::detail::gpu
