#include "python/backend/c10d/setup.h"

#include <c10/util/ArrayRef.h>

#include <algorithm>

#include "python/backend/common.h"
#include "python/library/text.h"

namespace wigwag::python {
namespace {

constexpr std::int64_t kSetUpTag = std::int64_t{1} << 40;  // torch's tags have 32 bits
constexpr std::size_t kLongestName = 200;                  // that the library takes
constexpr std::size_t kMostRanksListed = 16;

template <class... Classes>
void throwAsClassOf(const Error& error, const std::string& message) {
  ((dynamic_cast<const Classes*>(&error) != nullptr ? throw Classes(message, error.ranks())
                                                    : void()),
   ...);
}

// With `prefix`, and without citing a message that the program has not sent.
[[noreturn]] void rethrowForSetUp(const Error& error, const std::string& prefix) {
  std::string message = error.what();
  if (message.starts_with("send on ") || message.starts_with("receive on "))
    message.replace(0, message.find(' '), "set-up");
  throwAsClassOf<ArgumentError, SetupError, PeerError, TimeoutError, MismatchError, AbortError,
                 ResourceError>(error, prefix + message);
  throw;
}

// A SetupError counts the ranks within the group, so this translates the first that is at fault.
std::string cannotMake(const GroupIdentity& identity, const Error& error) {
  const c10::ArrayRef<int> ranks = identity.globalRanks;
  std::string text =
      c10::str("cannot make group \"", escaped(identity.displayName()), "\" of the global ranks ",
               ranks.slice(0, std::min(ranks.size(), kMostRanksListed)));
  if (ranks.size() > kMostRanksListed)
    text += c10::str(" and ", ranks.size() - kMostRanksListed, " more");
  const bool blamesMember = dynamic_cast<const SetupError*>(&error) != nullptr &&
                            !error.ranks().empty() && error.ranks().front() < std::ssize(ranks);
  if (!blamesMember) return text;
  const int blamed = error.ranks().front();
  return c10::str(text, ", whose rank ", blamed, " is global rank ", ranks[blamed]);
}

}  // namespace

std::string GroupIdentity::displayName() const {
  if (globalRanks.empty()) return {};
  return (description.empty() || description == "undefined" ? name : description)
      .substr(0, kLongestName);
}

Communicator settingUp(const GroupIdentity& identity,
                       const std::function<Communicator()>& form) try {
  return form();
} catch (const Error& error) {
  rethrowForSetUp(error, identity.globalRanks.empty() ? "" : cannotMake(identity, error) + ": ");
}

// After the round of distance d, a rank has the values of the 2d ranks up to its own.
void orAcrossRanks(Communicator& group, std::span<std::byte> values) try {
  const int size = group.size();
  std::vector<std::byte> theirs(values.size());
  for (int distance = 1; distance < size; distance *= 2) {
    const Request arrival =
        group.receiveAsync(std::span(theirs), (group.rank() + size - distance) % size, kSetUpTag);
    group.send(values, (group.rank() + distance) % size, kSetUpTag);
    arrival.wait();
    std::ranges::transform(values, theirs, values.begin(), std::bit_or());
  }
} catch (const Error& error) {
  rethrowForSetUp(error, "");
}

}  // namespace wigwag::python
