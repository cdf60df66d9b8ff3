#include "communicator/card.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "core/names.h"
#include "core/system.h"
#include "core/wire.h"

namespace wigwag::detail {
namespace {

// `valueOf(rank)` must be the same for all ranks. The error blames those outside the largest camp.
template <class ValueOf>
void requireAgreement(int size, int ownRank, ValueOf valueOf) {
  std::map<std::string, std::vector<int>> camps;
  for (int rank = 0; rank < size; ++rank) camps[valueOf(rank)].push_back(rank);
  if (camps.size() == 1) return;

  const auto usual = std::ranges::max_element(camps, {}, [](const auto& camp) {
    return std::pair(camp.second.size(), -camp.second.front());
  });
  std::string message = fmt::format("set-up on rank {}: the ranks must agree, but", ownRank);
  std::vector<int> odd;
  for (const auto& [value, ranks] : camps) {
    if (value == usual->first) continue;
    message +=
        fmt::format(" {} {} {},", describeRanks(ranks), ranks.size() == 1 ? "has" : "have", value);
    odd.insert(odd.end(), ranks.begin(), ranks.end());
  }
  std::ranges::sort(odd);
  throw SetupError(fmt::format("{} and the others {}", message, usual->first), odd);
}

}  // namespace

Card Card::of(int rank, int size, const Options& options, std::size_t workspace,
              Endpoint endpoint) {
  Card card{
      {fmt::format("Wigwag {}", WIGWAG_VERSION), fmt::format("a group size of {}", size),
       fmt::format("WIGWAG_TRANSPORT={}", nameOf(options.transport)),
       fmt::format("WIGWAG_ALGORITHM={}", nameOf(options.algorithm)),
       fmt::format("WIGWAG_CUDA_PATH={}", nameOf(options.cudaPath)),
       fmt::format("WIGWAG_REPRODUCIBLE={:d}", options.reproducible),
       options.tlsCertificate.empty() ? "no WIGWAG_TLS_CERTIFICATE" : "a WIGWAG_TLS_CERTIFICATE"},
      rank,
      size,
      randomId(),
      workspace,
      {},
      std::move(endpoint)};
  // The call fails on a host with more cores than the set holds; that one is not crowded.
  if (sched_getaffinity(0, sizeof card.cores, &card.cores) != 0)
    std::memset(&card.cores, 0xff, sizeof card.cores);
  return card;
}

std::string Card::serialise() const {
  WireWriter writer;
  writer.putString(terms.front()).put(static_cast<std::uint8_t>(terms.size()));
  for (const std::string& term : terms) writer.putString(term);
  return writer.put(rank)
      .put(size)
      .put(nonce)
      .put(workspace)
      .put(cores)
      .putString(endpoint.serialise())
      .bytes();
}

std::vector<Card> Card::readAll(std::span<const std::string> serialised, int ownRank) {
  const auto size = static_cast<int>(serialised.size());
  // Nothing but the version can be read from another version's card.
  requireAgreement(size, ownRank, [&](int rank) {
    return WireReader(serialised[static_cast<std::size_t>(rank)]).getString();
  });

  std::vector<Card> cards;
  for (const std::string& bytes : serialised) {
    WireReader reader(bytes);
    reader.getString();
    Card& card = cards.emplace_back();
    card.terms.resize(reader.get<std::uint8_t>());
    for (std::string& term : card.terms) term = reader.getString();
    card.rank = reader.get<int>();
    card.size = reader.get<int>();
    card.nonce = reader.get<std::uint64_t>();
    card.workspace = reader.get<std::uint64_t>();
    card.cores = reader.get<cpu_set_t>();
    card.endpoint = Endpoint::parse(reader.getString());
  }
  for (std::size_t term = 0; term < cards.front().terms.size(); ++term) {
    requireAgreement(size, ownRank, [&](int rank) {
      return cards[static_cast<std::size_t>(rank)].terms.at(term);
    });
  }
  for (int rank = 0; rank < size; ++rank) {
    const Card& card = cards[static_cast<std::size_t>(rank)];
    if (card.rank == rank) continue;
    throw SetupError(
        fmt::format("set-up on rank {}: the one in the place of rank {} calls itself rank {}",
                    ownRank, rank, card.rank),
        {rank});
  }
  return cards;
}

}  // namespace wigwag::detail
