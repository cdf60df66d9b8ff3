#include "python/backend/c10d/setup.h"

#include <c10/util/ArrayRef.h>

#include <algorithm>

#include "python/backend/common.h"
#include "python/library/text.h"

namespace wigwag::python {
namespace {

constexpr std::size_t kLongestName = 200;  // that the library takes
constexpr std::size_t kMostRanksListed = 16;

template <class... Classes>
void throwAsClassOf(const Error& error, const std::string& message) {
  ((dynamic_cast<const Classes*>(&error) != nullptr ? throw Classes(message, error.ranks())
                                                    : void()),
   ...);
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
  if (identity.globalRanks.empty()) throw;
  throwAsClassOf<ArgumentError, SetupError, PeerError, TimeoutError, MismatchError, AbortError,
                 ResourceError>(error, c10::str(cannotMake(identity, error), ": ", error.what()));
  throw;
}

}  // namespace wigwag::python
