#pragma once

// algorithms/ turns a collective and a placement of ranks into a `Schedule`: the list of sends,
// receives and reductions that one rank performs, which the Executor then runs. It is all pure
// functions, with no threads and no I/O.
//
//   schedule/      Schedule; ScheduleBuilder and Team, with which algorithms write one; geometry.h
//   collectives/   the algorithms, and the table of those that serve each collective
//   cost/          what each would cost, and the choice among them
//   analysis/      the verifier and the simulator, for tests and tools
//
// A *part* is one rank's portion of a collective's data. A *chunk* is the unit that a schedule
// moves. A *slice* is as much of a chunk or a part as goes through staging memory at a time. A
// *wide* value is a partial sum of narrow floats, held in float32 so that it neither rounds nor
// overflows.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "core/data_path.h"

namespace wigwag::detail::schedule {

enum class Space : std::uint8_t { kInput, kOutput, kScratch };

// Where one chunk lies. What the index means depends on the collective:
//
//   allreduce, reduce, broadcast   input and output are both cut into `Schedule::chunks` chunks
//   allgather, gather              chunk r is rank r's part; the input has only this rank's chunk
//   reduce_scatter, scatter        chunk r is rank r's part; the output has only this rank's chunk
//   alltoall, alltoallv            input chunk r goes to rank r; output chunk r comes from it
//   barrier                        one chunk, of no bytes, in every space
//
// Chunks may differ in length, so a place in scratch names the chunk whose length it has, and its
// `slot` says where it is. Alltoallv uses no scratch. The input is never written, only the root
// touches a buffer that only the root has, and every schedule is also right in place, where an
// input chunk and the output chunk of the same index are the same memory (never so in an alltoall).
struct Place {
  Space space = Space::kOutput;
  int chunk = 0;
  int slot = 0;
  bool wide = false;  // only in scratch

  friend bool operator==(Place, Place) = default;
};

enum class StepKind : std::uint8_t {
  kSend,           // `source` goes to `peer`
  kReceive,        // `target` = what `peer` sent
  kReceiveReduce,  // `target` = `source` op what `peer` sent
  kCopy,           // `target` = `source`, which it may widen
  kReduce,         // `target` = the operands, combined in their order
};

// In a round, the copies and reductions run first, in order. Its transfers then run all at once, so
// none may write a place that another one reads or writes. A send and its receive share a round,
// and the transfers between two ranks are listed in the same order on both.
struct Step {
  StepKind kind = StepKind::kCopy;
  // The result holds every rank's contribution for the first time: an average divides here.
  bool finishes = false;
  bool wide = false;  // what a transfer carries
  int round = 0;
  int peer = -1;
  Place target;
  Place source;
  int firstOperand = 0;
  int operandCount = 0;
};

// One rank's steps in one collective. It serves every count and transport.
struct Schedule {
  // The same on every rank, since ranks derive from them how to cut chunks into slices.
  int chunks = 1;
  int rounds = 0;
  int scratchSlots = 0;  // the most that any rank uses
  bool wide = false;     // each slot has room for a wide value

  std::vector<Step> steps;  // by round
  std::vector<Place> operands;

  std::span<const Place> operandsOf(const Step& step) const {
    return std::span(operands).subspan(static_cast<std::size_t>(step.firstOperand),
                                       static_cast<std::size_t>(step.operandCount));
  }
};

// The most narrow bytes in a slice, if scratch has room for `bytesPerSlot`. A wide hierarchy takes
// so much room that its slices are cut short until every round has one in flight, or a host's link
// would idle while its ranks add. Below 16 KiB, the system calls cost more than that.
constexpr std::size_t longestSlice(bool wide, bool hierarchical, int rounds,
                                   std::size_t bytesPerSlot) {
  const std::size_t most = wide ? kSliceBytes / 2 : kSliceBytes;
  if (!wide || !hierarchical) return most;
  const std::size_t kibibytes = bytesPerSlot / static_cast<std::size_t>(rounds) >> 10;
  return std::clamp<std::size_t>(kibibytes << 10, 16 << 10, most);
}

}  // namespace wigwag::detail::schedule
