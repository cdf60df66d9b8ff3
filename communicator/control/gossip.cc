#include "communicator/control/gossip.h"

#include <bit>
#include <cstdlib>

namespace wigwag::detail::control {
namespace {

// Enough for all that a small group has to say, so that the rate never delays it.
constexpr int kBurst = 24;

}  // namespace

std::vector<int> neighboursOf(int rank, int size) {
  std::vector<int> ranks;
  for (const int direction : {1, -1}) {
    for (int distance = 1; distance < size; distance *= 2) {
      const int other = (rank + size + direction * distance) % size;
      if (std::ranges::find(ranks, other) == ranks.end()) ranks.push_back(other);
    }
  }
  return ranks;
}

bool areNeighbours(int one, int other, int size) {
  const auto distance = static_cast<unsigned>(std::abs(one - other));
  return distance != 0 && (std::has_single_bit(distance) ||
                           std::has_single_bit(static_cast<unsigned>(size) - distance));
}

Gossip::Gossip(int rank, int size) : rank_(rank), size_(size) {
  for (const int other : neighboursOf(rank, size)) contacts_.push_back({other, {}});
}

void Gossip::noteChange() {
  for (Contact& contact : contacts_) contact.isCurrent = false;
}

void Gossip::noteSender(int sender, bool isCurrent, Duration now) {
  auto contact = std::ranges::find(contacts_, sender, &Contact::rank);
  if (contact == contacts_.end()) contact = contacts_.insert(contact, {sender, now});
  contact->isCurrent = contact->isCurrent || isCurrent;
}

std::vector<int> Gossip::repairRing(const RankSet& answered, const RankSet& skipped,
                                    Duration waited, Duration now) {
  std::vector<int> added;
  auto reach = waited / timing::kAnswerTime;
  for (int next = (rank_ + 1) % size_; next != rank_; next = (next + 1) % size_) {
    if (skipped.contains(next)) continue;
    if (std::ranges::find(contacts_, next, &Contact::rank) == contacts_.end()) {
      contacts_.push_back({next, now});
      added.push_back(next);
    }
    if (answered.contains(next) || reach-- == 0) break;
  }
  return added;
}

std::vector<int> Gossip::takeDue(const RankSet& skipped, Duration now) {
  std::vector<int> due;
  busyUntil_ = std::max(busyUntil_, now);
  hasBacklog_ = false;
  for (std::size_t left = contacts_.size(); left > 0; --left) {
    Contact& contact = contacts_[turn_];
    if (!contact.isCurrent && !skipped.contains(contact.rank)) {
      hasBacklog_ = busyUntil_ - now > (kBurst - 1) * timing::kGossipInterval;
      if (hasBacklog_) break;
      busyUntil_ += timing::kGossipInterval;
      contact.isCurrent = true;
      due.push_back(contact.rank);
    }
    turn_ = (turn_ + 1) % contacts_.size();
  }
  return due;
}

Deadline Gossip::nextDue(Clock::time_point now) const {
  return hasBacklog_ ? now + timing::kGossipInterval : Deadline::max();
}

std::vector<int> Gossip::contactRanks() const {
  std::vector<int> ranks;
  ranks.reserve(contacts_.size());
  for (const Contact& contact : contacts_) ranks.push_back(contact.rank);
  return ranks;
}

}  // namespace wigwag::detail::control
