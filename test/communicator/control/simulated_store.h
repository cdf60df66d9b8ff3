#pragma once

// A store for `Programs`, whose requests take simulated time.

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
  // `beforeRequest` may sleep or throw. A local handle is that of the process which serves the
  // store, and costs nothing.
  std::shared_ptr<Store> connect(bool isLocal,
                                 std::function<void(bool isWrite)> beforeRequest = {});

  // Later requests throw a SetupError that names rank 0, as the built-in store's clients do.
  void close() { isClosed_ = true; }

  std::uint64_t bytesServed() const { return bytesServed_; }

 private:
  class Handle;

  void serve(std::size_t bytes);

  std::unordered_map<std::string, std::string> values_;
  detail::Clock::time_point busyUntil_;
  std::uint64_t bytesServed_ = 0;
  bool isClosed_ = false;
};

}  // namespace wigwag::test
