#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <latch>
#include <span>
#include <string>

#include "communicator/group.h"
#include "communicator/setup/mesh_neighbours.h"
#include "communicator/setup/peer_info.h"
#include "communicator/setup/setup.h"
#include "test/support/processes.h"
#include "test/support/ranks.h"
#include "test/support/test_clock.h"

namespace wigwag::test {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using Clock = std::chrono::steady_clock;

// Promptness is tested against waits that would last the timeout of a minute, so that a busy
// machine does not fail it. benchmarks/fault_times.cc measures the times themselves.
inline constexpr auto kPromptly = 10s;

// The error of type E that `call` throws. Anything else fails the test.
template <class E>
E errorOf(const std::function<void()>& call) {
  const auto start = Clock::now();
  try {
    call();
    ADD_FAILURE() << "the call succeeded";
  } catch (const E& error) {
    EXPECT_LT(Clock::now() - start, kPromptly) << error.what();
    return error;
  } catch (const std::exception& error) {
    ADD_FAILURE() << "an error of another type: " << error.what();
  }
  return E("");
}

inline void expectAllreduceWorks(Communicator& group, std::size_t count = 1001) {
  auto values = patternOf<float>(group.rank(), count);
  group.allreduce(std::span(values));
  EXPECT_TRUE(values == sumOfPatterns<float>(group.size(), count));
}

// Does what a Communicator does at a store, and calls `after` with the number of each allgather of
// set-up that has ended.
inline Communicator formInSteps(const std::shared_ptr<Store>& store, int rank, int size,
                                const Options& options, const std::function<void(int)>& after) {
  using namespace detail::setup;
  MeshNeighbours connections(nullptr, options);
  StoreExchange exchange(
      {store, rank, size, options, GroupTerms::of(size, options, {}, false).settings}, connections);
  int ended = 0;
  const auto allgather = [&](const std::string& part) {
    std::vector<std::string> parts = exchange.allgather(part);
    after(++ended);
    return parts;
  };
  return detail::communicator::Group::form(
      {.exchange = allgather, .rank = rank, .size = size, .whileWaiting = [&] { exchange.poll(); }},
      options);
}

inline detail::fault::GroupHealth& healthOf(const Communicator& group) {
  return detail::communicator::Group::of(group).health();
}

// Waits until this rank has begun its collective number `sequence`.
inline void awaitCall(const Communicator& group, std::uint64_t sequence) {
  waitUntil([&] { return healthOf(group).history().entered() >= sequence; });
}

// Waits until another thread of this rank has slept for `time` over a message to or from `other`.
inline void awaitBlockedOn(const Communicator& group, int other, std::chrono::milliseconds time) {
  waitUntil(
      [&] { return healthOf(group).blockedCallers().longerThan(time).peers.contains(other); });
}

// Sets the timeout once rank 0 waits for `child`. The timeout then does not cover its arrival.
// All ranks that take part share `rootWaits`, which counts 1.
inline void setTimeoutOnceRootWaits(Communicator& group, int child, std::latch& rootWaits,
                                    std::chrono::milliseconds timeout) {
  if (group.rank() == 0) {
    awaitBlockedOn(group, child, std::chrono::milliseconds(200));
    rootWaits.count_down();
  }
  rootWaits.wait();
  group.setTimeout(timeout);
}

// Ends the communicator, so that this rank leaves its group.
inline void leave(Communicator& group) { const Communicator ended = std::move(group); }

// The test clock, for one test only. Under it every sleeper wakes now and then, which would hide a
// lost wake-up in the other tests.
struct ScopedTestClock {
  ScopedTestClock() { useTestClock(); }
  ~ScopedTestClock() { useRealClock(); }
};

// Passes `time` in small steps, so that periodic work runs about as often as it would really.
inline void advanceClockInSteps(std::chrono::milliseconds time) {
  waitUntil([&] {
    advanceClock(20ms);
    return (time -= 20ms) <= 0ms;
  });
}

// Not all mappings, since a sanitizer adds some of its own at any time.
inline std::ptrdiff_t countSharedMappings() {
  std::ifstream maps("/proc/self/maps");
  std::ptrdiff_t count = 0;
  for (std::string line; std::getline(maps, line);) count += line.find("memfd:") != line.npos;
  return count;
}

// Entries of a folder in /proc/self, such as "fd" or "task".
inline std::ptrdiff_t countOwn(const std::string& what) {
  return std::distance(std::filesystem::directory_iterator("/proc/self/" + what), {});
}

class OnEachPlacement : public testing::TestWithParam<Placement> {};

#define WIGWAG_ON_EACH_PLACEMENT(Suite)                             \
  class Suite : public OnEachPlacement {};                          \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::ValuesIn(kPlacements), \
                           testing::PrintToStringParamName())

}  // namespace wigwag::test
