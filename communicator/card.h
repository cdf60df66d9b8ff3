#pragma once

#include <sched.h>
#include <wigwag/options.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "transport/endpoint.h"

namespace wigwag::detail {

// What a rank tells the others about itself when a group is formed.
struct Card {
  // Each setting that all ranks must share, as "WIGWAG_TRANSPORT=tcp". The version comes first.
  std::vector<std::string> terms;
  int rank = 0;
  int size = 0;
  std::uint64_t nonce = 0;
  std::uint64_t workspace = 0;  // the bytes that its budget grants
  cpu_set_t cores{};
  Endpoint endpoint;

  static Card of(int rank, int size, const Options& options, std::size_t workspace,
                 Endpoint endpoint);

  std::string serialise() const;

  // Throws SetupError, naming the ranks that stand out, unless the cards are those of one group.
  static std::vector<Card> readAll(std::span<const std::string> serialised, int ownRank);
};

}  // namespace wigwag::detail
