#include "test/communicator/control/simulated_store.h"

#include <ucontext.h>

#include <algorithm>
#include <array>
#include <queue>
#include <tuple>
#include <utility>
#include <vector>

namespace wigwag::test {
namespace {

struct Scheduler {
  struct Coroutine {
    ucontext_t context;
    std::array<std::byte, 64 << 10> stack;
  };
  using Wake = std::pair<SimulatedStore::Duration, int>;

  SimulatedStore::Duration now{};
  const std::function<void(int)>* body = nullptr;
  int running = 0;
  ucontext_t caller{};
  std::vector<std::unique_ptr<Coroutine>> coroutines{};
  std::priority_queue<Wake, std::vector<Wake>, std::greater<>> wakes{};
} scheduler;

}  // namespace

class SimulatedStore::Handle final : public Store {
 public:
  Handle(SimulatedStore& store, bool isLocal, std::function<void()> beforeRequest)
      : store_(store), isLocal_(isLocal), beforeRequest_(std::move(beforeRequest)) {}

  void set(const std::string& key, const std::string& value) override {
    if (beforeRequest_) beforeRequest_();
    if (!isLocal_) store_.serve(value.size());
    store_.values_[key] = value;
    if (!isLocal_) sleep(store_.costs_.hop);
  }

  std::optional<std::string> get(const std::string& key) override {
    if (beforeRequest_) beforeRequest_();
    if (!isLocal_) store_.serve(find(key).value_or("").size());
    std::optional<std::string> value = find(key);
    if (!isLocal_) sleep(store_.costs_.hop);
    return value;
  }

 private:
  std::optional<std::string> find(const std::string& key) const {
    const auto found = store_.values_.find(key);
    return found == store_.values_.end() ? std::nullopt : std::optional(found->second);
  }

  SimulatedStore& store_;
  const bool isLocal_;
  const std::function<void()> beforeRequest_;
};

std::shared_ptr<Store> SimulatedStore::connect(bool isLocal, std::function<void()> beforeRequest) {
  return std::make_shared<Handle>(*this, isLocal, std::move(beforeRequest));
}

void SimulatedStore::serve(std::size_t bytes) {
  bytesServed_ += bytes;
  busyUntil_ = std::max(busyUntil_, now() + costs_.hop) + costs_.perRequest +
               costs_.perKibibyte * static_cast<std::int64_t>(bytes) / 1024;
  sleep(busyUntil_ - now());
}

SimulatedStore::Duration SimulatedStore::now() { return scheduler.now; }

void SimulatedStore::sleep(Duration time) {
  scheduler.wakes.emplace(scheduler.now + time, scheduler.running);
  swapcontext(&scheduler.coroutines[scheduler.running]->context, &scheduler.caller);
}

void SimulatedStore::run(int count, const std::function<void(int)>& body) {
  scheduler = {.body = &body};
  busyUntil_ = {};
  for (int index = 0; index < count; ++index) {
    auto& coroutine =
        *scheduler.coroutines.emplace_back(std::make_unique_for_overwrite<Scheduler::Coroutine>());
    getcontext(&coroutine.context);
    coroutine.context.uc_stack = {coroutine.stack.data(), 0, coroutine.stack.size()};
    coroutine.context.uc_link = &scheduler.caller;
    makecontext(&coroutine.context, [] { (*scheduler.body)(scheduler.running); }, 0);
    scheduler.wakes.emplace(Duration{}, index);
  }
  detail::Clock::replace([]() noexcept { return scheduler.now; }, sleep);
  while (!scheduler.wakes.empty()) {
    std::tie(scheduler.now, scheduler.running) = scheduler.wakes.top();
    scheduler.wakes.pop();
    swapcontext(&scheduler.caller, &scheduler.coroutines[scheduler.running]->context);
  }
  detail::Clock::replace(nullptr);
  scheduler.coroutines.clear();
}

}  // namespace wigwag::test
