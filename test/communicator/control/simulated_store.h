#pragma once

// A store, and ranks that block on it, in simulated time. Each rank is a coroutine on the caller's
// thread, and the library's clock is the simulated one while they run.

#include <wigwag/store.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <unordered_map>

#include "core/clock.h"

namespace wigwag::test {

class SimulatedStore {
 public:
  using Duration = detail::timing::Duration;

  // The store serves one request at a time.
  struct Costs {
    Duration hop{};         // each way
    Duration perRequest{};  // of the store's time
    Duration perKibibyte{};
  };

  explicit SimulatedStore(Costs costs) : costs_(costs) {}

  // `beforeRequest` may sleep or throw. A local handle is that of the process which serves the
  // store, and costs nothing.
  std::shared_ptr<Store> connect(bool isLocal, std::function<void()> beforeRequest = {});

  // Runs `body(0)` to `body(count - 1)` to their ends. They must not throw.
  void run(int count, const std::function<void(int)>& body);

  static Duration now();
  static void sleep(Duration time);
  std::uint64_t bytesServed() const { return bytesServed_; }

 private:
  class Handle;

  void serve(std::size_t bytes);

  const Costs costs_;
  std::unordered_map<std::string, std::string> values_;
  Duration busyUntil_{};
  std::uint64_t bytesServed_ = 0;
};

}  // namespace wigwag::test
