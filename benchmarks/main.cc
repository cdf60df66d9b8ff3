// wigwag-bench: times the collectives, alone or in turns with other libraries, and checks them.

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <stdexcept>

#include "benchmarks/launch.h"
#include "benchmarks/plugins.h"
#include "benchmarks/report.h"

namespace wigwag::bench {
namespace {

std::unique_ptr<Device> makeDevice(Communicator& world, const Settings& settings) {
  if (!settings.cuda) return makeHostDevice(world);
#ifdef WIGWAG_BENCH_CUDA
  return makeCudaDevice(world, settings.graph, settings.timesHost);
#else
  throw std::runtime_error("--device cuda: this wigwag-bench was built without CUDA");
#endif
}

std::vector<std::string> wigwagVariables() {
  std::vector<std::string> variables;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view variable = *entry;
    if (variable.starts_with("WIGWAG_") && !variable.starts_with("WIGWAG_SECRET")) {
      variables.emplace_back(variable);
    }
  }
  return variables;
}

// One rank's part in a run. Rank 0 reports.
class Benchmark {
 public:
  Benchmark(Communicator& world, const Settings& settings)
      : world_(world),
        settings_(settings),
        printsTable_(world.rank() == 0 && settings.json != "-"),
        device_(makeDevice(world, settings)) {
    if (settings.root >= world.size()) {
      throw std::runtime_error("--root: must be less than the number of ranks");
    }
    if (world.rank() == 0 && !settings.json.empty() && settings.json != "-") {
      jsonFile_.open(settings.json);
      if (!jsonFile_) throw std::runtime_error("--json: cannot write to " + settings.json);
    }
    report_ = {world.size(), device_->name(), {}, wigwagVariables(), {}};
    enter(device_->wigwag());
    for (const auto& peer : settings.peers) {
      enter(*peers_.emplace_back(loadPeer(peer, settings.peerDirectory, world, device_->stream())));
    }
  }

  int run() {
    if (printsTable_) printHead(report_, settings_);
    for (const Collective collective : settings_.collectives) {
      // Libraries disagree on where a reduce-scatter in place leaves its result.
      const bool inPlace = settings_.inPlace.value_or(collective != Collective::kReduceScatter);
      for (const DataType type : settings_.types) {
        const Call call = {collective, type, settings_.op, settings_.root, inPlace, 0, 0, {}, {}};
        report_.sweeps.push_back(sweep(call));
      }
    }
    if (world_.rank() == 0) finishReport();
    world_.barrier();  // a launcher ends the job as soon as one rank exits with a failure
    return report_.hasWrongResult() ? EXIT_FAILURE : EXIT_SUCCESS;
  }

 private:
  void enter(Contender& contender) {
    for (const Contender* other : contenders_) {
      if (other->name() == contender.name()) {
        throw std::runtime_error(fmt::format("--peer: {} is named twice", contender.name()));
      }
    }
    contenders_.push_back(&contender);
    report_.versions.push_back({contender.name(), contender.version()});
  }

  // Those that can run `largest`, and so every size of its sweep.
  std::vector<Contender*> admit(const Workload& largest, Sweep& sweep) {
    std::vector<Contender*> admitted;
    for (Contender* contender : contenders_) {
      const std::string reason = contender->prepare(largest.call());
      int refusals = reason.empty() ? 0 : 1;
      contender->barrier();
      world_.allreduce(std::span(&refusals, 1));
      if (refusals == 0) {
        admitted.push_back(contender);
        sweep.contenders.push_back(contender->name());
      } else if (contender == contenders_.front()) {
        throw std::runtime_error(reason);
      } else {
        sweep.absences.push_back(fmt::format("{} sits out: {}", contender->name(), reason));
      }
    }
    return admitted;
  }

  Sweep sweep(const Call& call) {
    const Workload largest(call, std::ranges::max(settings_.sizes), world_.rank(), world_.size());
    Sweep sweep = {largest.call(), {}, {}, {}};
    const auto contenders = admit(largest, sweep);
    if (printsTable_) printSweepHead(sweep);
    for (const std::size_t size : settings_.sizes) {
      Workload workload(call, size, world_.rank(), world_.size());
      if (!sweep.rows.empty() && sweep.rows.back().bytes == workload.bytes()) continue;
      for (Contender* contender : contenders) contender->prepare(workload.call());
      sweep.rows.push_back({workload.bytes(), workload.count(), workload.busFactor(),
                            Trial(world_, *device_, workload, settings_).run(contenders)});
      if (printsTable_) printRow(sweep.rows.back());
    }
    if (printsTable_) printSweepFoot(sweep);
    return sweep;
  }

  void finishReport() {
    if (printsTable_) printFoot(report_, settings_);
    if (settings_.json == "-") {
      std::fputs(toJson(report_, settings_).c_str(), stdout);
      std::fflush(stdout);
    } else if (jsonFile_.is_open() && !(jsonFile_ << toJson(report_, settings_) << std::flush)) {
      throw std::runtime_error("--json: cannot write to " + settings_.json);
    }
    if (report_.hasWrongResult()) std::fputs("wigwag-bench: some results were wrong\n", stderr);
  }

  Communicator& world_;
  const Settings& settings_;
  bool printsTable_;
  std::unique_ptr<Device> device_;
  std::vector<std::unique_ptr<Contender>> peers_;
  std::vector<Contender*> contenders_;  // Wigwag first
  std::ofstream jsonFile_;
  Report report_;
};

}  // namespace
}  // namespace wigwag::bench

int main(int argc, char** argv) try {
  using namespace wigwag::bench;
  const auto parsed = parseCommandLine(argc, argv);
  if (const int* status = std::get_if<int>(&parsed)) return *status;
  const auto& settings = std::get<Settings>(parsed);
  return launch(settings,
                [&](wigwag::Communicator& world) { return Benchmark(world, settings).run(); });
} catch (const std::exception& error) {
  std::fprintf(stderr, "wigwag-bench: %s\n", error.what());
  return EXIT_FAILURE;
}
