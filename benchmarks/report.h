#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "benchmarks/settings.h"
#include "benchmarks/trial.h"

namespace wigwag::bench {

// One size. There is a score for each contender of the sweep.
struct Row {
  std::size_t bytes = 0;
  std::size_t count = 0;
  double busFactor = 1;
  std::vector<Score> scores;

  // In GB/s.
  double algbw(const Score& score) const { return static_cast<double>(bytes) / score.time / 1e9; }
  double busbw(const Score& score) const { return algbw(score) * busFactor; }

  // Above 1 when Wigwag is the faster.
  double speedup(std::size_t contender) const { return scores[contender].time / scores[0].time; }
};

// One collective on one type, over the sizes.
struct Sweep {
  Call call;
  std::vector<std::string> contenders;  // Wigwag first
  std::vector<std::string> absences;    // who sat out, and why
  std::vector<Row> rows;

  // The geometric mean over the sizes.
  double speedup(std::size_t contender) const;
};

struct Report {
  struct Version {
    std::string contender;
    std::string text;
  };

  int ranks = 0;
  std::string device;
  std::vector<Version> versions;
  std::vector<std::string> variables;  // NAME=value, for those that steer Wigwag
  std::vector<Sweep> sweeps;

  bool hasWrongResult() const;
};

// The table goes to standard output piece by piece, as the figures come in.
void printHead(const Report& report, const Settings& settings);
void printSweepHead(const Sweep& sweep);
void printRow(const Row& row);
void printSweepFoot(const Sweep& sweep);
void printFoot(const Report& report, const Settings& settings);

std::string toJson(const Report& report, const Settings& settings);

}  // namespace wigwag::bench
