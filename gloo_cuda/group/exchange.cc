#include "gloo_cuda/group/exchange.h"

#include <array>
#include <numeric>

#include "communicator/setup/setup.h"

namespace wigwag::detail::gpu::group {

std::vector<std::string> onAllRanks(Communicator& ranks, const std::function<std::string()>& step) {
  const auto exchange = [&](const std::string& own) {
    std::vector<std::size_t> lengths(static_cast<std::size_t>(ranks.size()), own.size());
    const std::array length{own.size()};
    ranks.runForSetUp({.collective = Collective::kAllgather,
                       .input = std::span(length),
                       .output = std::span(lengths)});
    std::string all(std::accumulate(lengths.begin(), lengths.end(), std::size_t{0}), '\0');
    ranks.runForSetUp({.collective = Collective::kAllgather,
                       .input = std::span(own),
                       .output = std::span(all),
                       .counts = lengths});
    std::vector<std::string> parts;
    for (std::size_t start = 0; const std::size_t length : lengths) {
      parts.push_back(all.substr(start, length));
      start += length;
    }
    return parts;
  };
  return setup::allOrNone(exchange, ranks.rank(), step);
}

}  // namespace wigwag::detail::gpu::group
