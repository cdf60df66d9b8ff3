#pragma once

#include <cstdint>

#include "core/clock.h"
#include "core/wire.h"
#include "transport/mesh.h"

namespace wigwag::detail {

// A control message is a group id, one of these, and what the kind calls for.
enum class Notice : std::uint8_t {
  kHello,      // I need to know if you leave. Answered with kGoodbye if that has happened.
  kGoodbye,    // collectives finished, and messages sent to you
  kProbe,      // my latest call and its signature
  kTestimony,  // passed on to everyone
  kFailure,    // passed on to everyone
  kRecovery,   // the survivors' agreement
  kRollCall,   // are you there? or, I am
};

inline WireWriter startNotice(std::uint64_t groupId, Notice notice) {
  WireWriter writer;
  writer.put(groupId).put(notice);
  return writer;
}

inline WireWriter goodbyeNotice(std::uint64_t groupId, std::uint64_t finished,
                                std::uint64_t messages) {
  return startNotice(groupId, Notice::kGoodbye).put(finished).put(messages);
}

// Whether the peer's process has certainly ended, or shut its mesh down.
inline bool provesGone(const Loss& loss) {
  return loss.kind == Loss::Kind::kDied || loss.kind == Loss::Kind::kClosed || loss.gone;
}

// What a group hears from the control channel. Called on the mesh's thread.
class Correspondent {
 public:
  virtual ~Correspondent() = default;

  virtual void onNotice(Peer& from, Notice notice, WireReader& body) = 0;
  // `wasConnected` is false for a peer that could never be reached, perhaps because it had left.
  virtual void onLoss(Peer& peer, const Loss& loss, bool wasConnected) = 0;
  // About twenty times a second.
  virtual void onTick(Clock::time_point now) = 0;
  // The process is exiting with the group still open. Called on the exiting thread.
  virtual void onExit() = 0;
  virtual bool hasFailed() const noexcept = 0;
};

}  // namespace wigwag::detail
