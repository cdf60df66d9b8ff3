#include "benchmarks/report.h"

#include <fmt/core.h>

#include <cmath>
#include <cstdio>

namespace wigwag::bench {
namespace {

std::string microseconds(double seconds) {
  const double value = seconds * 1e6;
  return fmt::format("{:.{}f}", value, value < 10 ? 3 : value < 1000 ? 2 : 0);
}

std::string wrongOf(const Score& score) {
  return score.wrong ? std::to_string(*score.wrong) : "N/A";
}

void printLine(const std::string& line) {
  std::puts(line.c_str());
  std::fflush(stdout);
}

}  // namespace

double Sweep::speedup(std::size_t contender) const {
  double logarithms = 0;
  for (const Row& row : rows) logarithms += std::log(row.speedup(contender));
  return std::exp(logarithms / static_cast<double>(rows.size()));
}

bool Report::hasWrongResult() const {
  for (const Sweep& sweep : sweeps) {
    for (const Row& row : sweep.rows) {
      for (const Score& score : row.scores) {
        if (score.wrong.value_or(0) > 0) return true;
      }
    }
  }
  return false;
}

void printHead(const Report& report, const Settings& settings) {
  printLine(fmt::format("# {} rank{}{} on {}, {} buffers{}, {} round{}", report.ranks,
                        report.ranks == 1 ? "" : "s", settings.threads ? " as threads" : "",
                        report.device, nameOf(settings.buffers),
                        settings.graph       ? ", in a CUDA graph"
                        : settings.timesHost ? ", the host's time"
                        : settings.isShared  ? ", Wigwag's in shared memory"
                                             : "",
                        settings.rounds, settings.rounds == 1 ? "" : "s"));
  for (const auto& version : report.versions) {
    printLine(fmt::format("# {}: {}", version.contender, version.text));
  }
  for (const auto& variable : report.variables) printLine("# " + variable);
}

void printSweepHead(const Sweep& sweep) {
  const Call& call = sweep.call;
  std::string title = fmt::format("#\n# {}", nameOf(call.collective));
  if (call.collective != Collective::kBarrier) {
    title += fmt::format(", {}", nameOf(call.type));
    if (reduces(call.collective)) title += fmt::format(", {}", nameOf(call.op));
    if (hasRoot(call.collective)) title += fmt::format(", root {}", call.root);
    title += call.inPlace ? ", in place" : ", out of place";
  }
  printLine(title);
  for (const auto& absence : sweep.absences) printLine("# " + absence);

  constexpr std::string_view kOwn = "#{:>11} {:>11} {:>9} {:>8} {:>8} {:>9} {:>9} {:>6}";
  constexpr std::string_view kPeer = "  {:>9} {:>9} {:>6} {:>8}";
  auto names = fmt::format(kOwn, "size", "count", "time", "algbw", "busbw", "p50", "p99", "wrong");
  auto units =
      fmt::format(kOwn, "(B)", "(elements)", "(us)", "(GB/s)", "(GB/s)", "(us)", "(us)", "");
  for (std::size_t peer = 1; peer < sweep.contenders.size(); ++peer) {
    names += fmt::format(kPeer, sweep.contenders[peer], "p99", "wrong", "speedup");
    units += fmt::format(kPeer, "(us)", "(us)", "", "");
  }
  printLine(names);
  printLine(units.erase(units.find_last_not_of(' ') + 1));
}

void printRow(const Row& row) {
  const Score& own = row.scores.front();
  auto line = fmt::format("{:>12} {:>11} {:>9} {:>8.2f} {:>8.2f} {:>9} {:>9} {:>6}", row.bytes,
                          row.count, microseconds(own.time), row.algbw(own), row.busbw(own),
                          microseconds(own.p50), microseconds(own.p99), wrongOf(own));
  for (std::size_t peer = 1; peer < row.scores.size(); ++peer) {
    const Score& score = row.scores[peer];
    line += fmt::format("  {:>9} {:>9} {:>6} {:>8.2f}", microseconds(score.time),
                        microseconds(score.p99), wrongOf(score), row.speedup(peer));
  }
  printLine(line);
}

void printSweepFoot(const Sweep& sweep) {
  for (std::size_t peer = 1; peer < sweep.contenders.size(); ++peer) {
    printLine(fmt::format("# speedup over {}, geometric mean: {:.2f}", sweep.contenders[peer],
                          sweep.speedup(peer)));
  }
}

void printFoot(const Report& report, const Settings& settings) {
  const char* outcome = report.hasWrongResult() ? "FAILED" : "OK";
  printLine(fmt::format("#\n# check: {}", settings.check ? outcome : "off"));
}

}  // namespace wigwag::bench
