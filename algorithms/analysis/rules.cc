#include "algorithms/analysis/rules.h"

#include <fmt/core.h>

namespace wigwag::detail {
namespace {

bool hasRightChunks(const BufferRules& rules, int chunks) {
  switch (rules.collective) {
    case Collective::kAllreduce:
    case Collective::kReduce:
    case Collective::kBroadcast:
      return chunks >= 1;
    case Collective::kBarrier:
      return chunks == 1;
    default:
      return chunks == rules.size;
  }
}

class FormChecker {
 public:
  FormChecker(const BufferRules& rules, int rank, const Schedule& schedule)
      : rules_(rules), rank_(rank), schedule_(schedule) {}

  void require(bool holds, const char* fault) const {
    if (!holds) {
      throw ScheduleFault(rank_, round_, fault);
    }
  }

  void check(const Step& step) {
    checkOrder(step);
    if (isTransfer(step.kind)) {
      require(step.peer >= 0 && step.peer < rules_.size && step.peer != rank_,
              "the peer is not another rank");
    }
    if (step.kind == StepKind::kReceiveReduce || step.kind == StepKind::kReduce) {
      require(reduces(rules_.collective), "reduces in a collective that has no reduction");
    } else {
      require(!step.finishes, "`finishes` on a step that does not reduce");
    }

    if (step.kind == StepKind::kReduce) {
      require(step.firstOperand >= 0 && step.operandCount >= 1 &&
                  step.firstOperand + step.operandCount <= std::ssize(schedule_.operands),
              "the operands are out of range");
      for (const Place operand : schedule_.operandsOf(step)) {
        check(operand);
      }
    } else if (step.kind != StepKind::kReceive) {
      check(step.source);
    }
    if (step.kind != StepKind::kSend) {
      require(step.target.space != Space::kInput, "writes the input");
      check(step.target);
    }
  }

 private:
  void checkOrder(const Step& step) {
    require(step.round >= round_, "the steps are not sorted by round");
    transfersBegan_ = transfersBegan_ && step.round == round_;
    round_ = step.round;
    require(round_ < schedule_.rounds, "a step lies beyond the last round");
    require(isTransfer(step.kind) || !transfersBegan_, "a local step is listed after a transfer");
    transfersBegan_ = isTransfer(step.kind);
  }

  void check(Place place) const {
    require(place.chunk >= 0 && place.chunk < schedule_.chunks, "the chunk is out of range");
    switch (place.space) {
      case Space::kInput:
        require(rules_.hasInput(rank_, place.chunk), "touches an input that it does not have");
        break;
      case Space::kOutput:
        require(rules_.hasOutput(rank_, place.chunk), "touches an output that it does not have");
        break;
      case Space::kScratch:
        require(place.slot >= 0 && place.slot < schedule_.scratchSlots, "the slot is out of range");
        break;
    }
  }

  const BufferRules& rules_;
  int rank_;
  const Schedule& schedule_;
  int round_ = 0;
  bool transfersBegan_ = false;
};

}  // namespace

ScheduleFault::ScheduleFault(int rank, int round, std::string_view what)
    : std::runtime_error(fmt::format("rank {}, round {}: {}", rank, round, what)) {}

void checkForm(const BufferRules& rules, int rank, const Schedule& schedule,
               const Schedule& model) {
  FormChecker checker(rules, rank, schedule);
  checker.require(schedule.chunks == model.chunks && schedule.rounds == model.rounds &&
                      schedule.scratchSlots == model.scratchSlots,
                  "the ranks disagree on chunks, rounds or slots");
  checker.require(schedule.rounds >= 0 && schedule.scratchSlots >= 0, "a count is negative");
  checker.require(hasRightChunks(rules, schedule.chunks), "the wrong number of chunks");
  checker.require(rules.collective != Collective::kAlltoallv || schedule.scratchSlots == 0,
                  "an alltoallv uses scratch");
  for (const Step& step : schedule.steps) {
    checker.check(step);
  }
}

}  // namespace wigwag::detail
