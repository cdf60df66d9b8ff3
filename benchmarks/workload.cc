#include "benchmarks/workload.h"

#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>
#include <utility>

namespace wigwag::bench {
namespace {

constexpr std::size_t kAlignment = 256;

bool hasEqualParts(Collective collective) {
  return collective == Collective::kAllgather || collective == Collective::kReduceScatter ||
         collective == Collective::kGather || collective == Collective::kScatter ||
         collective == Collective::kAlltoall;
}

std::size_t countOf(const Call& call, std::size_t bytes, int ranks) {
  if (bytes == 0 || call.collective == Collective::kBarrier) return 0;
  const std::size_t unit = hasEqualParts(call.collective) ? ranks : 1;
  return std::max<std::size_t>(1, bytes / sizeOf(call.type) / unit) * unit;
}

// Cuts `count` in the proportions 1 : 2 : ... : ranks.
std::vector<std::size_t> unevenParts(std::size_t count, std::size_t ranks) {
  const auto start = [&](std::size_t part) {
    return count * (part * (part + 1) / 2) / (ranks * (ranks + 1) / 2);
  };
  std::vector<std::size_t> parts(ranks);
  for (std::size_t part = 0; part < ranks; ++part) parts[part] = start(part + 1) - start(part);
  return parts;
}

std::size_t startOf(const std::vector<std::size_t>& parts, int rank) {
  return std::accumulate(parts.begin(), parts.begin() + rank, std::size_t{0});
}

}  // namespace

Workload::Workload(Call call, std::size_t bytes, int rank, int ranks)
    : call_(std::move(call)),
      rank_(rank),
      ranks_(ranks),
      count_(countOf(call_, bytes, ranks)),
      // Data that is only moved takes the values of a maximum, which span the widest range.
      pattern_(call_.type, reduces(call_.collective) ? call_.op : ReduceOp::kMax, ranks) {
  const std::size_t size = sizeOf(call_.type);
  switch (call_.collective) {
    case Collective::kAllgather:
    case Collective::kAllgatherv:
    case Collective::kGather:
      inputOffset_ = describeGather() * size;
      break;
    case Collective::kReduceScatter:
    case Collective::kScatter:
      outputOffset_ = describeScatter() * size;
      break;
    case Collective::kAlltoall:
    case Collective::kAlltoallv:
      describeAlltoall();
      break;
    default:
      describeWhole();
  }
  for (const Piece& piece : pieces_) call_.outputCount += piece.count;
  if (!call_.inPlace) {
    inputOffset_ = 0;
    outputOffset_ = (call_.inputCount * size + kAlignment - 1) / kAlignment * kAlignment;
  }
  blockBytes_ =
      std::max(inputOffset_ + call_.inputCount * size, outputOffset_ + call_.outputCount * size);
}

void Workload::describeWhole() {
  const bool isRoot = rank_ == call_.root;
  call_.inputCount = count_;
  if (call_.collective == Collective::kBroadcast) {
    if (!isRoot) call_.inputCount = 0;
    pieces_.push_back({call_.root, 0, count_});
  } else if (call_.collective == Collective::kSendrecv) {
    call_.inPlace = false;
    pieces_.push_back({(rank_ + ranks_ - 1) % ranks_, 0, count_});
  } else if (call_.collective == Collective::kAllreduce || isRoot) {
    pieces_.push_back({Pattern::kReduced, 0, count_});
  }
}

std::size_t Workload::describeGather() {
  std::vector<std::size_t> parts(ranks_, count_ / ranks_);
  if (call_.collective == Collective::kAllgatherv) {
    parts = call_.outputCounts = unevenParts(count_, ranks_);
  }
  call_.inputCount = parts[rank_];
  if (call_.collective == Collective::kGather && rank_ != call_.root) return 0;
  for (int source = 0; source < ranks_; ++source) pieces_.push_back({source, 0, parts[source]});
  return startOf(parts, rank_);
}

std::size_t Workload::describeScatter() {
  const bool isReduced = call_.collective == Collective::kReduceScatter;
  const std::size_t part = count_ / ranks_;
  pieces_.push_back({isReduced ? Pattern::kReduced : call_.root, rank_ * part, part});
  if (!isReduced && rank_ != call_.root) return 0;
  call_.inputCount = count_;
  return rank_ * part;
}

void Workload::describeAlltoall() {
  const bool isUneven = call_.collective == Collective::kAlltoallv;
  const auto parts =
      isUneven ? unevenParts(count_, ranks_) : std::vector<std::size_t>(ranks_, count_ / ranks_);
  call_.inPlace = false;
  call_.inputCount = count_;
  // Each rank keeps the first part, sends the second to the next rank, and so on round the ring.
  for (int source = 0; source < ranks_; ++source) {
    auto sent = parts;
    std::rotate(sent.begin(), sent.end() - source, sent.end());
    pieces_.push_back({source, startOf(sent, rank_), sent[rank_]});
    if (isUneven) call_.outputCounts.push_back(sent[rank_]);
    if (isUneven && source == rank_) call_.inputCounts = sent;
  }
}

double Workload::busFactor() const {
  const double others = (ranks_ - 1.0) / ranks_;
  switch (call_.collective) {
    case Collective::kAllreduce:
      return 2 * others;
    case Collective::kBroadcast:
    case Collective::kReduce:
    case Collective::kSendrecv:
      return 1;
    default:
      return others;
  }
}

std::size_t Workload::safeRepeats() const {
  return call_.inPlace ? pattern_.safeRepeats() : std::numeric_limits<std::size_t>::max();
}

void Workload::writeInput(std::byte* block, std::size_t variant) {
  pattern_.write(block + inputOffset_, call_.inputCount, rank_, variant);
}

void Workload::poisonOutput(std::byte* block) const {
  // All ones is NaN, or an integer beyond the pattern's range, or no valid bool.
  std::memset(block + outputOffset_, 0xff, call_.outputCount * sizeOf(call_.type));
}

std::size_t Workload::countWrong(const std::byte* block, std::size_t variant) {
  std::size_t wrong = 0;
  const std::byte* output = block + outputOffset_;
  for (const Piece& piece : pieces_) {
    wrong += pattern_.countWrong(output, piece.count, piece.source, piece.position + variant);
    output += piece.count * sizeOf(call_.type);
  }
  if (!call_.inPlace) {
    wrong += pattern_.countWrong(block + inputOffset_, call_.inputCount, rank_, variant);
  }
  return wrong;
}

}  // namespace wigwag::bench
