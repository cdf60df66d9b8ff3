#pragma once

#include <cstdint>

#include "core/clock.h"
#include "core/wire.h"
#include "transport/mesh/mesh.h"

namespace wigwag::detail::fault {

// A control message is a group id, one of these, and what the kind calls for.
enum class ControlMessage : std::uint8_t {
  kHello,       // tell me when you leave; answered with kGoodbye if that has happened
  kGoodbye,     // I leave: the collectives that I finished, and the messages that I sent you
  kProbe,       // my latest call and its signature
  kRankStatus,  // a RankStatus; passed on to everyone
  kFailure,     // a Failure; passed on to everyone
  kShrink,      // a message of the ShrinkAgreement
  kPing,        // checks that a rank still answers while the survivors form their group
  kDeath,       // a dead rank, and GroupHealth::deaths_ of it; passed on to everyone
  kAskIfLeft,   // tell me once you know that this rank has left without dying
  kHasLeft,     // the answer
};

inline WireWriter startControlMessage(std::uint64_t groupId, ControlMessage kind) {
  WireWriter writer;
  writer.put(groupId).put(kind);
  return writer;
}

inline WireWriter goodbyeNotice(std::uint64_t groupId, std::uint64_t finished,
                                std::uint64_t messages) {
  return startControlMessage(groupId, ControlMessage::kGoodbye).put(finished).put(messages);
}

// Whether the peer's process has certainly ended, or shut its mesh down.
inline bool provesGone(const mesh::Loss& loss) {
  return loss.kind == mesh::Loss::Kind::kDied || loss.kind == mesh::Loss::Kind::kClosed ||
         loss.gone;
}

// Takes a group's events from the control connections. Called on the mesh thread.
class ControlHandler {
 public:
  virtual ~ControlHandler() = default;

  virtual void onControlMessage(mesh::Peer& from, ControlMessage kind, WireReader& body) = 0;
  // `wasConnected` is false for a peer that could never be reached, perhaps because it had left.
  virtual void onLoss(mesh::Peer& peer, const mesh::Loss& loss, bool wasConnected) = 0;
  virtual void onTick(Clock::time_point now) = 0;
  // The process is exiting with the group still open. Called on the exiting thread.
  virtual void onExit() = 0;
  virtual bool hasFailed() const noexcept = 0;
};

}  // namespace wigwag::detail::fault
