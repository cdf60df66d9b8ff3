#include "algorithms/analysis/verifier.h"

#include <fmt/core.h>

#include <algorithm>
#include <cstdint>

#include "algorithms/analysis/rules.h"
#include "core/hash.h"

// The schedules run round by round on symbols. Each rank's contribution to a chunk is a 64-bit
// fingerprint and a reduction adds them, so a result that lacks one, or has one twice, has the
// wrong sum (but for odds of 2^-64). A second hash follows the shape of the expression, which
// decides the rounding. Every send meets its receive within the round, so nothing can deadlock.
//
// One run serves in place and out of place. An input chunk and its output chunk are separate
// memory, except that the input may not be read once the output has changed, nor while it is
// changing.
namespace wigwag::detail {
namespace {

struct Symbol {
  std::uint64_t sum = 0;
  std::uint64_t shape = 0;
  int length = -1;  // equal for chunks that are sure to be equally long; -1 if never written

  void combine(const Symbol& next) {
    sum += next.sum;
    shape = mix(mix(shape, 1), next.shape);  // a single mix treats its two arguments alike
  }

  // Ends one reduction, so that (a op b) op c differs from a op b op c, which rounds once.
  void roundOff() { shape = mix(shape, 0); }
};

struct Cell {
  Symbol symbol;
  int readIn = -1;  // the latest rounds in which a transfer read it, and wrote it
  int writtenIn = -1;
};

struct Parcel {
  int from;
  Symbol symbol;
};

class SymbolicRun {
 public:
  SymbolicRun(std::span<const Schedule> schedules, const BufferRules& rules)
      : schedules_(schedules),
        rules_(rules),
        chunks_(schedules.front().chunks),
        cellsPerRank_(chunks_ + schedules.front().scratchSlots),
        cells_(schedules.size() * cellsPerRank_),
        nextStep_(schedules.size()),
        inboxes_(schedules.size()),
        nextParcel_(schedules.size()) {
    if (reduces(rules.collective)) {
      for (int chunk = 0; chunk < chunks_; ++chunk) {
        Symbol total = inputOf(0, chunk);
        for (int rank = 1; rank < rules.size; ++rank) {
          total.combine(inputOf(rank, chunk));
        }
        if (rules.size > 1) {
          total.roundOff();
        }
        totals_.push_back(total);
      }
    }
    if (isBarrier()) {
      heardOf_.resize(schedules.size() * wordsPerRank());
      for (int rank = 0; rank < rules.size; ++rank) {
        heardOf_[rank * wordsPerRank() + rank / 64] = std::uint64_t{1} << (rank % 64);
      }
    }
  }

  void run() {
    for (round_ = 0; round_ < schedules_.front().rounds; ++round_) {
      heardOfBefore_ = heardOf_;
      for (rank_ = 0; rank_ < rules_.size; ++rank_) {
        workAndSend();
      }
      for (rank_ = 0; rank_ < rules_.size; ++rank_) {
        receive();
      }
    }
  }

  void checkResults(bool inRankOrder) {
    for (rank_ = 0; rank_ < rules_.size; ++rank_) {
      if (isBarrier()) {
        checkHeardOfAll();
        continue;
      }
      for (int chunk = 0; chunk < chunks_; ++chunk) {
        if (rules_.hasOutput(rank_, chunk)) {
          checkResult(chunk, inRankOrder);
        }
      }
    }
  }

 private:
  [[noreturn]] void fail(std::string_view what) const { throw ScheduleFault(rank_, round_, what); }

  void require(bool holds, const char* fault) const {
    if (!holds) {
      fail(fault);
    }
  }

  bool isBarrier() const { return rules_.collective == Collective::kBarrier; }
  std::size_t wordsPerRank() const { return (schedules_.size() + 63) / 64; }

  int lengthOf(int rank, Place place) const {
    if (rules_.collective == Collective::kAlltoallv) {
      return place.space == Space::kInput ? rank * chunks_ + place.chunk
                                          : place.chunk * chunks_ + rank;
    }
    return rules_.collective == Collective::kAlltoall ? 0 : place.chunk;
  }

