#include "gloo_cuda/group/exchange.h"

#include <numeric>

#include "communicator/group.h"
#include "communicator/setup/member_exchange.h"
#include "communicator/setup/setup.h"

namespace wigwag::detail::gpu::group {

std::vector<std::string> onAllRanks(Communicator& ranks, const std::function<std::string()>& step) {
  const communicator::Group& group = communicator::Group::of(ranks);
  std::vector<int> all(static_cast<std::size_t>(group.size()));
  std::iota(all.begin(), all.end(), 0);
  // By messages, so that the first collective that an error can name is the user's.
  return setup::allOrNone(
      setup::exchangeAmong(group.tagMatcher(), group.rank(), all, group.health().timeout()),
      group.rank(), step);
}

}  // namespace wigwag::detail::gpu::group
