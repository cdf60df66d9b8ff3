#include "communicator/call/call_history.h"

#include <fmt/core.h>

#include <algorithm>

namespace wigwag::detail::call {

std::string CallHistory::describe() const {
  const std::uint64_t latest = entered();
  std::string lines;
  for (std::uint64_t sequence = latest - std::min(latest, kLength) + 1; sequence <= latest;
       ++sequence) {
    if (const auto signature = find(sequence)) {
      lines += fmt::format("#{} {}{}\n", sequence, signature->describe(),
                           sequence > finished() ? " (unfinished)" : "");
    }
  }
  return lines;
}

}  // namespace wigwag::detail::call
