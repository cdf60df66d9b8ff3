#include "gloo_cuda/group/call_time_reader.h"

#include <algorithm>
#include <bit>

#include "gloo_cuda/gpu.h"

namespace wigwag::detail::gpu::group {

using protocol::CallTimes;

void CallTimeReader::poll() {
  read(control_.collectiveTimes, collectives_,
       [this](const CallTimes& call) { noteCollective(call); });
  read(control_.messageTimes, messages_, [this](const CallTimes& call) { noteMessage(call); });
}

// No fence orders a record's words, since that would slow the kernel. So one may be read half
// written. Its times then show that, and otherwise it costs only a wrong name in a trace.
template <class OnNews>
void CallTimeReader::read(std::span<const CallTimes> ring, Cursor& cursor, OnNews onNews) {
  constexpr std::size_t kOffsetsKept = 64;
  std::vector<CallTimes> news;
  for (const CallTimes& shared : ring) {
    if (loadWord(shared.number) <= cursor.ended) continue;
    const CallTimes call{loadWord(shared.number),       loadWord(shared.ended),
                         loadWord(shared.started),      loadWord(shared.latest),
                         loadWord(shared.what),         loadWord(shared.count),
                         loadWord(shared.receiveBytes), loadWord(shared.waitingEnd)};
    const bool isNew = call.latest > cursor.latest || call.ended == call.number;
    if (isNew && call.started != 0 && call.started <= call.latest) news.push_back(call);
  }
  if (news.empty()) return;
  std::ranges::sort(news, {}, &CallTimes::number);
  cursor.latest = news.back().latest;
  if (offsets_.size() == kOffsetsKept) offsets_.erase(offsets_.begin());
  offsets_.push_back(Clock::now().time_since_epoch() - Clock::duration(cursor.latest));
  for (const CallTimes& call : news) {
    if (call.ended == call.number) cursor.ended = call.number;
    onNews(call);
  }
}

Clock::time_point CallTimeReader::onHost(Word time) const {
  return Clock::time_point(Clock::duration(time) + std::ranges::min(offsets_));
}

void CallTimeReader::noteCollective(const CallTimes& call) {
  const auto signature =
      std::bit_cast<call::Signature>(call::Signature::Words{call.what, call.count});
  health_.activity().noteDeviceCall(call.number, signature, onHost(call.started),
                                    Clock::duration(call.latest - call.started),
                                    /*hasEnded=*/call.ended == call.number);
}

void CallTimeReader::noteMessage(const CallTimes& call) {
  const auto destination = static_cast<int>(call.what >> 32);
  const auto source = static_cast<int>(call.what);
  messageWait_.reset();
  if (call.ended != call.number) {
    using enum status::MessageWait::Kind;
    const bool sends = loadWord(control_.gates[protocol::kReceiving]) == 0 &&
                       (loadWord(control_.gates[protocol::kSending]) != 0 ||
                        call.waitingEnd == protocol::kSending);
    const int peer = sends ? destination : source;
    if (peer != protocol::kNoPeer)
      messageWait_.emplace(health_.blockedCallers(),
                           fault::BlockedCallers::Wait{sends ? kSend : kReceive, peer});
    return;
  }
  const auto add = [&](status::CallRecord::Kind kind, int peer, Word bytes) {
    if (peer == protocol::kNoPeer) return;
    health_.activity().addMessage({.begin = onHost(call.started),
                                   .end = onHost(call.latest),
                                   .count = bytes,
                                   .peer = peer,
                                   .kind = kind});
  };
  add(status::CallRecord::Kind::kSend, destination, call.count);
  add(status::CallRecord::Kind::kReceive, source, call.receiveBytes);
  health_.activity().addMessageWait(source != protocol::kNoPeer ? source : destination,
                                    Clock::duration(call.latest - call.started));
}

}  // namespace wigwag::detail::gpu::group
