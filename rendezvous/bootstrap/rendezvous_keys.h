#pragma once

// rendezvous/bootstrap/ has what the ranks of a new group write to a store: a `RankRecord` each,
// and if something goes wrong a `Query` and a `SetupFailure`. `Answers` draws the `SetupDiagnosis`
// from the records. The protocol is in communicator/control/bootstrap.h.

#include <wigwag/store.h>

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/crypto/cipher.h"
#include "core/wire.h"
#include "rendezvous/bootstrap/setup_diagnosis.h"

namespace wigwag::detail::bootstrap {

// Why a rank cannot go on. A later one replaces an earlier one.
enum class Problem : std::uint8_t { kNone, kOtherSettings, kCannotConnect, kFailed, kDuplicate };

// What one rank keeps in the store during one set-up.
struct RankRecord {
  std::uint64_t nonce = 0;  // random
  std::int32_t size = 0;
  std::vector<std::string> settings{};  // which all ranks must share
  std::string name{};                   // "rank 2 (node-b, pid 4711)"
  std::uint64_t meshId = 0;             // these two as in its connect::Endpoint
  std::uint64_t networkKey = 0;
  bool expectsOneHost = false;
  crypto::PublicKey publicKey{};
  // The nonces of the neighbours that it has seen. With each that has acknowledged it in turn, how
  // to reach this rank, encrypted for that neighbour.
  std::map<std::uint64_t, std::string> acknowledged{};
  std::uint64_t answered = 0;  // the id of the latest query that it has read
  std::int32_t awaited = -1;   // then, in an allgather after the first
  Problem problem = Problem::kNone;
  std::string error{};  // with kCannotConnect and kFailed
};

// Asks all ranks to show that they are running. The default stands for none.
struct Query {
  std::uint64_t id = 0;
  std::int64_t asker = 0;
  std::uint64_t askerNonce = 0;         // 0 if it will read no answers
  std::chrono::milliseconds timeout{};  // not zero if the asker has waited that out
};

// Ends the set-up on every rank that reads it.
struct SetupFailure {
  std::uint64_t id = 0;  // that of the query, or the nonce of the rank that has died or given up
  std::int32_t size = 0;
  SetupDiagnosis diagnosis{};
  // One more than that of the failure before it in the store. So a second failure of an earlier
  // set-up, written late, is not taken for one of the next.
  std::uint64_t generation = 1;

  void write(WireWriter& writer) const;
  static SetupFailure read(WireReader& reader);
};

// Reads and writes these in a store. Each set-up uses the same keys, so a store does not grow. A
// malformed value reads as absent.
class RendezvousKeys {
 public:
  explicit RendezvousKeys(std::shared_ptr<Store> store) : store_(std::move(store)) {}

  std::optional<RankRecord> readRecord(int rank);
  void publishRecord(int rank, const RankRecord& record);

  Query readQuery();
  void publishQuery(const Query& query);

  // A number that the asker of a query keeps changing. It has a key of its own, so that one which
  // is written late does not bring an earlier query back.
  std::uint64_t readHeartbeat();
  void publishHeartbeat(std::uint64_t heartbeat);

  std::optional<SetupFailure> readFailure();
  void publishFailure(const SetupFailure& failure);
  // The key and the value that `publishFailure` would set.
  static std::pair<std::string, std::string> entryOf(const SetupFailure& failure);

 private:
  std::shared_ptr<Store> store_;
};

}  // namespace wigwag::detail::bootstrap
