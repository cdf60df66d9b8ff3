#include "algorithms/analysis/checks.h"

namespace wigwag::detail::analysis {
namespace {

using schedule::Place;
using schedule::Schedule;
using schedule::Space;
using schedule::Step;
using schedule::StepKind;

constexpr bool isTransfer(StepKind kind) {
  return kind != StepKind::kCopy && kind != StepKind::kReduce;
}

class FormChecker {
 public:
  FormChecker(const BufferRules& rules, int rank, const Schedule& schedule)
      : rules_(rules), rank_(rank), schedule_(schedule) {}

  // `model` is another rank's schedule, with which this one must agree.
  void checkAgainst(const Schedule& model) {
    require(schedule_.chunks == model.chunks && schedule_.rounds == model.rounds &&
                schedule_.scratchSlots == model.scratchSlots && schedule_.wide == model.wide,
            "the ranks disagree on chunks, rounds or slots");
    require(schedule_.rounds >= 0 && schedule_.scratchSlots >= 0, "a count is negative");
    require(rules_.allowsChunks(schedule_.chunks), "the wrong number of chunks");
    require(!rules_.traits.hasOwnCounts || schedule_.scratchSlots == 0,
            "an alltoallv uses scratch");
    for (const Step& step : schedule_.steps) check(step);
  }

 private:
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
        checkSource(step, operand);
      }
    } else if (step.kind != StepKind::kReceive) {
      checkSource(step, step.source);
    }
    if (step.kind == StepKind::kSend || step.kind == StepKind::kReceive) {
      require(step.wide == (step.kind == StepKind::kSend ? step.source : step.target).wide,
              "a transfer and its place differ in width");
    }
    require(step.kind != StepKind::kCopy || step.target.wide || !step.source.wide, "a copy rounds");
    if (step.kind != StepKind::kSend) {
      require(step.target.space != Space::kInput, "writes the input");
      check(step.target);
    }
  }

  void checkOrder(const Step& step) {
    require(step.round >= round_, "the steps are not sorted by round");
    transfersBegan_ = transfersBegan_ && step.round == round_;
    round_ = step.round;
    require(round_ < schedule_.rounds, "a step lies beyond the last round");
    require(isTransfer(step.kind) || !transfersBegan_, "a local step is listed after a transfer");
    transfersBegan_ = isTransfer(step.kind);
  }

  void checkSource(const Step& step, Place source) const {
    check(source);
    const Place target = step.target;
    require(source.space != Space::kScratch || target.space != Space::kScratch ||
                source.slot != target.slot || source.wide == target.wide,
            "changes a width within one slot");
  }

  void check(Place place) const {
    require(!place.wide || (place.space == Space::kScratch && schedule_.wide),
            "a wide value has no room");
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

void checkForm(std::span<const Schedule> schedules, const BufferRules& rules) {
  for (int rank = 0; rank < rules.size; ++rank) {
    FormChecker(rules, rank, schedules[rank]).checkAgainst(schedules.front());
  }
}

}  // namespace wigwag::detail::analysis
