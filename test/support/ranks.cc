#include "test/support/ranks.h"

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <thread>

namespace wigwag::test {

std::ostream& operator<<(std::ostream& out, Placement placement) {
  constexpr std::array kNames = {"OneHost", "ShmLinks", "Tcp", "UnevenHosts"};
  return out << kNames.at(static_cast<std::size_t>(placement));
}

Options testOptions() {
  Options options;
  options.stallWarning = {};  // many tests move the clock by hours
  options.timeout = std::chrono::seconds(60);
  return options;
}

Options place(Options options, Placement placement, int rank) {
  if (placement == Placement::kShmLinks && options.algorithm == Algorithm::kAuto) {
    options.algorithm = Algorithm::kRing;
  }
  if (placement == Placement::kTcp) options.hostId = "host" + std::to_string(rank);
  if (placement == Placement::kUnevenHosts) options.hostId = rank % 3 == 1 ? "second" : "first";
  return options;
}

void runThreads(int size, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  threads.reserve(static_cast<std::size_t>(size));
  for (int rank = 0; rank < size; ++rank) {
    threads.emplace_back([&body, rank, size] {
      SCOPED_TRACE("rank " + std::to_string(rank) + " of " + std::to_string(size));
      try {
        body(rank);
      } catch (const std::exception& error) {
        ADD_FAILURE() << "uncaught: " << error.what();
      }
    });
  }
}

void runRanks(int size, Placement placement, const std::function<void(Communicator&)>& body,
              const Options& options) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(size, [&](int rank) {
    Communicator world(store, rank, size, place(options, placement, rank));
    body(world);
  });
}

}  // namespace wigwag::test