  Symbol inputOf(int rank, int chunk) const {
    const std::uint64_t fingerprint = mix(mix(mix(1, rank), chunk), 0);
    return {fingerprint, fingerprint, lengthOf(rank, {Space::kInput, chunk})};
  }

  Symbol expectedOutput(int chunk) const {
    if (reduces(rules_.collective)) {
      return totals_[chunk];
    }
    if (rules_.isAlltoall()) {
      return inputOf(chunk, rank_);
    }
    const bool fromRoot =
        rules_.collective == Collective::kBroadcast || rules_.collective == Collective::kScatter;
    return inputOf(fromRoot ? rules_.root : chunk, chunk);
  }

  // An input chunk has the cell of the output chunk that it may be.
  Cell& cellOf(int rank, Place place) {
    const int index = place.space == Space::kScratch ? chunks_ + place.slot : place.chunk;
    return cells_[rank * cellsPerRank_ + index];
  }

  Symbol read(Place place, bool byTransfer) {
    Cell& cell = cellOf(rank_, place);
    if (place.space == Space::kInput && rules_.isAlltoall()) {
      return inputOf(rank_, place.chunk);
    }
    if (byTransfer) {
      require(cell.writtenIn != round_, "a transfer reads what another one writes");
      cell.readIn = round_;
    }
    if (place.space == Space::kInput) {
      const Symbol input = inputOf(rank_, place.chunk);
      require(cell.symbol.length < 0 || cell.symbol.shape == input.shape,
              "reads an input that is already overwritten if the call is in place");
      return input;
    }
    require(cell.symbol.length >= 0, "reads what was never written");
    require(cell.symbol.length == lengthOf(rank_, place), "reads a chunk at another's length");
    return cell.symbol;
  }

  void write(Place place, const Symbol& symbol) {
    require(symbol.length == lengthOf(rank_, place), "the chunks may differ in length");
    cellOf(rank_, place).symbol = symbol;
  }

  void addTo(Symbol& result, const Symbol& next) const {
    require(result.length == next.length, "the chunks may differ in length");
    result.combine(next);
  }

  void writeReduction(const Step& step, Symbol result) {
    result.roundOff();
    write(step.target, result);
    const bool complete = result.sum == totals_[step.target.chunk].sum;
    require(complete || !step.finishes, "`finishes` on a result that is not the full reduction");
    require(!complete || step.finishes, "`finishes` is missing from a full reduction");
  }

  std::span<const Step> stepsOfRound() const {
    const std::span<const Step> rest = std::span(schedules_[rank_].steps).subspan(nextStep_[rank_]);
    return {rest.begin(), std::find_if(rest.begin(), rest.end(),
                                       [&](const Step& step) { return step.round != round_; })};
  }

  void workAndSend() {
    for (const Step& step : stepsOfRound()) {
      if (step.kind == StepKind::kSend) {
        inboxes_[step.peer].push_back({rank_, isBarrier() ? Symbol() : read(step.source, true)});
      } else if (step.kind == StepKind::kCopy && !isBarrier()) {
        write(step.target, read(step.source, false));
      } else if (step.kind == StepKind::kReduce) {
        const std::span<const Place> operands = schedules_[rank_].operandsOf(step);
        Symbol result = read(operands.front(), false);
        for (const Place operand : operands.subspan(1)) {
          addTo(result, read(operand, false));
        }
        writeReduction(step, result);
      }
    }
  }

  // The inbox is sorted by sender, and keeps each sender's order.
  void receive() {
    std::vector<Parcel>& inbox = inboxes_[rank_];
    for (std::size_t index = inbox.size(); index-- > 0;) {
      nextParcel_[inbox[index].from] = index;
    }
    const std::span<const Step> steps = stepsOfRound();
    for (const Step& step : steps) {
      if (step.kind == StepKind::kReceive || step.kind == StepKind::kReceiveReduce) {
        const std::size_t index = nextParcel_[step.peer]++;
        if (index >= inbox.size() || inbox[index].from != step.peer) {
          fail(fmt::format("a receive from rank {} has no send", step.peer));
        }
        inbox[index].from = -1;
        deliver(step, inbox[index].symbol);
      }
    }
    for (const Parcel& parcel : inbox) {
      if (parcel.from >= 0) {
        fail(fmt::format("a send from rank {} has no receive", parcel.from));
      }
    }
    inbox.clear();
    nextStep_[rank_] += steps.size();
  }

