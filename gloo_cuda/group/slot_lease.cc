#include "gloo_cuda/group/slot_lease.h"

#include <algorithm>
#include <utility>

namespace wigwag::detail::gpu::group {
namespace {

// The group's state, from the lowest bit up: one bit for each rank whose offer stands, two flags,
// and the count of the calls that the foremost rank has begun, which wraps round.
constexpr Word kLeased = Word{1} << protocol::kMaxPeers;
constexpr Word kFixed = kLeased << 1;
constexpr Word kOneCall = kFixed << 1;

bool isCountOf(Word state, Word calls) { return (state ^ calls * kOneCall) < kOneCall; }

bool replace(Word& word, Word expected, Word value) {
  return std::atomic_ref(word).compare_exchange_strong(expected, value);
}

}  // namespace

SlotLease::SlotLease(devices::Memory controls, int rank, std::vector<std::byte*> pools,
                     std::size_t slotBytes)
    : controls_(std::move(controls)),
      rank_(rank),
      pools_(std::move(pools)),
      slotBytes_(slotBytes) {}

protocol::HostControl& SlotLease::controlOf(int rank) const {
  return reinterpret_cast<protocol::HostControl*>(controls_.get())[rank];
}

template <class Condition>
bool SlotLease::holdsForAll(Condition isMet) const {
  return std::all_of(&controlOf(0), &controlOf(0) + pools_.size(), isMet);
}

bool SlotLease::areLevel(Word state) const {
  return holdsForAll([&](const protocol::HostControl& control) {
    return isCountOf(state, loadWord(control.lease.calls));
  });
}

bool SlotLease::beginCall(bool isCaptured, protocol::Addresses& at) {
  const Word allOffers = (Word{1} << pools_.size()) - 1;
  Word seen = 0;
  Word next = 0;
  do {
    next = seen = loadWord(state());
    if ((seen & kFixed) != 0) break;
    if ((seen & allOffers) == allOffers && areLevel(seen)) next |= kLeased;
    if (isCaptured) {
      next |= kFixed;
    } else if (isCountOf(seen, loadWord(controlOf(rank_).lease.calls))) {
      next += kOneCall;
    }
  } while (!replace(state(), seen, next));
  if ((next & kLeased) == 0) return false;
  at.slotBytes = slotBytes_;
  for (int peer = 0; peer < std::ssize(pools_); ++peer)
    at.slots[peer] = pools_[peer] + loadWord(controlOf(peer).lease.offset);
  return true;
}

// The ticket comes first, so whoever finds the ranks level also finds their last tickets.
void SlotLease::endCall(Word ticket) {
  protocol::LeaseWords& own = controlOf(rank_).lease;
  storeWord(own.ticket, ticket);
  storeWord(own.calls, loadWord(own.calls) + 1);
}

void SlotLease::offer(std::size_t offsetInPool) {
  storeWord(controlOf(rank_).lease.offset, offsetInPool);
  std::atomic_ref(state()).fetch_or(Word{1} << rank_);
}

bool SlotLease::tryToWithdraw() {
  // Acquires: pairs with the fence in KernelLoop::tellHost.
  const auto hasEnded = [](const protocol::HostControl& control) {
    return loadWord(control.ticket) >= loadWord(control.lease.ticket);
  };
  if (haveAllLeft()) return true;
  Word seen = 0;
  do {
    seen = loadWord(state());
    if ((seen & kLeased) != 0 &&
        ((seen & kFixed) != 0 || !areLevel(seen) || !holdsForAll(hasEnded)))
      return false;
  } while (!replace(state(), seen, seen & ~(kLeased | Word{1} << rank_)));
  return true;
}

bool SlotLease::isFixed() const { return (loadWord(state()) & kFixed) != 0; }

bool SlotLease::haveAllLeft() const {
  return holdsForAll(
      [](const protocol::HostControl& control) { return loadWord(control.hasReleased) != 0; });
}

bool SlotLease::hasFailed() const {
  return !holdsForAll([](const protocol::HostControl& control) {
    return loadWord(control.stop) == protocol::kNoError;
  });
}

}  // namespace wigwag::detail::gpu::group
