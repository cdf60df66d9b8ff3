// wigwag-simulate: what a collective should take on a network that you describe.

#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "algorithms/analysis/simulator.h"
#include "algorithms/cost.h"
#include "core/names.h"
#include "test/algorithms/placements.h"

namespace wigwag::detail {
namespace {

// Beyond these, an answer takes minutes and gigabytes.
constexpr int kMostRanks = 4096;
constexpr double kMostMessages = 2e7;

struct Question {
  Collective collective = Collective::kAllreduce;
  int hosts = 16;
  int perHost = 1;
  std::vector<std::size_t> sizes = {8, 16 << 10, 1 << 20, 64 << 20};
  double microseconds = NetworkModel().remote.latency * 1e6;
  double gigabytes = NetworkModel().remote.bandwidth / 1e9;
  Algorithm algorithm = Algorithm::kAuto;
  bool reproducible = false;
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

void addFlags(CLI::App& app, Question& question) {
  app.option_defaults()->always_capture_default();
  addChoice(app, "collective", question.collective, Collective::kBarrier)->required();
  app.add_option("--hosts", question.hosts)->check(CLI::Range(1, kMostRanks));
  app.add_option("--per-host", question.perHost, "Ranks on each host")->check(CLI::Range(1, 256));
  app.add_option("--sizes", question.sizes, "Bytes in the larger buffer, such as 8,16K,64M")
      ->delimiter(',')
      ->allow_extra_args(false)
      ->check(CLI::Range(std::size_t{0}, std::size_t{1} << 36))
      ->transform(CLI::AsSizeValue(false));
  app.add_option("--latency", question.microseconds, "Between hosts, in microseconds")
      ->check(CLI::Range(0.001, 1e9));
  app.add_option("--bandwidth", question.gigabytes, "Of a host's link, in GB/s")
      ->check(CLI::Range(1e-9, 1e9));
  addChoice(app, "--algorithm", question.algorithm, Algorithm::kHierarchical)
      ->description("As WIGWAG_ALGORITHM");
  app.add_flag("--reproducible", question.reproducible, "As WIGWAG_REPRODUCIBLE");
  app.add_flag("--all", question.all, "Price every schedule; a star marks the library's choice");
  app.add_option("--calls", question.calls, "Give the mean of this many calls, back to back")
      ->check(CLI::Range(1, 1000));
}

void answer(const Question& question) {
  if (question.hosts * question.perHost > kMostRanks) {
    throw std::runtime_error(
        fmt::format("--hosts times --per-host must not exceed {}", kMostRanks));
  }
  Topology topology = inBlocks(question.hosts * question.perHost, question.perHost);
  topology.forced = question.algorithm;
  topology.reproducible = question.reproducible;
  const Selector selector(topology);
  const HostShape shape = HostMap(topology.hostOf).shape();
  const Collective collective = question.collective;

  // The processors' part in the latency stays what it is, as far as it fits.
  NetworkModel network;
  if (question.reproducible) network.takeReproducibleScratch(shape.ranks);
  network.remote.latency = question.microseconds / 1e6;
  network.remote.overhead = std::min(network.remote.overhead, network.remote.latency / 2);
  network.remote.bandwidth = question.gigabytes * 1e9;

  fmt::print("{:>12} {:>14} {:>14}  schedule\n", "bytes", "simulated_us", "closed_form_us");
  std::map<Recipe, Simulator> simulators;
  for (const std::size_t size : question.sizes) {
    const double bytes = collective == Collective::kBarrier ? 0 : static_cast<double>(size);
    const Recipe chosen = selector.choose(collective, size);
    for (const Recipe recipe : question.all ? recipesFor(collective) : std::vector{chosen}) {
      const Simulator& simulator =
          simulators.try_emplace(recipe, topology, collective, recipe).first->second;
      const double estimate =
          estimateSeconds(methodOf(collective, recipe), recipe.hierarchical, shape, bytes, network);
      const std::string simulated =
          simulator.messages(bytes, network) * question.calls > kMostMessages
              ? "skipped"
              : fmt::format("{:.1f}", simulator.seconds(bytes, network, question.calls) * 1e6);
      fmt::print("{:>12.0f} {:>14} {:>14.1f}  {}{}\n", bytes, simulated, estimate * 1e6,
                 describe(recipe), question.all && recipe == chosen ? " *" : "");
      std::fflush(stdout);
    }
  }
}

}  // namespace
}  // namespace wigwag::detail

int main(int argc, char** argv) {
  try {
    CLI::App app("Prices Wigwag's schedules on a modelled network.", "wigwag-simulate");
    wigwag::detail::Question question;
    wigwag::detail::addFlags(app, question);
    CLI11_PARSE(app, argc, argv);
    wigwag::detail::answer(question);
    return 0;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "wigwag-simulate: %s\n", error.what());
    return 1;
  }
}
