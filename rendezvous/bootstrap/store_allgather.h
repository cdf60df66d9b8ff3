#pragma once

// rendezvous/bootstrap/ lets ranks that have no connections yet exchange bytes through a store.
// `StoreAllgather` is that exchange, `RendezvousKeys` its records in the store, and
// `SetupDiagnosis` the error that all ranks report if it fails. It polls, on the thread that sets
// up the communicator.

#include <wigwag/options.h>
#include <wigwag/store.h>

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/cipher.h"
#include "core/wait.h"
#include "rendezvous/bootstrap/rendezvous_keys.h"
#include "rendezvous/bootstrap/setup_diagnosis.h"

namespace wigwag::detail::bootstrap {

// Looks for ranks that die during the bootstrap. It is called on the bootstrap's thread.
class BootstrapObserver {
 public:
  virtual ~BootstrapObserver() = default;

  // This rank is about to publish its first JoinRecord, which has `nonce`.
  virtual void attend(std::uint64_t nonce) = 0;
  // The process with `nonce` has joined this epoch, and not an earlier one, as `rank`.
  virtual void confirmPeer(int rank, std::uint64_t nonce) = 0;
  // Called between any two polls of the store. Once it has found a death, it keeps returning it.
  virtual std::optional<SetupDiagnosis> findDeath() = 0;
};

// What one round gives to a rank.
struct Gathered {
  // Consecutive ranks that gave the same part to all.
  struct Run {
    std::string part;
    std::uint32_t ranks = 0;
  };

  std::vector<Run> runs;
  std::map<int, std::string> fromNeighbours;  // without the empty ones

  // The runs, spelled out by rank.
  std::vector<std::string> parts() const;
};

// One rank's side of an allgather of byte strings through a store, for setting up one communicator.
//
// In each round a rank gives one part to all ranks, and one to its neighbours. If the first is the
// same on most ranks, a rank reads O(log N) bytes. The parts are encrypted, so those who only read
// the store, then or later, learn nothing of them. What earlier runs and earlier communicators left
// in the store is ignored.
class StoreAllgather {
 public:
  struct Args {
    std::shared_ptr<Store> store;
    int rank = 0;
    int size = 1;
    Options options;                        // its timeout and interruptCheck
    BootstrapObserver* observer = nullptr;  // must outlive the allgather
    std::vector<int> (*neighboursOf)(int rank, int size) = nullptr;
  };

  static std::unique_ptr<StoreAllgather> make(const Args& args);

  StoreAllgather(const StoreAllgather&) = delete;
  StoreAllgather& operator=(const StoreAllgather&) = delete;
  virtual ~StoreAllgather() = default;

  // Called equally often on every rank. Throws SetupError, listing the ranks concerned, if some are
  // missing at the timeout, duplicated, or told another size, or if the observer finds one dead.
  Gathered exchange(const std::string& toAll, const std::string& toNeighbours = {});
  // Fails the present round, or else the next one, on the other ranks.
  void reportInterrupt() noexcept;

  // The same on all ranks from the end of the first round, and different in each set-up.
  std::uint64_t epoch() const { return epoch_.nonce; }

 protected:
  explicit StoreAllgather(const Args& args);

  // `parts` holds both of them.
  virtual Gathered runRound(const std::string& parts, Waiter& waiter) = 0;
  virtual void publishInterrupt() = 0;

  Waiter makeWaiter() const;
  void pause(Waiter& waiter);
  void confirmPeer(std::size_t rank, std::uint64_t nonce);
  std::optional<SetupDiagnosis> findDeath();
  // Takes this rank's share of the parts in its page. It is member number `place` there.
  Gathered readParts(std::string_view plain, std::size_t place);
  std::string describeAbsence(std::chrono::milliseconds timeout) const;
  std::string describeStall(Clock::duration waited, std::vector<int> missing) const;
  [[noreturn]] void fail(const SetupDiagnosis& diagnosis) const { diagnosis.raise(rank_, size_); }

  RendezvousKeys keys_;
  const int rank_;
  const int size_;
  const Options options_;
  BootstrapObserver* const observer_;
  const std::uint64_t nonce_;
  const KeyPair keyPair_;
  CipherKey groupKey_{};  // from the end of the first round
  EpochRecord epoch_;
  int round_ = 0;

 private:
  static std::unique_ptr<StoreAllgather> makeRoot(const Args& args);
  static std::unique_ptr<StoreAllgather> makeNonRoot(const Args& args);
};

}  // namespace wigwag::detail::bootstrap
