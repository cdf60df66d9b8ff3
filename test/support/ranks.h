#pragma once

#include <wigwag/wigwag.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <ostream>
#include <vector>

namespace wigwag::test {

// Where the ranks of a test believe that they are.
enum class Placement : std::uint8_t {
  kOneHost,      // collectives use the shared-memory buffer
  kShmLinks,     // one host, but with schedules over shared-memory links
  kTcp,          // every rank on a host of its own
  kUnevenHosts,  // two hosts, with every third rank on the second
};

inline constexpr std::array kPlacements = {Placement::kOneHost, Placement::kShmLinks,
                                           Placement::kTcp, Placement::kUnevenHosts};

// Also names the instances of a parameterised test, through testing::PrintToStringParamName.
std::ostream& operator<<(std::ostream& out, Placement placement);

// The defaults, with a timeout that ends a hung test.
Options testOptions();

// `options`, changed so that `rank` lands where `placement` puts it.
Options place(Options options, Placement placement, int rank);

// Runs `body(rank)` on `size` threads. An exception that escapes fails the test.
void runThreads(int size, const std::function<void(int)>& body);

// Runs `body` on `size` real ranks, as threads.
void runRanks(int size, Placement placement, const std::function<void(Communicator&)>& body,
              const Options& options = testOptions());

// Small whole numbers, never 0, that depend on both rank and position.
inline int patternAt(int rank, std::size_t position) {
  const auto own = static_cast<std::size_t>(rank);
  return static_cast<int>(1 + (position * (2 * own + 3) + position / 13 + own * 5) % 13);
}

// The sums of the patterns of the ranks from `first` to before `end`. A pattern repeats, so most of
// it is copied, which is much faster in unoptimised test code.
template <class T>
std::vector<T> addPatterns(int first, int end, std::size_t count) {
  constexpr std::size_t kPeriod = 13 * 13;
  std::vector<T> sums(count);
  for (std::size_t i = 0; i < std::min(count, kPeriod); ++i) {
    int sum = 0;
    for (int rank = first; rank < end; ++rank) sum += patternAt(rank, i);
    sums[i] = static_cast<T>(sum);
  }
  for (std::size_t done = kPeriod; done < count; done *= 2) {
    std::copy_n(sums.begin(), std::min(done, count - done),
                sums.begin() + static_cast<std::ptrdiff_t>(done));
  }
  return sums;
}

template <class T>
std::vector<T> patternOf(int rank, std::size_t count) {
  return addPatterns<T>(rank, rank + 1, count);
}

template <class T>
std::vector<T> sumOfPatterns(int size, std::size_t count) {
  return addPatterns<T>(0, size, count);
}

}  // namespace wigwag::test
