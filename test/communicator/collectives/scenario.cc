#include "test/communicator/collectives/scenario.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>

#include "core/names.h"

namespace wigwag::test {
namespace {

constexpr std::size_t kGuard = 128;  // bytes, and a multiple of every alignment
constexpr int kReplicas = 3;
constexpr int kBatchSize = 5;

bool isUneven(Call call) {
  return call == Call::kReduceScatterv || call == Call::kAllgatherv || call == Call::kGatherv ||
         call == Call::kScatterv || call == Call::kAlltoallv || call == Call::kAllreduceBatch;
}

bool gathers(Call call) { return call >= Call::kAllgather && call <= Call::kGatherv; }
bool scatters(Call call) { return call == Call::kScatter || call == Call::kScatterv; }
bool exchanges(Call call) { return call == Call::kAlltoall || call == Call::kAlltoallv; }
bool reducesToParts(Call call) {
  return call == Call::kReduceScatter || call == Call::kReduceScatterv;
}

// Of uneven parts, a quarter are empty and a quarter tiny.
std::vector<std::size_t> drawParts(const Scenario& scenario, int howMany, int salt) {
  std::vector<std::size_t> parts(howMany, scenario.count);
  if (!isUneven(scenario.call)) return parts;
  std::mt19937_64 random(scenario.seed * 1000 + salt);
  for (std::size_t& part : parts) {
    const std::size_t kind = random() % 4;
    part = kind < 2 ? std::min(kind, part) : random() % (2 * part + 1) + part;
  }
  return parts;
}

std::size_t sumOf(std::span<const std::size_t> parts) {
  return std::accumulate(parts.begin(), parts.end(), std::size_t{0});
}

void append(Bytes& to, const Bytes& from, std::size_t first, std::size_t count) {
  const auto part = std::span(from).subspan(first, count);
  to.insert(to.end(), part.begin(), part.end());
}

Buffer viewOf(std::byte* data, std::size_t bytes, DataType type) {
  if (type == DataType::kOpaque)
    return std::span(reinterpret_cast<Odd*>(data), bytes / sizeof(Odd));
  return {data, bytes / sizeOf(type), type};
}

std::vector<Buffer> cut(Buffer whole, std::span<const std::size_t> parts) {
  std::vector<Buffer> buffers;
  for (std::size_t i = 0; i < parts.size(); ++i) {
    buffers.push_back(whole.slice(sumOf(parts.first(i)), parts[i]));
  }
  return buffers;
}

}  // namespace

Case::Case(const Scenario& scenario, int ranks)
    : scenario_(scenario),
      ranks_(ranks),
      elementSize_(elementSizeOf(scenario.type)),
      reference_{scenario.type, scenario.op, ranks, scenario.values, scenario.seed},
      parts_(drawParts(scenario, ranks, 0)),
      inputs_(ranks),
      outputs_(ranks) {
  const Call call = scenario.call;
  if (call == Call::kAllreduceReplicas || call == Call::kAllreduceBatch) scenario_.inPlace = true;
  if (exchanges(call)) scenario_.inPlace = false;
  if (reduces(call)) {
    planReduction();
  } else if (call != Call::kBarrier) {
    planMove();
  }
}

void Case::planReduction() {
  const Call call = scenario_.call;
  const int replicas = call == Call::kAllreduceReplicas ? kReplicas : 1;
  if (!reducesToParts(call)) {
    parts_ = drawParts(scenario_, call == Call::kAllreduceBatch ? kBatchSize : replicas, 0);
  }
  reference_.contributions = ranks_ * replicas;
  reference_.replicas = replicas;
  std::vector<Bytes> contributions;
  for (int i = 0; i < ranks_ * replicas; ++i) {
    const Bytes& bytes =
        contributions.emplace_back(reference_.inputOf(i, sumOf(parts_) / replicas));
    append(inputs_[i / replicas], bytes, 0, bytes.size());
  }
  const Bytes result = reference_.resultOf(contributions);
  for (int rank = 0; rank < ranks_; ++rank) {
    if (reducesToParts(call)) {
      append(outputs_[rank], result, startOfPart(rank), parts_[rank] * elementSize_);
    } else if (call != Call::kReduce || rank == scenario_.root) {
      for (int i = 0; i < replicas; ++i) append(outputs_[rank], result, 0, result.size());
    }
  }
}

void Case::planMove() {
  const Call call = scenario_.call;
  const int root = scenario_.root;
  for (int rank = 0; rank < ranks_; ++rank) {
    std::size_t count = scatters(call) ? sumOf(parts_) : parts_[rank];
    if (exchanges(call)) count = sumOf(sent_.emplace_back(drawParts(scenario_, ranks_, rank)));
    if (rank != root && (scatters(call) || call == Call::kBroadcast)) count = 0;
    inputs_[rank] = randomBytes(count * elementSize_, scenario_.seed * 1000 + rank);
  }
  for (int rank = 0; rank < ranks_; ++rank) {
    Bytes& output = outputs_[rank];
    if (call == Call::kBroadcast) {
      output = inputs_[root];
    } else if (scatters(call)) {
      append(output, inputs_[root], startOfPart(rank), parts_[rank] * elementSize_);
    } else if (exchanges(call)) {
      for (int from = 0; from < ranks_; ++from) {
        append(output, inputs_[from], sumOf(std::span(sent_[from]).first(rank)) * elementSize_,
               sent_[from][rank] * elementSize_);
      }
    } else if (rank == root || call == Call::kAllgather || call == Call::kAllgatherv) {
      for (const Bytes& input : inputs_) append(output, input, 0, input.size());
    }
  }
}

// In bytes.
std::size_t Case::startOfPart(int rank) const {
  return sumOf(std::span(parts_).first(rank)) * elementSize_;
}

void Case::check(Communicator& world) const {
  const int rank = world.rank();
  const Call call = scenario_.call;
  const Bytes& input = inputs_[rank];
  const Bytes& output = outputs_[rank];
  const int root = scenario_.root;

  // For a buffer that only the root uses, some ranks pass one like the root's and some pass none.
  const bool passesBoth = (scenario_.seed + rank) % 2 == 0;
  const bool ignoresInput = rank != root && (scatters(call) || call == Call::kBroadcast);
  const bool ignoresOutput =
      rank != root && (call == Call::kReduce || call == Call::kGather || call == Call::kGatherv);
  const std::size_t inputBytes = inputs_[ignoresInput && passesBoth ? root : rank].size();
  const std::size_t outputBytes = outputs_[ignoresOutput && passesBoth ? root : rank].size();

  const std::size_t shift = scenario_.misaligned ? scenario_.seed + 5 * rank : 0;
  std::size_t inputAt = kGuard + shift % 61;
  std::size_t outputAt = (inputBytes / kGuard + 4) * kGuard + shift % 59;
  if (scenario_.inPlace && !ignoresInput && !ignoresOutput) {
    outputAt = inputAt;
    if (gathers(call)) inputAt += startOfPart(rank);
    if (scatters(call) || reducesToParts(call)) outputAt += startOfPart(rank);
  }
  Bytes own = randomBytes(std::max(inputAt + inputBytes, outputAt + outputBytes) + kGuard, rank);
  std::ranges::copy(input, &own[inputAt]);
  Bytes expected = own;
  std::ranges::copy(output, &expected[outputAt]);
  const bool isShared =
      scenario_.memory == Memory::kMixed ? rank % 2 == 0 : scenario_.memory == Memory::kShared;
  const SharedBuffer shared(isShared ? own.size() : 0);
  if (isShared) std::ranges::copy(own, shared.data());
  const std::span<std::byte> memory = isShared ? shared.as<std::byte>() : own;

  try {
    const Buffer in = viewOf(&memory[inputAt], inputBytes, scenario_.type);
    const Buffer out = viewOf(&memory[outputAt], outputBytes, scenario_.type);
    invoke(world, ignoresInput && !passesBoth ? Buffer() : in,
           ignoresOutput && !passesBoth ? Buffer() : out);
  } catch (const Error& error) {
    throw Error(describe() + ": " + error.what());
  }

  if (std::memcmp(memory.data(), expected.data(), memory.size()) == 0) return;
  const std::size_t at = std::ranges::mismatch(memory, expected).in1 - memory.begin();
  std::string place = fmt::format("a guard, or an output to be ignored, at byte {}", at);
  if (at - inputAt < inputBytes) place = fmt::format("input {}", (at - inputAt) / elementSize_);
  if (at - outputAt < output.size()) {
    place = fmt::format("output {}", (at - outputAt) / elementSize_);
  }
  ADD_FAILURE() << describe() << ": the first wrong byte is in " << place;
}

void Case::invoke(Communicator& world, Buffer in, Buffer out) const {
  const int root = scenario_.root;
  const bool inPlace = scenario_.inPlace;
  const Reduction op = reference_.reductionOf(world.rank());
  // An asynchronous call copies its lists, so these are overwritten before the wait.
  std::vector<std::size_t> parts = sent_.empty() ? parts_ : sent_[world.rank()];
  std::vector<std::size_t> received;
  for (const auto& row : sent_) received.push_back(row[world.rank()]);
  std::vector<Buffer> buffers;

  Request request;
#define WIGWAG_CALL(name, ...)                \
  if (scenario_.async) {                      \
    request = world.name##Async(__VA_ARGS__); \
  } else {                                    \
    world.name(__VA_ARGS__);                  \
  }                                           \
  break

  // In place, the forms with one buffer and with two are both used.
  const bool hasOneBuffer = inPlace && scenario_.seed % 3 != 0;
  switch (scenario_.call) {
    case Call::kAllreduce:
      if (hasOneBuffer) {
        WIGWAG_CALL(allreduce, in, op);
      }
      WIGWAG_CALL(allreduce, in, out, op);
    case Call::kAllreduceReplicas:
      buffers = cut(in, parts);
      WIGWAG_CALL(allreduceReplicas, buffers, op);
    case Call::kAllreduceBatch:
      buffers = cut(in, parts);
      WIGWAG_CALL(allreduceBatch, buffers, op);
    case Call::kReduce:
      if (hasOneBuffer) {
        WIGWAG_CALL(reduce, in, root, op);
      }
      WIGWAG_CALL(reduce, in, out, root, op);
    case Call::kReduceScatter:
      WIGWAG_CALL(reduceScatter, in, out, op);
    case Call::kReduceScatterv:
      WIGWAG_CALL(reduceScatterv, in, parts, out, op);
    case Call::kBroadcast:
      if (hasOneBuffer) {
        WIGWAG_CALL(broadcast, out, root);
      }
      WIGWAG_CALL(broadcast, in, out, root);
    case Call::kAllgather:
      if (hasOneBuffer) {
        WIGWAG_CALL(allgather, out);
      }
      WIGWAG_CALL(allgather, in, out);
    case Call::kAllgatherv:
      WIGWAG_CALL(allgatherv, in, out, parts);
    case Call::kGather:
      WIGWAG_CALL(gather, in, out, root);
    case Call::kGatherv:
      WIGWAG_CALL(gatherv, in, out, parts, root);
    case Call::kScatter:
      WIGWAG_CALL(scatter, in, out, root);
    case Call::kScatterv:
      WIGWAG_CALL(scatterv, in, parts, out, root);
    case Call::kAlltoall:
      WIGWAG_CALL(alltoall, in, out);
    case Call::kAlltoallv:
      WIGWAG_CALL(alltoallv, in, parts, out, received);
    case Call::kBarrier:
      WIGWAG_CALL(barrier);
  }
#undef WIGWAG_CALL

  std::ranges::fill(parts, 12345);
  std::ranges::fill(received, 12345);
  std::ranges::fill(buffers, Buffer());
  request.wait();
}

std::string Case::describe() const {
  constexpr std::array kNames = {
      "allreduce",      "allreduceReplicas", "allreduceBatch", "reduce",     "reduceScatter",
      "reduceScatterv", "broadcast",         "allgather",      "allgatherv", "gather",
      "gatherv",        "scatter",           "scatterv",       "alltoall",   "alltoallv",
      "barrier"};
  const Scenario& s = scenario_;
  return fmt::format("{}{} of {} {}{}, {}, root {}, {}{}, seed {}",
                     kNames.at(static_cast<std::size_t>(s.call)), s.async ? "Async" : "", s.count,
                     s.values == Values::kRough ? "rough " : "", nameOf(s.type), nameOf(s.op),
                     s.root, s.inPlace ? "in place" : "out of place",
                     s.misaligned ? ", misaligned" : "", s.seed);
}

std::string describe(const Options& options) {
  return fmt::format("algorithm {}, transport {}, memory limit {}{}",
                     detail::nameOf(options.algorithm), detail::nameOf(options.transport),
                     options.memoryLimit, options.reproducible ? ", reproducible" : "");
}

void checkScenarios(std::span<const Scenario> scenarios, int ranks,
                    std::span<const Placement> placements, const Options& options) {
  std::vector<Case> cases;
  cases.reserve(scenarios.size());
  for (const Scenario& scenario : scenarios) cases.emplace_back(scenario, ranks);
  for (const Placement placement : placements) {
    const auto checkAll = [&](Communicator& world) {
      SCOPED_TRACE(testing::PrintToString(placement) + ", " + describe(options));
      for (const Case& next : cases) next.check(world);
    };
    runRanks(ranks, placement, checkAll, options);
    if (testing::Test::HasFailure()) return;
  }
}

}  // namespace wigwag::test
