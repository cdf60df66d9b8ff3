#include "algorithms/schedule/schedule_builder.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <utility>

namespace wigwag::detail::schedule {
namespace {

template <typename Visitor>
void forEachScratchPlace(Schedule& schedule, Step& step, Visitor visit) {
  const auto visitScratch = [&](Place& place) {
    if (place.space == Space::kScratch) {
      visit(place);
    }
  };
  visitScratch(step.target);  // first, so that it takes the slot of no source of another width
  visitScratch(step.source);
  for (int operand = 0; operand < step.operandCount; ++operand) {
    visitScratch(schedule.operands[step.firstOperand + operand]);
  }
}

// Register allocation by linear scan: a slot is free again after the last use of its value, or, if
// that is a transfer, once the round is over. Returns the number of slots.
int allocateSlots(Schedule& schedule, int values) {
  std::vector<int> usesLeft(values);
  for (Step& step : schedule.steps) {
    forEachScratchPlace(schedule, step, [&](Place& place) { ++usesLeft[place.slot]; });
  }

  std::vector<int> slotOf(values, -1);
  std::vector<int> free;
  std::vector<int> freeNextRound;
  int slots = 0;
  int round = 0;
  for (Step& step : schedule.steps) {
    if (std::exchange(round, step.round) != step.round) {
      free.insert(free.end(), freeNextRound.begin(), freeNextRound.end());
      freeNextRound.clear();
    }
    forEachScratchPlace(schedule, step, [&](Place& place) {
      const int value = place.slot;
      if (slotOf[value] < 0) {
        if (free.empty()) {
          free.push_back(slots++);
        }
        slotOf[value] = free.back();
        free.pop_back();
      }
      place.slot = slotOf[value];
      if (--usesLeft[value] == 0) {
        (step.kind == StepKind::kReduce ? free : freeNextRound).push_back(place.slot);
      }
    });
  }
  return slots;
}

}  // namespace

ScheduleBuilder::ScheduleBuilder(Collective collective, int chunks, int rank, int root, bool wide)
    : traits_(traitsOf(collective)), rank_(rank), root_(root), chunks_(chunks) {
  schedule_.chunks = chunks;
  schedule_.wide = wide;
  for (int chunk = 0; chunk < chunks; ++chunk) {
    chunks_[chunk].latest = {Space::kInput, traits_.exchanges() ? (rank + chunk) % chunks : chunk};
  }
}

void ScheduleBuilder::send(int peer, Chunks chunks) {
  for (const int chunk : chunks) {
    if (const Place latest = chunks_[chunk].latest; carriesWide() && !latest.wide) {
      write(chunk, {.kind = StepKind::kCopy, .target = newScratch(chunk, true), .source = latest});
    }
    schedule_.steps.push_back({.kind = StepKind::kSend,
                               .wide = carriesWide(),
                               .round = round_,
                               .peer = peer,
                               .target = {},
                               .source = chunks_[chunk].latest});
  }
}

void ScheduleBuilder::receive(int peer, Chunks chunks) {
  for (const int chunk : chunks) {
    write(chunk,
          {.kind = StepKind::kReceive, .peer = peer, .target = targetFor(chunk), .source = {}});
  }
}

void ScheduleBuilder::receiveReduce(int peer, Chunks chunks) {
  if (!traits_.movesData()) return receive(peer, chunks);
  for (const int chunk : chunks) {
    write(chunk, {.kind = StepKind::kReceiveReduce,
                  .wide = carriesWide(),
                  .peer = peer,
                  .target = targetFor(chunk, schedule_.wide),
                  .source = chunks_[chunk].latest});
  }
}

void ScheduleBuilder::receiveInTransit(int peer, Chunks chunks) {
  for (const int chunk : chunks) {
    write(chunk,
          {.kind = StepKind::kReceive, .peer = peer, .target = newScratch(chunk), .source = {}});
  }
}

void ScheduleBuilder::receiveOperand(int peer, Chunks chunks) {
  if (!traits_.movesData()) return receive(peer, chunks);
  for (const int chunk : chunks) {
    waitingOperands_.push_back(newScratch(chunk, carriesWide()));
    schedule_.steps.push_back({.kind = StepKind::kReceive,
                               .wide = carriesWide(),
                               .round = round_,
                               .peer = peer,
                               .target = waitingOperands_.back(),
                               .source = {}});
  }
}

void ScheduleBuilder::reduce(Chunks chunks, int position) {
  if (waitingOperands_.empty()) {
    return;
  }
  // Each peer sent the same chunks, so those of one chunk lie `chunks.size()` apart.
  std::vector<Place>& operands = schedule_.operands;
  for (std::size_t index = 0; index < chunks.size(); ++index) {
    const int chunk = chunks[index];
    const int first = static_cast<int>(operands.size());
    for (std::size_t next = index; next < waitingOperands_.size(); next += chunks.size()) {
      operands.push_back(waitingOperands_[next]);
    }
    operands.insert(operands.begin() + first + position, chunks_[chunk].latest);
    const bool replacesOperand = !schedule_.wide && !hasOutput(chunk);
    write(chunk,
          {.kind = StepKind::kReduce,
           .target = replacesOperand ? waitingOperands_[index] : targetFor(chunk, schedule_.wide),
           .source = {},
           .firstOperand = first,
           .operandCount = static_cast<int>(operands.size()) - first});
  }
  waitingOperands_.clear();
}

void ScheduleBuilder::roundOff(Chunks chunks) {
  wideFrom_ = kNever;
  for (const int chunk : chunks) {
    if (ChunkState& state = chunks_[chunk]; state.latest.wide) {
      state.latest = schedule_.steps[state.writer].target = targetFor(chunk);
    }
  }
}

void ScheduleBuilder::markFinished(Chunks chunks) {
  roundOff(chunks);
  for (const int chunk : chunks) {
    if (chunks_[chunk].writer >= 0) {
      Step& step = schedule_.steps[chunks_[chunk].writer];
      step.finishes = step.kind != StepKind::kReceive;
    }
  }
}

void ScheduleBuilder::skipToRound(int round) {
  if (round < round_) {
    throw Error(fmt::format("a schedule for {} takes {} rounds, but declares {}", traits_.name,
                            round_, round));
  }
  round_ = round;
}

Schedule ScheduleBuilder::build(int scratchSlots) && {
  for (int chunk = 0; chunk < schedule_.chunks; ++chunk) {
    const Place latest = chunks_[chunk].latest;
    if (latest.space == Space::kInput && hasOutput(chunk) && traits_.movesData()) {
      write(chunk, {.kind = StepKind::kCopy, .target = outputOf(chunk), .source = latest});
    }
  }
  if (schedule_.wide) {  // a copy that widens may have been listed after a transfer
    std::ranges::stable_sort(schedule_.steps, {}, [](const Step& step) {
      return std::pair(step.round, step.peer >= 0);
    });
  }
  const int needed = scratchValues_ == 0 ? 0 : allocateSlots(schedule_, scratchValues_);
  if (needed > scratchSlots) {
    throw Error(fmt::format("a schedule for {} needs {} slots of scratch, but declares {}",
                            traits_.name, needed, scratchSlots));
  }
  schedule_.scratchSlots = scratchSlots;
  schedule_.rounds = round_ + 1;
  return std::move(schedule_);
}

bool ScheduleBuilder::hasOutput(int chunk) const {
  if (traits_.output == BufferShape::kWholeAtRoot) return rank_ == root_;
  return !traits_.scatters() || chunk == rank_;
}

Place ScheduleBuilder::outputOf(int chunk) const {
  const int size = schedule_.chunks;
  return {Space::kOutput, traits_.exchanges() ? (rank_ - chunk + size) % size : chunk};
}

Place ScheduleBuilder::newScratch(int chunk, bool wide) {
  return {Space::kScratch, chunk, scratchValues_++, wide};
}

Place ScheduleBuilder::targetFor(int chunk, bool wide) {
  if (hasOutput(chunk) && !wide) {
    return outputOf(chunk);
  }
  const Place latest = chunks_[chunk].latest;
  return latest.space == Space::kScratch && latest.wide == wide ? latest : newScratch(chunk, wide);
}

void ScheduleBuilder::write(int chunk, Step step) {
  step.round = round_;
  chunks_[chunk] = {step.target, static_cast<int>(schedule_.steps.size())};
  schedule_.steps.push_back(step);
}

}  // namespace wigwag::detail::schedule
