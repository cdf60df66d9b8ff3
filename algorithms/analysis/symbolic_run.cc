#include <fmt/core.h>

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <vector>

#include "algorithms/analysis/checks.h"
#include "core/hash.h"

namespace wigwag::detail::analysis {
namespace {

using schedule::Place;
using schedule::Schedule;
using schedule::Space;
using schedule::Step;
using schedule::StepKind;

struct Symbol {
  std::uint64_t sum = 0;
  std::uint64_t shape = 0;
  int length = -1;    // equal for chunks that are sure to be equally long; -1 if never written
  int roundings = 0;  // the most that any contribution has been through
  bool wide = false;

  void combine(const Symbol& next) {
    sum += next.sum;
    roundings = std::max(roundings, next.roundings);
    shape = mix(mix(shape, 1), next.shape);  // a single mix treats its two arguments alike
  }

  // Ends one reduction, so that (a op b) op c differs from a op b op c, which rounds once.
  void endReduction(bool staysWide = false) {
    shape = mix(shape, staysWide ? 2 : 0);
    roundings += staysWide ? 0 : 1;
  }
};

struct Cell {
  Symbol symbol;
  int readIn = -1;  // the latest rounds in which a transfer read it, and wrote it
  int writtenIn = -1;
};

struct SentSymbol {
  int from;
  Symbol symbol;
};

// The schedules run round by round on symbols. Each rank's contribution to a chunk is a 64-bit
// fingerprint and a reduction adds them, so a result that lacks one, or has one twice, has the
// wrong sum (but for odds of 2^-64). A second hash follows the shape of the expression, which
// decides the rounding. Every send meets its receive within the round, so nothing can deadlock.
//
// One run serves in place and out of place. An input chunk and its output chunk are separate
// memory, except that the input may not be read once the output has changed, nor while it is
// changing.
class SymbolicRun {
 public:
  SymbolicRun(std::span<const Schedule> schedules, const BufferRules& rules)
      : schedules_(schedules),
        rules_(rules),
        chunks_(schedules.front().chunks),
        cellsPerRank_(chunks_ + schedules.front().scratchSlots),
        cells_(schedules.size() * cellsPerRank_),
        nextStep_(schedules.size()),
        pending_(schedules.size()),
        nextMessage_(schedules.size()) {
    if (reduces(rules.collective)) {
      for (int chunk = 0; chunk < chunks_; ++chunk) {
        Symbol total = inputOf(0, chunk);
        for (int rank = 1; rank < rules.size; ++rank) {
          total.combine(inputOf(rank, chunk));
        }
        if (rules.size > 1) {
          total.endReduction();
        }
        totals_.push_back(total);
      }
    }
    if (isBarrier()) {
      entered_.resize(schedules.size() * wordsPerRank());
      for (int rank = 0; rank < rules.size; ++rank) {
        entered_[rank * wordsPerRank() + rank / 64] = std::uint64_t{1} << (rank % 64);
      }
    }
  }

  void run() {
    for (round_ = 0; round_ < schedules_.front().rounds; ++round_) {
      enteredBefore_ = entered_;
      for (rank_ = 0; rank_ < rules_.size; ++rank_) {
        workAndSend();
      }
      for (rank_ = 0; rank_ < rules_.size; ++rank_) {
        receive();
      }
    }
  }

