#pragma once

#include <wigwag/options.h>
#include <wigwag/store.h>

#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "communicator/control/bootstrap.h"
#include "core/crypto/cipher.h"
#include "core/wait.h"
#include "rendezvous/stores/on_disconnect_key.h"

namespace wigwag::detail::setup {

// A rank's connections to its neighbours in a new group: the mesh's, or a simulation's.
class NeighbourConnections {
 public:
  struct Event {
    enum class Kind : std::uint8_t { kMessage, kDied, kGone, kUnreachable };
    Kind kind = Kind::kMessage;
    int rank = 0;        // not for a message
    std::string text{};  // the message, or who cannot be reached and why
  };

  virtual ~NeighbourConnections() = default;

  // Begins to take messages for the nonce of `own`, and fills in its `meshId` and `networkKey`. If
  // it throws, only `takeEvents`, `wait` and `isGone` may be called.
  virtual void open(bootstrap::RankRecord& own) = 0;
  virtual std::string endpoint() const = 0;
  // Opens the listeners that the rank needs, or throws. True if that rank has done the same, and is
  // being dialled.
  virtual bool connect(const control::Bootstrap::Address& address) = 0;
  virtual void send(int rank, std::string_view message) = 0;
  // Throws ResourceError if this rank can take no more connections.
  virtual void check() = 0;
  // With `isLate`, a dial that has only failed so far counts as kUnreachable.
  virtual std::vector<Event> takeEvents(bool isLate) = 0;
  // Until there is an event, at the latest.
  virtual void wait(Deadline deadline) = 0;
  virtual bool isGone(const bootstrap::RankRecord& record) const = 0;
};

// An allgather of byte strings between ranks that meet at a store, for one set-up. It runs a
// control::Bootstrap on the caller's thread, and does its reading, writing and encrypting.
//
// A store may be open to all, or keep every value that it ever had. So each pair of ranks derives a
// key from the public keys in their records. If one of them expects the group to be on one host and
// the other is on another, the job's secret goes into that key too.
class StoreExchange {
 public:
  struct Args {
    std::shared_ptr<Store> store;
    int rank = 0;
    int size = 1;
    Options options{};                    // its timeouts, interruptCheck, secret and stall warning
    std::vector<std::string> settings{};  // these three as in control::Bootstrap and its record
    bool expectsOneHost = false;
    bool isStoreFresh = false;
  };

  // `connections` must outlive it.
  StoreExchange(Args args, NeighbourConnections& connections);
  StoreExchange(const StoreExchange&) = delete;
  StoreExchange& operator=(const StoreExchange&) = delete;

  // Called equally often on every rank, and at least twice. Throws SetupError, listing the ranks
  // concerned, if some are missing at the timeout, duplicated, dead, out of reach, or have other
  // settings.
  std::vector<std::string> allgather(const std::string& part);
  // Due in any long wait between two allgathers. Throws in the same way.
  void poll();
  // Fails the set-up on the other ranks, unless it has failed already.
  void reportInterrupt() noexcept;

 private:
  using Problem = bootstrap::Problem;

  void open();
  void takeEvents();
  void useStore(const std::function<void()>& requests);
  void readStore();
  void reportDeathOnDisconnect();
  void flush();
  void throwIfFailed();
  // An Error of `step` becomes this rank's problem.
  void attempt(const std::function<void()>& step, Problem problem = Problem::kFailed);
  bool needsSecret(const bootstrap::RankRecord& other) const;
  const crypto::CipherKey& keyWith(const bootstrap::RankRecord& other);
  std::string decryptFrom(int rank, const bootstrap::RankRecord& other, std::string_view bytes);
  std::string describeStall(Clock::duration waited, std::vector<int> absent) const;

  const Args args_;
  NeighbourConnections& connections_;
  bootstrap::RendezvousKeys keys_;
  const crypto::KeyPair keyPair_;
  bootstrap::RankRecord own_;  // as it was at first
  std::map<std::pair<std::uint64_t, bool>, crypto::CipherKey>
      sharedKeys_;                             // by nonce and `needsSecret`
  std::optional<control::Bootstrap> machine_;  // from the first allgather on
  std::optional<stores::OnDisconnectKey> onDisconnect_;
  Waiter interrupts_;
  std::vector<int> absent_;
  Problem problem_ = Problem::kNone;
  std::exception_ptr error_;  // of that problem
  std::string errorText_;
  std::exception_ptr storeError_;
};

}  // namespace wigwag::detail::setup
