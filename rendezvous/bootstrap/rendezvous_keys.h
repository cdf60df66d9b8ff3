#pragma once

#include <wigwag/store.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "core/cipher.h"

namespace wigwag::detail::bootstrap {

// The most that the bootstrap puts under one key. Torch's TCPStore takes 8 MiB.
inline constexpr std::size_t kMaxPartBytes = std::size_t{4} << 20;

// An epoch is the set-up of one communicator. Rank 0 begins it with this record, and the records
// below name it by its nonce. The default stands for "none yet".
struct EpochRecord {
  std::uint64_t nonce = 0;
  std::int32_t size = 0;
  std::uint32_t serial = 0;  // one more than that of the epoch before
  PublicKey publicKey{};     // rank 0's, made for this epoch
};

// One rank's input to one round of the allgather.
struct JoinRecord {
  std::uint64_t epoch = 0;  // shows that the record is not left from an earlier run
  std::uint64_t nonce = 0;  // the rank's own, for the whole epoch
  std::int32_t size = 0;
  std::int32_t round = 0;
  PublicKey publicKey{};  // the rank's own, for the whole epoch
  // Encrypted: in the first round with the key that the rank shares with rank 0, and later with the
  // group's key. Empty while there is no epoch.
  std::string part;
};

// What a complete round gives to some consecutive ranks. A rank reads only its own page.
struct RoundPage {
  struct Member {
    std::uint64_t nonce = 0;
    // In the first round: the group's key, encrypted with the one that this rank shares with rank
    // 0.
    std::string groupKey;
  };

  std::vector<Member> members;
  std::string parts;  // what these ranks get, encrypted with the group's key
};

// Rank 0's result of a round. It is polled, so all but a single short page lie in slices under
// other keys.
struct RoundResult {
  std::int32_t round = 0;
  std::string failure{};  // empty if the round is complete
  std::vector<int> blamed{};
  std::uint32_t ranksPerPage = 1;
  std::uint32_t slices = 0;  // of each page
  std::string onlyPage{};

  friend bool operator==(const RoundResult&, const RoundResult&) = default;
};

// A rank's request that rank 0 end the round with a failure.
struct AbortRequest {
  enum class Cause : std::int64_t { kTimeout, kDuplicate, kInterrupt };
  std::uint64_t epoch = 0;
  std::int32_t round = 0;
  std::int32_t rank = 0;
  Cause cause = Cause::kTimeout;
  std::chrono::milliseconds timeout{};
};

// Where a rank accepts the connections by which others notice its death during set-up.
struct AddressRecord {
  std::uint64_t nonce = 0;  // that of its JoinRecords
  std::int32_t size = 0;
  std::uint32_t version = 0;  // grows each time that the record is published
  std::string endpoint;       // empty if the rank has had to stop listening
};

// Says that a rank has died since it arrived.
struct DeathRecord {
  std::uint64_t nonce = 0;  // that of its JoinRecords
  std::int32_t size = 0;
  std::int32_t rank = 0;
  std::string cause;
};

// Reads and writes the bootstrap's records in a store. The keys are few and are used again, so a
// store does not grow with the epochs that it has served. A malformed value reads as absent.
class RendezvousKeys {
 public:
  explicit RendezvousKeys(std::shared_ptr<Store> store) : store_(std::move(store)) {}

  EpochRecord readEpoch();
  void publishEpoch(const EpochRecord& epoch);

  std::optional<JoinRecord> readJoin(int rank);
  void publishJoin(int rank, const JoinRecord& join);

  std::optional<RoundResult> readResult(const EpochRecord& epoch);
  // Of a result that is no failure.
  RoundPage readPage(const EpochRecord& epoch, const RoundResult& result, int rank);
  void publishResult(const EpochRecord& epoch, const RoundResult& result);
  // All pages but the last have the same number of members.
  void publishPages(const EpochRecord& epoch, int round, const std::vector<RoundPage>& pages);

  // Only the latest request is kept, but each duplicated rank also sets a key of its own.
  std::optional<AbortRequest> readAbortRequest(const EpochRecord& epoch);
  void requestAbort(const AbortRequest& request);
  bool isDuplicated(const EpochRecord& epoch, int rank);

  std::optional<AddressRecord> readAddress(int rank);
  void publishAddress(int rank, const AddressRecord& address);

  // Only the latest is kept.
  std::optional<DeathRecord> readDeath();
  void publishDeath(const DeathRecord& death);
  // The key and the value that `publishDeath` would set.
  static std::pair<std::string, std::string> recordOf(const DeathRecord& death);

 private:
  std::shared_ptr<Store> store_;
};

}  // namespace wigwag::detail::bootstrap
