#include "communicator/call/call_history.h"

#include <fmt/core.h>

#include <algorithm>

namespace wigwag::detail::call {

std::string CallHistory::nameOf(std::uint64_t sequence) const {
  return numberOf(sequence) == 0 ? "a call of the set-up"
                                 : fmt::format("call #{}", numberOf(sequence));
}

std::string CallHistory::describe() const {
  const std::uint64_t latest = entered();
  std::string lines;
  for (std::uint64_t sequence = latest - std::min(latest, kLength) + 1; sequence <= latest;
       ++sequence) {
    if (const auto signature = find(sequence); signature && numberOf(sequence) > 0) {
      lines += fmt::format("#{} {}{}\n", numberOf(sequence), signature->describe(),
                           sequence > finished() ? " (unfinished)" : "");
    }
  }
  return lines;
}

}  // namespace wigwag::detail::call
