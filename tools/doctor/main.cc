// wigwag-doctor reports what a host offers (survey.h) and times the links between ranks (probe.h).

#include <fmt/core.h>
#include <wigwag/version.h>
#include <wigwag/wigwag.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <future>
#include <optional>
#include <string_view>
#include <utility>

#include "core/names.h"
#include "core/os/socket_address.h"
#include "core/timing.h"
#include "rendezvous/launch/job.h"
#include "tools/doctor/probe.h"
#include "tools/doctor/survey.h"

namespace wigwag::doctor {
namespace {

constexpr const char* kUsage = R"(Usage: wigwag-doctor [--all-pairs]

Shows the interfaces, RDMA devices, GPUs and limits that Wigwag finds, and times its transports.
Alone, it tries each transport on this host. Started on every rank, as the job would be, it shows
how the ranks reach each other, and why. It exits with 1 if they cannot.

  --all-pairs  In a job of more than 8 ranks, time every pair, and not only each rank with rank 0
               and with the next.
  --version    Print the version.

It honours the WIGWAG_* variables, but unless WIGWAG_TIMEOUT is set it waits only 60 seconds.
)";

constexpr int kMostRanksForAllPairs = 8;
constexpr int kUsageStatus = 2;

std::string broadcastText(Communicator& world, std::string text, int root) {
  std::size_t length = text.size();
  world.broadcast(std::span(&length, 1), root);
  text.resize(length);
  world.broadcast(std::as_writable_bytes(std::span(text)), root);
  return text;
}

// Ranks that found the same share an entry.
std::string surveyJob(Communicator& world, const std::string& survey) {
  using Entry = std::pair<std::string, std::vector<int>>;
  std::vector<Entry> entries;
  for (int rank = 0; rank < world.size(); ++rank) {
    const std::string text = broadcastText(world, survey, rank);
    const auto same = std::ranges::find(entries, text, &Entry::first);
    (same != entries.end() ? *same : entries.emplace_back(text, 0)).second.push_back(rank);
  }
  std::string report;
  for (const auto& [text, ranks] : entries) {
    report += fmt::format("\n{} on {}", detail::describeRanks(ranks), text);
  }
  return report;
}

// One pair at a time, so that none takes bandwidth from another.
void probePairs(Communicator& world, bool allPairs) {
  const int rank = world.rank();
  if (rank == 0) fmt::print("\n  {:<15}{}\n", "Ranks", linkHeading());
  for (int low = 0; low < world.size(); ++low) {
    for (int high = low + 1; high < world.size(); ++high) {
      if (!allPairs && world.size() > kMostRanksForAllPairs && low != 0 && high != low + 1) break;
      std::string row;
      if (rank == low || rank == high) row = probeLink(world, low + high - rank);
      row = broadcastText(world, row, low);
      if (rank == 0) fmt::print("  {:<15}{}\n", fmt::format("{} and {}", low, high), row);
    }
  }
}

std::string probeBetweenThreads(const Options& options) {
  const auto store = std::make_shared<MemoryStore>();
  const auto run = [&](int rank) {
    Communicator world(store, rank, 2, options);
    return probeLink(world, 1 - rank);
  };
  const auto other = std::async(std::launch::async, run, 1);
  return run(0);
}

// Only the lack of an RDMA device that nobody asked for is no failure.
bool probeAlone(const Options& options) {
  fmt::print("\nBetween two threads (to try a job's network, run this on every rank):\n  {}\n",
             linkHeading());
  bool healthy = true;
  for (const Transport transport : {Transport::kShm, Transport::kTcp, Transport::kVerbs}) {
    if (options.transport != Transport::kAuto && options.transport != transport) continue;
    Options forced = options;
    forced.transport = transport;
    try {
      fmt::print("  {}\n", probeBetweenThreads(forced));
    } catch (const Error& error) {
      fmt::print("  {:<10} cannot be used: {}\n", detail::nameOf(transport), error.what());
      healthy &= transport == Transport::kVerbs && options.transport == Transport::kAuto;
    }
  }
  return healthy;
}

bool examine(bool allPairs) {
  Options options = Options::fromEnvironment();
  if (std::getenv("WIGWAG_TIMEOUT") == nullptr) options.timeout = detail::timing::kDoctorTimeout;
  const std::string survey = detail::os::hostName() + "\n" + surveyHost(options);
  if (!detail::launch::hasRank()) {
    fmt::print("Wigwag {} on {}", WIGWAG_VERSION, survey);
    return probeAlone(options);
  }

  std::optional<Communicator> world;
  try {
    world = Communicator::fromEnvironment(options);
  } catch (const Error&) {
    fmt::print("Wigwag {} on {}", WIGWAG_VERSION, survey);  // no other rank can print it
    throw;
  }
  const std::string report = surveyJob(*world, survey);
  if (world->rank() == 0)
    fmt::print("Wigwag {}, in a job of {}\n{}", WIGWAG_VERSION, world->size(), report);
  if (world->size() == 1) return probeAlone(options);
  probePairs(*world, allPairs);
  return true;
}

int run(std::span<char* const> arguments) {
  bool allPairs = false;
  for (const std::string_view argument : arguments) {
    if (argument == "--all-pairs") {
      allPairs = true;
    } else if (argument == "--help" || argument == "-h" || argument == "--version") {
      fmt::print("{}", argument == "--version" ? WIGWAG_VERSION "\n" : kUsage);
      return EXIT_SUCCESS;
    } else {
      fmt::print(stderr, "wigwag-doctor: there is no option \"{}\"; try --help\n", argument);
      return kUsageStatus;
    }
  }
  return examine(allPairs) ? EXIT_SUCCESS : EXIT_FAILURE;
}

}  // namespace
}  // namespace wigwag::doctor

int main(int argc, char** argv) {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);  // a launcher may end this rank at any time
  try {
    return wigwag::doctor::run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "wigwag-doctor: %s\n", error.what());
    return EXIT_FAILURE;
  }
}
