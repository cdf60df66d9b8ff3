// Rank 0 publishes an EpochRecord with a fresh nonce. Every other rank publishes a JoinRecord that
// echoes the epoch it sees, with a nonce of its own, and publishes again if the epoch changes. Rank
// 0 gathers the records that echo its nonce, and publishes them in a RoundResult. So each side
// trusts only what contains its own nonce, or was written while it watched, and stale records do no
// harm.
//
// The parts hold the secrets that admit a rank, and a store may be open to all, or keep every value
// that it ever had. So no part enters it in the clear. The epoch and each JoinRecord carry a public
// key, from which rank 0 and that rank derive a key for the first round. With it rank 0 hands out
// a key for the whole group, and that encrypts all the rest. No round is added.
//
// A store that is made anew for each epoch may be replaced just after a rank has written to it, so
// both sides publish again what they find missing.
//
// Rank 0 also diagnoses a failure, so that all ranks report the same error. Another rank makes its
// own diagnosis only when rank 0 does not answer its AbortRequest.

#include "rendezvous/bootstrap/store_allgather.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <utility>

#include "core/names.h"
#include "core/os/system.h"
#include "core/timing.h"
#include "core/wire.h"

namespace wigwag::detail::bootstrap {

std::vector<std::string> Gathered::parts() const {
  std::vector<std::string> all;
  for (const Run& run : runs) all.insert(all.end(), run.ranks, run.part);
  return all;
}

std::unique_ptr<StoreAllgather> StoreAllgather::make(const Args& args) {
  if (!args.store) throw ArgumentError("a communicator needs a store, but got a null pointer");
  if (args.rank < 0 || args.rank >= args.size) {
    throw ArgumentError(
        fmt::format("set-up: there is no rank {} in a size of {}", args.rank, args.size));
  }
  return args.rank == 0 ? makeRoot(args) : makeNonRoot(args);
}

StoreAllgather::StoreAllgather(const Args& args)
    : keys_(args.store),
      rank_(args.rank),
      size_(args.size),
      options_(args.options),
      observer_(args.observer),
      nonce_(os::randomId()) {}

Gathered StoreAllgather::exchange(const std::string& toAll, const std::string& toNeighbours) {
  if (const std::size_t bytes = toAll.size() + toNeighbours.size(); bytes > kMaxPartBytes) {
    throw ArgumentError(
        fmt::format("set-up: a rank may share {} bytes at a time, not {}", kMaxPartBytes, bytes));
  }
  Waiter waiter = makeWaiter();
  if (round_ == 0 && observer_ != nullptr) observer_->attend(nonce_);
  Gathered gathered =
      runRound(WireWriter().putString(toAll).putString(toNeighbours).bytes(), waiter);
  ++round_;
  return gathered;
}

void StoreAllgather::reportInterrupt() noexcept {
  try {
    publishInterrupt();
  } catch (...) {  // the interrupt matters more
  }
}

Waiter StoreAllgather::makeWaiter() const {
  timing::PollRate rate = timing::kStorePoll;
  const auto perRank =
      rank_ == 0 ? timing::kBootstrapRootPausePerRank : timing::kBootstrapPausePerRank;
  rate.shortest = std::max(size_ * perRank, timing::kMemoryPoll.shortest);
  rate.longest = std::max(rate.longest, rate.shortest);
  return Waiter(deadlineAfter(options_.timeout), options_.interruptCheck, rate);
}

void StoreAllgather::pause(Waiter& waiter) {
  try {
    waiter.pause();
  } catch (...) {
    reportInterrupt();
    throw;
  }
}

void StoreAllgather::confirmPeer(std::size_t rank, std::uint64_t nonce) {
  if (round_ == 0 && observer_ != nullptr) observer_->confirmPeer(static_cast<int>(rank), nonce);
}

std::optional<SetupDiagnosis> StoreAllgather::findDeath() {
  return observer_ != nullptr ? observer_->findDeath() : std::nullopt;
}

// A page has the runs, and then for each member the rank, nonce and part of each neighbour.
Gathered StoreAllgather::readParts(std::string_view plain, std::size_t place) {
  WireReader page(plain);
  const std::string runs = page.getString();
  for (std::size_t member = 0; member < place; ++member) page.getString();
  const std::string neighbours = page.getString();

  Gathered gathered;
  for (WireReader reader(runs); !reader.atEnd();)
    gathered.runs.push_back({reader.getString(), reader.get<std::uint32_t>()});
  for (WireReader reader(neighbours); !reader.atEnd();) {
    const int other = reader.get<int>();
    confirmPeer(static_cast<std::size_t>(other), reader.get<std::uint64_t>());
    gathered.fromNeighbours[other] = reader.getString();
  }
  return gathered;
}

std::string StoreAllgather::describeStall(Clock::duration waited, std::vector<int> missing) const {
  if (std::ssize(options_.globalRanks) == size_) {
    for (int& rank : missing) rank = options_.globalRanks[rank];
    std::ranges::sort(missing);
  }
  return fmt::format("the set-up of a group of {} has waited {:.0f} s at its store for {}", size_,
                     secondsOf(waited), describeRanks(missing));
}

std::string StoreAllgather::describeAbsence(std::chrono::milliseconds timeout) const {
  return (round_ == 0 ? "did not arrive within " : "arrived, but then did not answer for ") +
         describeSeconds(timeout);
}

}  // namespace wigwag::detail::bootstrap