  void deliver(const Step& step, const Symbol& received) {
    if (isBarrier()) {
      for (std::size_t word = 0; word < wordsPerRank(); ++word) {
        heardOf_[rank_ * wordsPerRank() + word] |=
            heardOfBefore_[step.peer * wordsPerRank() + word];
      }
      return;
    }
    Cell& target = cellOf(rank_, step.target);
    require(target.readIn != round_, "a transfer writes what another one reads");
    require(target.writtenIn != round_, "two transfers write the same place");
    if (step.kind == StepKind::kReceive) {
      write(step.target, received);
    } else {
      Symbol result = read(step.source, true);
      addTo(result, received);
      writeReduction(step, result);
    }
    target.writtenIn = round_;
  }

  void checkResult(int chunk, bool inRankOrder) {
    const Place place{Space::kOutput, chunk};
    const Symbol& result = cellOf(rank_, place).symbol;
    const Symbol expected = expectedOutput(chunk);
    const char* fault = nullptr;
    if (result.length < 0) {
      fault = "is never written";
    } else if (result.sum != expected.sum) {
      fault = "does not hold each contribution exactly once";
    } else if (inRankOrder && result.shape != expected.shape) {
      fault = "is not one reduction in rank order";
    } else if (rules_.collective == Collective::kAllreduce &&
               result.shape != cellOf(0, place).symbol.shape) {
      fault = "may differ from rank 0's in its bits";
    }
    if (fault != nullptr) {
      fail(fmt::format("output chunk {} {}", chunk, fault));
    }
  }

  void checkHeardOfAll() const {
    for (int other = 0; other < rules_.size; ++other) {
      if ((heardOf_[rank_ * wordsPerRank() + other / 64] >> (other % 64) & 1) == 0) {
        fail(fmt::format("may leave the barrier before rank {} has entered it", other));
      }
    }
  }

  std::span<const Schedule> schedules_;
  BufferRules rules_;
  int chunks_;
  std::size_t cellsPerRank_;
  std::vector<Cell> cells_;     // for each rank, its output and then its scratch
  std::vector<Symbol> totals_;  // for each chunk, the reduction in rank order
  std::vector<std::size_t> nextStep_;
  std::vector<std::vector<Parcel>> inboxes_;
  std::vector<std::size_t> nextParcel_;  // by sender, in the inbox at hand

  // A barrier carries no data, only news: a bit for each rank that is known to have entered.
  std::vector<std::uint64_t> heardOf_;
  std::vector<std::uint64_t> heardOfBefore_;

  int rank_ = 0;
  int round_ = 0;
};

}  // namespace

std::vector<Schedule> buildAllSchedules(const Topology& topology, Collective collective,
                                        Recipe recipe, int root) {
  std::vector<Schedule> schedules;
  schedules.reserve(topology.hostOf.size());
  for (int rank = 0; rank < topology.size(); ++rank) {
    schedules.push_back(buildSchedule(topology, collective, recipe, rank, root));
  }
  return schedules;
}

std::optional<std::string> findFault(std::span<const Schedule> schedules, Collective collective,
                                     int root, bool inRankOrder) {
  const BufferRules rules{collective, static_cast<int>(schedules.size()), root};
  if (root < 0 || root >= rules.size) {
    return fmt::format("there is no rank {} among {} ranks", root, rules.size);
  }
  try {
    for (int rank = 0; rank < rules.size; ++rank) {
      checkForm(rules, rank, schedules[rank], schedules.front());
    }
    SymbolicRun run(schedules, rules);
    run.run();
    run.checkResults(inRankOrder);
  } catch (const ScheduleFault& fault) {
    return fault.what();
  }
  return std::nullopt;
}

}  // namespace wigwag::detail
