#include <wigwag/version.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <utility>

#include "benchmarks/settings.h"

namespace wigwag::bench {
namespace {

constexpr int kUsageStatus = 2;
constexpr std::size_t kLargestSize = std::size_t{1} << 40;
constexpr std::size_t kMostSizes = 100'000;

template <class Value>
using Choices = std::vector<std::pair<std::string_view, Value>>;

template <class Enum>
Choices<Enum> choicesUpTo(Enum last, const Choices<Enum>& aliases = {}) {
  Choices<Enum> choices;
  for (int i = 0; i <= static_cast<int>(last); ++i) {
    choices.emplace_back(nameOf(static_cast<Enum>(i)), static_cast<Enum>(i));
  }
  choices.insert(choices.end(), aliases.begin(), aliases.end());
  return choices;
}

template <class Value>
std::string listOf(const Choices<Value>& choices) {
  std::string list;
  for (const auto& [name, value] : choices) list.append(list.empty() ? "" : ", ").append(name);
  return list;
}

template <class Value>
Value choose(const std::string& flag, const std::string& text, const Choices<Value>& choices) {
  for (const auto& [name, value] : choices) {
    if (name == text) return value;
  }
  throw CLI::ValidationError(flag, "'" + text + "' is not one of " + listOf(choices));
}

std::size_t parseSize(const std::string& flag, const std::string& text) {
  double number = 0;
  const char* end = text.data() + text.size();
  const auto [rest, error] = std::from_chars(text.data(), end, number);
  std::string unit(rest, end);
  for (char& letter : unit) {
    letter = static_cast<char>(std::toupper(static_cast<unsigned char>(letter)));
  }
  for (const std::string prefix : {"", "K", "M", "G"}) {
    const bool matches = unit == prefix || unit == prefix + "B" || unit == prefix + "IB";
    if (matches && error == std::errc() && number >= 0 && number <= kLargestSize) {
      return static_cast<std::size_t>(number);
    }
    number *= 1024;
  }
  throw CLI::ValidationError(flag, "'" + text + "' is not a size such as 512, 16K, 64M or 2.5G");
}

// The flags that choose message sizes, as they were typed.
struct SizeFlags {
  std::string first = "8";
  std::string last;
  std::string step;
  std::size_t factor = 2;
  std::vector<std::string> list;
  bool standard = false;

  void addTo(CLI::App& app) {
    auto* sizes = app.add_option_group("Sizes", "Bytes in a rank's larger buffer; K is 1024");
    auto* b = sizes->add_option("-b,--minbytes", first, "The first size (8)");
    auto* e = sizes->add_option("-e,--maxbytes", last, "No size is larger (64M)");
    auto* f = sizes->add_option("-f,--stepfactor", factor, "Multiply by this at each step (2)");
    f->check(CLI::Range(2, 1 << 20));
    auto* i = sizes->add_option("-i,--stepbytes", step, "Add this at each step")->excludes(f);
    auto* s = sizes->add_option("--sizes", list, "These sizes, separated by commas");
    s->delimiter(',')->allow_extra_args(false)->excludes(b, e, f, i);
    sizes->add_flag("--standard-sizes", standard, "8, 1K, 16K, 256K, 4M and 64M")
        ->excludes(b, e, f, i, s);
  }

