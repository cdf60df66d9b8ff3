#include "gloo_cuda/nccl/call_comparison.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <array>
#include <optional>
#include <set>

#include "communicator/group.h"
#include "communicator/progress/call_queue.h"
#include "core/wait.h"
#include "gloo_cuda/group/device_error.h"

namespace wigwag::detail::gpu::nccl {
namespace {

using protocol::MessageSignature;

// The tags of a message's two signatures.
constexpr int kExpected = 0;
constexpr int kSent = 1;

void awaitLaunch(fault::GroupHealth& health, const PostedCall& call, std::uint64_t sequence) {
  if (waitUntil([&] { return call.isLaunched.load(); }, Clock::now())) return;
  std::optional<fault::BlockedCallers::Entry> listed;
  if (call.collectives.empty()) {
    using enum status::MessageWait::Kind;
    const bool receives = !call.receives.empty();
    listed.emplace(
        health.blockedCallers(),
        fault::BlockedCallers::Wait{receives ? kReceive : kSend,
                                    (receives ? call.receives : call.sends).front().peer});
    for (const int peer : call.peers(health.roster())) health.watch(peer);
  }
  for (Waiter waiter(Deadline::max()); !call.isLaunched; waiter.pause()) {
    watchStalledCall(health, call, sequence, waiter.waited());
    health.check(call.name);
  }
}

class CollectiveComparison {
 public:
  CollectiveComparison(Communicator& ranks, const PostedCall::Collective& collective)
      : group_(communicator::Group::of(ranks)),
        collective_(collective),
        sequence_(group_.health().enter(collective.signature)) {}

  // NCCL's launch may itself wait for the peers. The call is in the history meanwhile, so a
  // diagnosis can show who has not made it, or has made another.
  void compare(const PostedCall& call) {
    awaitLaunch(group_.health(), call, sequence_);
    collective_.counts.empty() ? run({.collective = Collective::kBarrier}) : compareCounts();
    run({.collective = Collective::kBarrier});
    group_.health().finish(sequence_);
  }

 private:
  void run(const CollectiveOp& op) {
    group_.health().check(nameOf(collective_.signature.collective));
    call::Call step = group_.callBuilder().build(op);
    step.presented = &collective_.signature;
    step.enteredAs = sequence_;
    group_.calls().run(step);
  }

  // The sender and the receiver of each part add opposite terms to one sum. Only if that is not 0
  // do all pairs have to talk.
  void compareCounts() {
    const auto rank = static_cast<Word>(group_.rank());
    std::array<Word, 1> sum{};
    for (Word peer = 0; peer < collective_.counts.size(); ++peer) {
      sum[0] += mix(mix(mix(1, rank), peer), collective_.counts[peer]) -
                mix(mix(mix(1, peer), rank), collective_.outputCounts[peer]);
    }
    run({.collective = Collective::kAllreduce, .input = std::span(sum), .output = std::span(sum)});
    if (sum[0] == 0) return;
    std::vector<std::size_t> sent(collective_.counts.size());
    run({.collective = Collective::kAlltoall,
         .input = std::span(collective_.counts),
         .output = std::span(sent)});
    const auto [theirs, own] = std::ranges::mismatch(sent, collective_.outputCounts);
    if (theirs != sent.end())
      group_.health().failOnCounts(sequence_, static_cast<int>(theirs - sent.begin()), *theirs,
                                   *own);
  }

  communicator::Group& group_;
  const PostedCall::Collective& collective_;
  const std::uint64_t sequence_;
};

// Each receiver says what it expects, and the sender answers with what it has sent.
void compareMessages(Communicator& ranks, const PostedCall& call) {
  fault::GroupHealth& health = communicator::Group::of(ranks).health();
  const auto requireEqual = [&](int sender, MessageSignature sent, int receiver,
                                MessageSignature expected) {
    if (sent != expected)
      health.fail(group::messagesDiffer(health.roster(), sender, sent, receiver, expected));
    health.check(call.name);
  };
  const auto tell = [&](const MessageSignature& own, int peer, int tag) {
    return ranks.sendAsync(std::as_bytes(std::span(&own, 1)), peer, tag);
  };
  const auto hear = [&](int peer, int tag) {
    MessageSignature theirs;
    ranks.receive(std::as_writable_bytes(std::span(&theirs, 1)), peer, tag);
    return theirs;
  };
  awaitLaunch(health, call, fault::kNever);
  std::vector<Request> told;
  try {
    for (const auto& [peer, own] : call.receives) told.push_back(tell(own, peer, kExpected));
    for (const auto& [peer, own] : call.sends) {
      requireEqual(ranks.rank(), own, peer, hear(peer, kExpected));
      told.push_back(tell(own, peer, kSent));
    }
    for (const auto& [peer, own] : call.receives)
      requireEqual(peer, hear(peer, kSent), ranks.rank(), own);
    for (const Request& request : told) request.wait();
  } catch (const PeerError& error) {
    // A message to a rank that has left does not fail a host's group, but a stream cannot retry.
    health.fail({fault::Failure::Kind::kUnreachable, error.ranks(), error.what()});
    throw;
  }
}

}  // namespace

std::vector<int> PostedCall::peers(const setup::Roster& roster) const {
  std::set<int> ranks;
  for (int other = 0; !collectives.empty() && other < roster.size(); ++other)
    ranks.insert(ranks.end(), other);
  for (const Message& message : sends) ranks.insert(message.peer);
  for (const Message& message : receives) ranks.insert(message.peer);
  ranks.erase(roster.rank);
  return {ranks.begin(), ranks.end()};
}

void compareWithPeers(Communicator& ranks, const PostedCall& call) {
  if (call.collectives.empty()) return compareMessages(ranks, call);
  for (const PostedCall::Collective& collective : call.collectives)
    CollectiveComparison(ranks, collective).compare(call);
}

void watchStalledCall(fault::GroupHealth& health, const PostedCall& call, std::uint64_t sequence,
                      Clock::duration waited, bool isVerified) {
  const bool isOverdue = waited > std::min(health.timeout(), timing::kForever);
  if (!isOverdue && !health.hasFault()) return;
  const setup::Roster& roster = health.roster();
  std::vector<int> peers = call.peers(roster);
  for (const int peer : peers) {
    const std::optional<fault::GroupHealth::Departure> departure = health.departureOf(peer);
    if (departure && departure->hasDied) return health.failOnDeath(peer);
    if (departure && !isVerified) return health.fail(group::leftWithout(roster, {peer}, call.name));
  }
  if (!isOverdue) return;
  if (sequence != fault::kNever) return health.suspectTimeout(sequence, {});
  health.suspectMessageTimeout(
      std::move(peers),
      fmt::format("come to the {} of rank {} on the GPU", call.name, roster.globalRank()),
      health.timeout());
}

}  // namespace wigwag::detail::gpu::nccl
