#include "python/backend/c10d/setup.h"

#include <c10/util/ArrayRef.h>

#include <algorithm>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>

#include "python/backend/c10d/torch_group.h"
#include "python/backend/common.h"
#include "python/backend/interpreter/interpreter.h"
#include "python/library/text.h"

namespace wigwag::python {
namespace {

constexpr std::size_t kLongestName = 200;  // that the library takes
constexpr std::size_t kMostRanksListed = 16;

class TorchStore final : public Store {
 public:
  explicit TorchStore(c10::intrusive_ptr<c10d::Store> store) : store_(std::move(store)) {}

  void set(const std::string& key, const std::string& value) override { store_->set(key, value); }

  std::optional<std::string> get(const std::string& key) override {
    if (!store_->check({key})) return std::nullopt;
    return store_->get_to_str(key);
  }

 private:
  const c10::intrusive_ptr<c10d::Store> store_;
};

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

std::shared_ptr<Store> wrapStore(c10::intrusive_ptr<c10d::Store> store) {
  return std::make_shared<TorchStore>(std::move(store));
}

Options optionsFor(std::chrono::milliseconds timeout) {
  Options options = Options::fromEnvironment();
  if (timeout != kBackendDefaultTimeout) options.timeout = timeout;
  options.interruptCheck = interpreter::checkForCtrlC;
  options.exactReceives = true;
  options.timeoutName = "timeout=";
  return options;
}

Communicator connectThrough(const c10::intrusive_ptr<c10d::Store>& store, int rank, int size,
                            std::chrono::milliseconds timeout, const GroupIdentity& identity) {
  // The ranks may have added different callbacks so far. A group that is open needs its counts.
  if (TorchGroup::all().empty()) host::Callback::restartCounts();
  Options options = optionsFor(timeout);
  options.globalRanks = identity.globalRanks;
  return settingUp(identity, [&] { return Communicator(wrapStore(store), rank, size, options); });
}

void setUpInPlace(Communicator& group, Collective collective, Buffer data) {
  group.runForSetUp({.collective = collective, .input = data, .output = data});
}

}  // namespace wigwag::python