  std::vector<std::size_t> sizes() const {
    if (standard) return {8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20};
    std::vector<std::size_t> sizes;
    sizes.reserve(list.size());
    for (const auto& text : list) sizes.push_back(parseSize("--sizes", text));
    if (!sizes.empty()) return sizes;

    const std::size_t from = parseSize("-b", first);
    const std::size_t to =
        last.empty() ? std::max<std::size_t>(from, 64 << 20) : parseSize("-e", last);
    if (from > to) throw CLI::ValidationError("-b", "is larger than -e");
    const std::size_t increment = step.empty() ? 0 : parseSize("-i", step);
    if (!step.empty() && (increment == 0 || (to - from) / increment > kMostSizes)) {
      throw CLI::ValidationError("-i", "is too small a step from -b to -e");
    }
    for (std::size_t size = from; size <= to;
         size = increment > 0 ? size + increment : std::max<std::size_t>(1, size * factor)) {
      sizes.push_back(size);
    }
    return sizes;
  }
};

void addTimingFlags(CLI::App& app, Settings& settings) {
  auto* timing = app.add_option_group("Timing");
  auto* seconds =
      timing->add_option("--time", settings.seconds, "Seconds for a contender at one size (0.1)");
  seconds->check(CLI::Range(0.0, 3600.0));
  timing->add_option("-n,--iters", settings.callsPerRound, "Calls in a round, in place of --time")
      ->check(CLI::Range(1, 10'000'000))
      ->excludes(seconds);
  timing->add_option("-w,--warmup_iters", settings.warmupCalls, "Calls before the first round (3)")
      ->check(CLI::Range(0, 10'000'000));
  timing->add_option("--rounds", settings.rounds, "Turns that each contender gets at a size (9)")
      ->check(CLI::Range(1, 10'000));
  timing
      ->add_option("--peer", settings.peers,
                   "Also time mpi, bare, gloo, nccl, or the plug-in at a path")
      ->delimiter(',')
      ->allow_extra_args(false);
  timing->add_option("--peer-dir", settings.peerDirectory, "Look for the peers' plug-ins here")
      ->check(CLI::ExistingDirectory);
}

void addRankFlags(CLI::App& app, Settings& settings) {
  auto* ranks = app.add_option_group("Ranks", "Without --spawn, use mpirun, srun or RANK");
  auto* spawn = ranks->add_option("--spawn", settings.spawn, "Start this many ranks on this host");
  spawn->check(CLI::Range(1, 4096));
  ranks->add_flag("--threads", settings.threads, "As threads of one process")->needs(spawn);
  ranks->add_flag("--pin", settings.pin, "Bind each to a core")->needs(spawn);
}

void checkCombination(const Settings& settings) {
  if (settings.graph && !settings.cuda) {
    throw CLI::ValidationError("--graph", "needs --device cuda");
  }
  if (settings.isShared && settings.cuda) {
    throw CLI::ValidationError("--shared", "needs --device cpu");
  }
  if (settings.timesHost && (!settings.cuda || settings.graph)) {
    throw CLI::ValidationError("--host-time", "needs --device cuda, and no --graph");
  }
  for (const std::string& peer : settings.peers) {
    if ((peer == "nccl") == settings.cuda) continue;
    throw CLI::ValidationError("--peer", "nccl takes GPU buffers, and the others host buffers");
  }
  if (settings.spawn > 0 && settings.root >= settings.spawn) {
    throw CLI::ValidationError("--root", "must be less than the number of ranks");
  }
  if (settings.spawn > 0 && std::ranges::count(settings.peers, "mpi") > 0) {
    throw CLI::ValidationError("--peer mpi", "start the ranks with mpirun, not with --spawn");
  }
}

}  // namespace

std::variant<Settings, int> parseCommandLine(int argc, const char* const* argv) {
  // The aliases are nccl-tests' spellings.
  const auto typeChoices = choicesUpTo(DataType::kComplex128, {{"half", DataType::kFloat16},
                                                               {"float", DataType::kFloat32},
                                                               {"double", DataType::kFloat64}});
  const auto opChoices =
      choicesUpTo(ReduceOp::kBitXor, {{"avg", ReduceOp::kAverage}, {"prod", ReduceOp::kProduct}});
  const auto collectiveChoices = choicesUpTo(Collective::kSendrecv);

  Settings settings;
  SizeFlags sizeFlags;
  std::vector<std::string> collectives;
  std::vector<std::string> types = {"float32"};
  std::string op = "sum";
  std::string buffers = "reused";
  std::string device = "cpu";
  bool inPlace = false;
  bool outOfPlace = false;

  CLI::App app("Times Wigwag's collectives and checks their results.", "wigwag-bench");
  app.set_version_flag("--version", WIGWAG_VERSION);
  app.add_option("collective", collectives, "all, or some of " + listOf(collectiveChoices))
      ->delimiter(',')
      ->required();
  app.add_option("-d,--datatype", types, "Some of " + listOf(typeChoices) + " (float32)")
      ->delimiter(',')
      ->allow_extra_args(false);
  app.add_option("-o,--op", op, "One of " + listOf(opChoices) + " (sum)");
  app.add_option("-r,--root", settings.root, "The root, where there is one (0)")
      ->check(CLI::NonNegativeNumber);
  app.add_flag("--in-place", inPlace, "Where possible (the default, except for reduce_scatter)");
  app.add_flag("--out-of-place", outOfPlace, "Separate input and output")->excludes("--in-place");
  app.add_option("--buffers", buffers, "reused (the default), rewritten before each call, or cold");
  app.add_flag("--shared", settings.isShared, "Give Wigwag buffers that its ranks can map");
  app.add_option("--device", device, "Where the buffers lie: cpu (the default) or cuda");
  app.add_flag("--graph", settings.graph, "Replay the calls from a CUDA graph");
  app.add_flag("--host-time", settings.timesHost,
               "Time how long the host takes to enqueue GPU calls");
  app.add_option("-c,--check", settings.check, "0 leaves the results unchecked (1)");
  const auto* json =
      app.add_option("--json", settings.json, "Write JSON to this file, or in place of the table")
          ->expected(0, 1);
  sizeFlags.addTo(app);
  addRankFlags(app, settings);
  addTimingFlags(app, settings);

  try {
    app.parse(argc, argv);
    for (const auto& name : collectives) {
      if (name == "all") {
        for (const auto& choice : collectiveChoices) settings.collectives.push_back(choice.second);
      } else {
        settings.collectives.push_back(choose("collective", name, collectiveChoices));
      }
    }
    for (const auto& name : types) settings.types.push_back(choose("-d", name, typeChoices));
    settings.op = choose("-o", op, opChoices);
    settings.buffers = choose("--buffers", buffers, choicesUpTo(BufferState::kCold));
    settings.cuda = choose<bool>("--device", device, {{"cpu", false}, {"cuda", true}});
    if (inPlace || outOfPlace) settings.inPlace = inPlace;
    settings.sizes = sizeFlags.sizes();
    if (json->count() > 0 && settings.json.empty()) settings.json = "-";
    checkCombination(settings);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? 0 : kUsageStatus;
  }
  return settings;
}

}  // namespace wigwag::bench
