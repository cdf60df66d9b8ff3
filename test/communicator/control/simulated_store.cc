#include "test/communicator/control/simulated_store.h"

#include <wigwag/error.h>

#include <algorithm>
#include <utility>

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using detail::Clock;

// It serves one request at a time: 200,000 a second, and 25 Gbit/s.
constexpr Clock::duration kHop = 50us;
constexpr Clock::duration kPerRequest = 5us;
constexpr Clock::duration kPerKibibyte = 330ns;

}  // namespace

class SimulatedStore::Handle final : public Store {
 public:
  Handle(SimulatedStore& store, bool isLocal, std::function<void(bool)> beforeRequest)
      : store_(store), isLocal_(isLocal), beforeRequest_(std::move(beforeRequest)) {}

  void set(const std::string& key, const std::string& value) override {
    beginRequest(/*isWrite=*/true);
    if (!isLocal_) store_.serve(value.size());
    store_.values_[key] = value;
    if (!isLocal_) Clock::sleepFor(kHop);
  }

  std::optional<std::string> get(const std::string& key) override {
    beginRequest(/*isWrite=*/false);
    if (!isLocal_) store_.serve(find(key).value_or("").size());
    std::optional<std::string> value = find(key);
    if (!isLocal_) Clock::sleepFor(kHop);
    return value;
  }

 private:
  void beginRequest(bool isWrite) const {
    if (beforeRequest_) beforeRequest_(isWrite);
    if (store_.isClosed_) throw SetupError("the store of rank 0 is gone", {0});
  }

  std::optional<std::string> find(const std::string& key) const {
    const auto found = store_.values_.find(key);
    return found == store_.values_.end() ? std::nullopt : std::optional(found->second);
  }

  SimulatedStore& store_;
  const bool isLocal_;
  const std::function<void(bool)> beforeRequest_;
};

std::shared_ptr<Store> SimulatedStore::connect(bool isLocal,
                                               std::function<void(bool)> beforeRequest) {
  return std::make_shared<Handle>(*this, isLocal, std::move(beforeRequest));
}

void SimulatedStore::serve(std::size_t bytes) {
  bytesServed_ += bytes;
  busyUntil_ = std::max(busyUntil_, Clock::now() + kHop) + kPerRequest +
               kPerKibibyte * static_cast<std::int64_t>(bytes) / 1024;
  Clock::sleepFor(busyUntil_ - Clock::now());
}

}  // namespace wigwag::test
