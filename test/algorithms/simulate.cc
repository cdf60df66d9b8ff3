// wigwag-simulate: what a collective should take on a network that you describe.

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "algorithms/analysis/simulator.h"
#include "algorithms/cost/cost.h"
#include "core/names.h"
#include "test/algorithms/placements.h"

namespace wigwag::detail::algorithms {
namespace {

// Beyond these, a simulation takes minutes and gigabytes.
constexpr int kMostRanks = 4096;
constexpr double kMostMessages = 2e7;

struct Arguments {
  Collective collective = Collective::kAllreduce;
  int hosts = 16;
  int perHost = 1;
  std::vector<std::size_t> sizes = {8, 16 << 10, 1 << 20, 64 << 20};
  double microseconds = cost::NetworkModel().remote.latency * 1e6;
  double gigabytes = cost::NetworkModel().remote.bandwidth / 1e9;
  Algorithm algorithm = Algorithm::kAuto;
  bool reproducible = false;
  DataType type = DataType::kFloat32;
  bool all = false;
  int calls = 1;
};

template <typename Enum>
CLI::Option* addChoice(CLI::App& app, const std::string& flag, Enum& value, Enum last) {
  std::vector<std::string> names;
  for (int index = 0; index <= static_cast<int>(last); ++index) {
    names.emplace_back(nameOf(static_cast<Enum>(index)));
  }
  const auto store = [names, &value](const std::string& name) {
    value = static_cast<Enum>(std::ranges::find(names, name) - names.begin());
  };
  return app.add_option_function<std::string>(flag, store)->check(CLI::IsMember(names));
}

void addFlags(CLI::App& app, Arguments& arguments) {
  app.option_defaults()->always_capture_default();
  addChoice(app, "collective", arguments.collective, kEveryCollective.back())->required();
  app.add_option("--hosts", arguments.hosts)->check(CLI::Range(1, kMostRanks));
  app.add_option("--per-host", arguments.perHost, "Ranks on each host")->check(CLI::Range(1, 256));
  app.add_option("--sizes", arguments.sizes, "Bytes in the larger buffer, such as 8,16K,64M")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(std::size_t{0}, std::size_t{1} << 36))
      ->transform(CLI::AsSizeValue(false));
  app.add_option("--latency", arguments.microseconds, "Between hosts, in microseconds")
      ->check(CLI::Range(0.001, 1e9));
  app.add_option("--bandwidth", arguments.gigabytes, "Of a host's link, in GB/s")
      ->check(CLI::Range(1e-9, 1e9));
  addChoice(app, "--algorithm", arguments.algorithm, Algorithm::kHierarchical)
      ->description("As WIGWAG_ALGORITHM");
  addChoice(app, "--type", arguments.type, DataType::kComplex128)
      ->description("Of a sum's elements");
  app.add_flag("--reproducible", arguments.reproducible, "As WIGWAG_REPRODUCIBLE");
  app.add_flag("--all", arguments.all, "Price every schedule; a star marks the library's choice");
  app.add_option("--calls", arguments.calls, "Give the mean of this many calls, back to back")
      ->check(CLI::Range(1, 1000));
}

void printTimes(const Arguments& arguments) {
  if (arguments.hosts * arguments.perHost > kMostRanks) {
    throw std::runtime_error(
        fmt::format("--hosts times --per-host must not exceed {}", kMostRanks));
  }
  cost::Topology topology = inBlocks(arguments.hosts * arguments.perHost, arguments.perHost);
  topology.forced = arguments.algorithm;
  topology.reproducible = arguments.reproducible;
  const Collective collective = arguments.collective;
  const collectives::Rounding rounding = reduces(collective)
                                             ? cost::roundingOf(arguments.type, ReduceOp::kSum)
                                             : collectives::Rounding::kAtEachStep;
  const cost::Selector selector(topology, rounding);
  const HostShape shape = HostMap(topology.hostOf).shape();

  // The processors' part in the latency stays what it is, as far as it fits.
  cost::NetworkModel network;
  if (arguments.reproducible) network.takeReproducibleScratch(shape.ranks);
  network.remote.latency = arguments.microseconds / 1e6;
  network.remote.overhead = std::min(network.remote.overhead, network.remote.latency / 2);
  network.remote.bandwidth = arguments.gigabytes * 1e9;

  fmt::print("{:>12} {:>14} {:>14}  schedule\n", "bytes", "simulated_us", "closed_form_us");
  std::map<collectives::AlgorithmId, analysis::Simulator> simulators;
  for (const std::size_t size : arguments.sizes) {
    const double bytes = traitsOf(collective).movesData() ? static_cast<double>(size) : 0;
    const collectives::AlgorithmId chosen = selector.choose(collective, size);
    for (const collectives::AlgorithmId id :
         arguments.all ? collectives::algorithmsFor(collective, rounding) : std::vector{chosen}) {
      const analysis::Simulator& simulator =
          simulators.try_emplace(id, topology, collective, id).first->second;
      const double estimate =
          cost::estimateSeconds(collectives::methodOf(collective, id), id, shape, bytes, network);
      const std::string simulated =
          simulator.messages(bytes, network) * arguments.calls > kMostMessages
              ? "skipped"
              : fmt::format("{:.1f}", simulator.seconds(bytes, network, arguments.calls) * 1e6);
      fmt::print("{:>12.0f} {:>14} {:>14.1f}  {}{}\n", bytes, simulated, estimate * 1e6,
                 collectives::describe(id), arguments.all && id == chosen ? " *" : "");
      std::fflush(stdout);
    }
  }
}

}  // namespace
}  // namespace wigwag::detail::algorithms

int main(int argc, char** argv) {
  try {
    CLI::App app("Prices Wigwag's schedules on a modelled network.", "wigwag-simulate");
    wigwag::detail::algorithms::Arguments arguments;
    wigwag::detail::algorithms::addFlags(app, arguments);
    CLI11_PARSE(app, argc, argv);
    wigwag::detail::algorithms::printTimes(arguments);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "wigwag-simulate: %s\n", error.what());
    return 1;
  }
}
