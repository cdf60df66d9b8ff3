#pragma once

#include <cstdint>
#include <utility>

#include "communicator/control/gossip.h"
#include "communicator/setup/roster.h"
#include "core/clock.h"
#include "core/wire.h"
#include "transport/mesh/mesh.h"

namespace wigwag::detail::fault {

// A control message is a group id, one of these, and what the kind calls for.
enum class ControlMessage : std::uint8_t {
  kHello,             // tell me when you leave; answered with kGoodbye if that has happened
  kGoodbye,           // I leave: a Goodbye
  kProbe,             // a control::Probe
  kDiagnosis,         // the state of a control::Diagnosis
  kFailure,           // a Failure; passed on to everyone
  kAgreement,         // the state of a control::Agreement
  kParts,             // of a control::Allgather
  kDeath,             // a dead rank, and GroupHealth::deaths_ of it; passed on to everyone
  kAskIfLeft,         // tell me once you know that this rank has left without dying
  kHasLeft,           // the answer
  kLongCalls,         // from a status::Activity
  kAcknowledgements,  // the state of a control::Acknowledgements
  kBootstrap,         // of a control::Bootstrap, under the receiver's nonce as the id
};

inline WireWriter startControlMessage(std::uint64_t groupId, ControlMessage kind) {
  WireWriter writer;
  writer.put(groupId).put(kind);
  return writer;
}

struct Goodbye {
  std::uint64_t finished = 0;   // the sender's collectives
  std::uint64_t messages = 0;   // how many it sent to the receiver
  bool mayHaveMovedOn = false;  // to a later group of the same job

  WireWriter message(std::uint64_t groupId) const {
    return startControlMessage(groupId, ControlMessage::kGoodbye)
        .put(finished)
        .put(messages)
        .put<std::uint8_t>(mayHaveMovedOn);
  }
  static Goodbye read(WireReader& body) {
    return {body.get<std::uint64_t>(), body.get<std::uint64_t>(), body.get<std::uint8_t>() != 0};
  }
};

// Sends what a gossiping machine has put out, and returns when it wants its next tick.
template <class State>
Deadline sendOutput(const setup::Roster& roster, ControlMessage kind,
                    const control::Output<State>& output, bool (*isVote)(const State&) = nullptr) {
  for (const int other : output.newContacts)
    roster.peer(other).sendControl(startControlMessage(roster.id, ControlMessage::kHello).bytes());
  const State* written = nullptr;
  WireWriter message;
  for (const auto& [to, state] : output.messages) {
    if (std::exchange(written, state.get()) != state.get())
      state->write(message = startControlMessage(roster.id, kind));
    mesh::Peer& peer = roster.peer(to);
    isVote != nullptr&& isVote(*state) ? peer.sendVote(message.bytes())
                                       : peer.sendControl(message.bytes());
  }
  return output.nextTick;
}

// Takes a group's events from the control connections. Called on the mesh thread.
class ControlHandler {
 public:
  virtual ~ControlHandler() = default;

  virtual const setup::Roster& roster() const noexcept = 0;
  virtual void onControlMessage(mesh::Peer& from, ControlMessage kind, WireReader& body) = 0;
  virtual void onLoss(mesh::Peer& peer, const mesh::Loss& loss) = 0;
  // Called after each batch of its events, at the time that it last returned, and once in every
  // timing::kGroupTick unless it `isIdle`.
  virtual Deadline onTick(Clock::time_point now) = 0;
  // Takes no lock, since it is asked of thousands of groups.
  virtual bool isIdle() const noexcept = 0;
  // The process is exiting with the group still open. Called on the exiting thread.
  virtual void onExit() = 0;
  virtual bool hasFailed() const noexcept = 0;
};

}  // namespace wigwag::detail::fault