  void checkResults(bool inRankOrder, int mostRoundings) {
    for (rank_ = 0; rank_ < rules_.size; ++rank_) {
      if (isBarrier()) {
        checkAllEntered();
        continue;
      }
      for (int chunk = 0; chunk < chunks_; ++chunk) {
        if (rules_.hasOutput(rank_, chunk)) {
          checkResult(chunk, inRankOrder, mostRoundings);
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

  bool isBarrier() const { return !rules_.traits.movesData(); }
  std::size_t wordsPerRank() const { return (schedules_.size() + 63) / 64; }

  int lengthOf(int rank, Place place) const {
    if (rules_.traits.hasOwnCounts) {
      return place.space == Space::kInput ? rank * chunks_ + place.chunk
                                          : place.chunk * chunks_ + rank;
    }
    return rules_.traits.exchanges() ? 0 : place.chunk;
  }

  Symbol inputOf(int rank, int chunk) const {
    const std::uint64_t fingerprint = mix(mix(mix(1, rank), chunk), 0);
    return {fingerprint, fingerprint, lengthOf(rank, {Space::kInput, chunk})};
  }

  // The definition of each collective.
  Symbol expectedOutput(int chunk) const {
    switch (rules_.collective) {
      case Collective::kAllreduce:
      case Collective::kReduce:
      case Collective::kReduceScatter:
        return totals_[chunk];
      case Collective::kBroadcast:
      case Collective::kScatter:
        return inputOf(rules_.root, chunk);
      case Collective::kAllgather:
      case Collective::kGather:
        return inputOf(chunk, chunk);
      case Collective::kAlltoall:
      case Collective::kAlltoallv:
        return inputOf(chunk, rank_);
      case Collective::kBarrier:
        break;
    }
    return {};
  }

  // An input chunk has the cell of the output chunk that it may be.
  Cell& cellOf(int rank, Place place) {
    const int index = place.space == Space::kScratch ? chunks_ + place.slot : place.chunk;
    return cells_[rank * cellsPerRank_ + index];
  }

  Symbol read(Place place, bool byTransfer) {
    Cell& cell = cellOf(rank_, place);
    if (place.space == Space::kInput && rules_.traits.exchanges()) {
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
    require(cell.symbol.wide == place.wide, "reads a chunk at another width");
    return cell.symbol;
  }

  void write(Place place, const Symbol& symbol) {
    require(symbol.length == lengthOf(rank_, place), "the chunks may differ in length");
    (cellOf(rank_, place).symbol = symbol).wide = place.wide;
  }

  void addTo(Symbol& result, const Symbol& next) const {
    require(result.length == next.length, "the chunks may differ in length");
    result.combine(next);
  }

  void writeReduction(const Step& step, Symbol result) {
    result.endReduction(step.target.wide);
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
        pending_[step.peer].push_back({rank_, isBarrier() ? Symbol() : read(step.source, true)});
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

  // A rank's pending messages are sorted by sender, and keep each sender's order.
  void receive() {
    std::vector<SentSymbol>& pending = pending_[rank_];
    for (std::size_t index = pending.size(); index-- > 0;) {
      nextMessage_[pending[index].from] = index;
    }
    const std::span<const Step> steps = stepsOfRound();
    for (const Step& step : steps) {
      if (step.kind == StepKind::kReceive || step.kind == StepKind::kReceiveReduce) {
        const std::size_t index = nextMessage_[step.peer]++;
        if (index >= pending.size() || pending[index].from != step.peer) {
          fail(fmt::format("a receive from rank {} has no send", step.peer));
        }
        pending[index].from = -1;
        deliver(step, pending[index].symbol);
      }
    }
    for (const SentSymbol& message : pending) {
      if (message.from >= 0) {
        fail(fmt::format("a send from rank {} has no receive", message.from));
      }
    }
    pending.clear();
    nextStep_[rank_] += steps.size();
  }

  void deliver(const Step& step, const Symbol& received) {
    if (isBarrier()) {
      for (std::size_t word = 0; word < wordsPerRank(); ++word) {
        entered_[rank_ * wordsPerRank() + word] |=
            enteredBefore_[step.peer * wordsPerRank() + word];
      }
      return;
    }
    Cell& target = cellOf(rank_, step.target);
    require(target.readIn != round_, "a transfer writes what another one reads");
    require(target.writtenIn != round_, "two transfers write the same place");
    require(received.wide == step.wide, "the ends of a transfer differ in width");
    if (step.kind == StepKind::kReceive) {
      write(step.target, received);
    } else {
      Symbol result = read(step.source, true);
      addTo(result, received);
      writeReduction(step, result);
    }
    target.writtenIn = round_;
  }

  void checkResult(int chunk, bool inRankOrder, int mostRoundings) {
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
    } else if (result.roundings > mostRoundings) {
      fault = "is rounded too often";
    } else if (rules_.traits.output == BufferShape::kWhole &&
               result.shape != cellOf(0, place).symbol.shape) {
      fault = "may differ from rank 0's in its bits";
    }
    if (fault != nullptr) {
      fail(fmt::format("output chunk {} {}", chunk, fault));
    }
  }

  void checkAllEntered() const {
    for (int other = 0; other < rules_.size; ++other) {
      if ((entered_[rank_ * wordsPerRank() + other / 64] >> (other % 64) & 1) == 0) {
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
  std::vector<std::vector<SentSymbol>> pending_;
  std::vector<std::size_t> nextMessage_;  // by sender, among the messages of `rank_`

  // A barrier carries no data. Each rank has a bit for each rank that it knows to have entered.
  std::vector<std::uint64_t> entered_;
  std::vector<std::uint64_t> enteredBefore_;

  int rank_ = 0;
  int round_ = 0;
};

}  // namespace

void checkResults(std::span<const Schedule> schedules, const BufferRules& rules, bool inRankOrder,
                  int mostRoundings) {
  SymbolicRun run(schedules, rules);
  run.run();
  run.checkResults(inRankOrder, mostRoundings);
}

}  // namespace wigwag::detail::analysis
