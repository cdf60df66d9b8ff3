#pragma once

// What one rank says of itself when its job is asked for its status. Times are in seconds.

#include <wigwag/types.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

#include "communicator/status/lateness.h"
#include "core/clock.h"
#include "core/collective.h"
#include "core/wire.h"
#include "transport/mesh/mesh.h"

namespace wigwag::detail::status {

// One collective or message, for the timeline.
struct CallRecord {
  enum class Kind : std::uint8_t { kCollective, kSend, kReceive };

  std::uint64_t sequence = 0;  // for a message, that of the collective before it
  Clock::time_point begin;
  Clock::time_point end;  // zero while it runs
  std::uint64_t count = 0;
  std::int32_t peer = 0;  // of a message
  Kind kind = Kind::kCollective;
  Collective collective = Collective::kBarrier;
  DataType type = DataType::kUInt8;
};

// A caller's wait for a message.
struct MessageWait {
  enum class Kind : std::uint32_t { kSend, kReceive, kFormingGroup };

  Kind kind = Kind::kSend;
  int peer = -1;  // -1 if any of several will do
  double seconds = 0;
  std::uint64_t isBlocked = 1;  // 0 if no thread is asleep in it
};

// One rank's side of one group.
struct GroupReport {
  struct Numbers {
    std::uint64_t id = 0;
    int size = 0;
    int rank = 0;
    int globalRank = 0;
    int mostAwaited = -1;    // the peer for whose messages it has waited most
    bool isPending = false;  // it is still being formed, so only those who have come know of it
    bool isForGpu = false;
    bool isTimedOnDevice = false;  // so the ranks' times agree only roughly
    bool isBlocked = false;        // a caller waits for the collective, and does no other work
    std::uint64_t entered = 0;
    std::uint64_t finished = 0;
    std::uint64_t setUpCalls = 0;  // which those two include
    double stalledFor = 0;         // in collective `entered`, with nothing moving
    double longestCall = 0;        // lately, or the longest wait for a message
    DelayCaused delay;

    // As the user counts. 0 for a call of the set-up.
    std::uint64_t numberOf(std::uint64_t sequence) const {
      return sequence - std::min(sequence, setUpCalls);
    }
  };

  Numbers numbers;
  std::string label;    // as by GroupLabel::describe
  std::string failure;  // its cause
  std::string call;     // `entered`, as by Signature::describe
  std::vector<MessageWait> messageWaits;
  std::vector<CallRecord> calls;  // only on request
  std::vector<int> expected;      // the global ranks of a pending group, unless it is a world
};

// The link to one peer.
struct LinkReport {
  struct Numbers {
    std::uint64_t peer = 0;  // its identity
    std::uint64_t bytesSent = 0;
    std::uint64_t bytesReceived = 0;
    mesh::FaultCounts faults;
    resume::ReceiveRate rate;
  };

  Numbers numbers;
  std::string transport;
  std::string whyDown;  // empty if it is up
};

// Of a rank that is not running, its neighbours report only who it is and which groups it is in.
enum class RankState : std::uint64_t { kRunning, kFrozen, kUnreachable, kDied, kLeft };

struct RankReport {
  struct Numbers {
    std::uint64_t id = 0;  // of its mesh
    std::uint64_t hostKey = 0;
    std::int64_t pid = 0;
    RankState state = RankState::kRunning;
    Clock::time_point madeAt;
    double window = 0;   // the time that "lately" covers
    double inCalls = 0;  // lately, in all of its groups
    std::uint64_t memoryHeld = 0;
    std::uint64_t memoryLimit = 0;
    std::uint64_t peakResident = 0;  // of the whole process
  };

  Numbers numbers;
  std::string hostName;
  std::vector<GroupReport> groups;
  std::vector<LinkReport> links;
  std::vector<std::uint64_t> contacts;  // the ranks that it has passed the query on to

  // Moves its times to a clock that is `offset` ahead.
  void shiftClock(Clock::duration offset);

  void write(WireWriter& writer) const;
  static RankReport read(WireReader& reader);
};

}  // namespace wigwag::detail::status
