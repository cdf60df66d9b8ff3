#include "python/backend/host/message_starter.h"

#include <atomic>

#include "python/backend/host/callback.h"
#include "python/backend/host/message_order.h"

namespace wigwag::python::host {
namespace {

std::atomic<std::uint64_t> startersMade = 0;

}  // namespace

MessageStarter::MessageStarter() : id_(++startersMade) {}

void MessageStarter::startInOrder(Communicator& group, std::span<const P2pOp> messages,
                                  c10::function_ref<void()> start) {
  auto& order = processLocal<MessageOrder>();
  if (!order.hasCallbacks()) return start();
  const auto channelOf = [this](const P2pOp& op) {
    return Channel{id_, op.isSend, op.tag, op.peer};
  };
  const MessageOrder::Position* const caller = Callback::currentPosition();
  const MutexLock lock(starting_);
  for (const P2pOp& op : messages) {
    if (!order.isOvertaken(caller, channelOf(op))) continue;
    const char* const name = op.isSend ? "send" : "receive";
    group.failWithMismatch(name,
                           c10::str("began a ", name, " with tag ", op.tag,
                                    " in a future's callback, but a later ", name,
                                    " with that tag and peer had overtaken it. Give the callback's "
                                    "messages a tag of their own, or wait for the callback"));
  }
  start();
  for (const P2pOp& op : messages) order.noteStarted(caller, channelOf(op));
}

}  // namespace wigwag::python::host
