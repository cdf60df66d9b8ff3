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
#include <map>
#include <optional>
#include <utility>

#include "core/cipher.h"
#include "core/names.h"
#include "core/os/system.h"
#include "core/timing.h"
#include "core/wait.h"
#include "core/wire.h"
#include "rendezvous/bootstrap/rendezvous_keys.h"

namespace wigwag::detail::bootstrap {
namespace {

// How far past its own size rank 0 looks for ranks that were told a greater one.
constexpr int kMaxSurplusRanks = 1024;

// One rank's input to a round, in the clear.
struct Contribution {
  std::uint64_t nonce = 0;  // 0 until it has arrived
  int size = 0;
  std::string part;
};

// One rank's side of the rounds that set up one communicator.
class StoreAllgather {
 public:
  StoreAllgather(std::shared_ptr<Store> store, int rank, int size, Options options,
                 BootstrapObserver* observer)
      : keys_(std::move(store)),
        rank_(rank),
        size_(size),
        options_(std::move(options)),
        observer_(observer) {}
  StoreAllgather(const StoreAllgather&) = delete;
  StoreAllgather& operator=(const StoreAllgather&) = delete;
  virtual ~StoreAllgather() = default;

  std::vector<std::string> exchange(const std::string& part) {
    if (part.size() > kMaxPartBytes) {
      throw ArgumentError(fmt::format("set-up: a rank may share {} bytes at a time, not {}",
                                      kMaxPartBytes, part.size()));
    }
    Waiter waiter = makeWaiter();
    std::vector<std::string> parts;
    if (round_ == 0 && observer_ != nullptr) observer_->attend(nonce_);
    for (Contribution& join : runRound(part, waiter)) {
      confirmPeer(parts.size(), join.nonce);
      parts.push_back(std::move(join.part));
    }
    ++round_;
    return parts;
  }

 protected:
  virtual std::vector<Contribution> runRound(const std::string& part, Waiter& waiter) = 0;
  virtual void reportInterrupt() = 0;

  Waiter makeWaiter() const {
    timing::PollRate rate = timing::kStorePoll;
    const auto perRank =
        rank_ == 0 ? timing::kBootstrapRootPausePerRank : timing::kBootstrapPausePerRank;
    rate.shortest = std::max(size_ * perRank, timing::kMemoryPoll.shortest);
    rate.longest = std::max(rate.longest, std::min(rate.shortest, timing::kBootstrapLongestPause));
    return Waiter(deadlineAfter(options_.timeout), options_.interruptCheck, rate);
  }

  void confirmPeer(std::size_t rank, std::uint64_t nonce) {
    if (round_ == 0 && observer_ != nullptr) observer_->confirmPeer(static_cast<int>(rank), nonce);
  }

  std::optional<SetupDiagnosis> findDeath() {
    return observer_ != nullptr ? observer_->findDeath() : std::nullopt;
  }

  void pause(Waiter& waiter) {
    try {
      waiter.pause();
    } catch (...) {
      try {
        reportInterrupt();
      } catch (const std::exception&) {
        // The interrupt matters more.
      }
      throw;
    }
  }

  std::string describeAbsence(std::chrono::milliseconds timeout) const {
    return (round_ == 0 ? "did not arrive within " : "arrived, but then did not answer for ") +
           describeSeconds(timeout);
  }

  [[noreturn]] void fail(const SetupDiagnosis& diagnosis) const { diagnosis.raise(rank_, size_); }

  RendezvousKeys keys_;
  const int rank_;
  const int size_;
  const Options options_;
  BootstrapObserver* const observer_;
  const std::uint64_t nonce_ = os::randomId();
  const KeyPair keyPair_;
  CipherKey groupKey_{};  // from the end of the first round
  EpochRecord epoch_;
  int round_ = 0;
};

class RootAllgather final : public StoreAllgather {
 public:
  using StoreAllgather::StoreAllgather;

 private:
  std::vector<Contribution> runRound(const std::string& part, Waiter& waiter) override {
    if (round_ == 0) {
      groupKey_ = makeCipherKey();
      epoch_ = {nonce_, size_, keys_.readEpoch().serial + 1, keyPair_.publicKey()};
      keys_.publishEpoch(epoch_);
    }
    joins_.assign(size_, Contribution{});
    joins_[0] = {nonce_, size_, part};
    present_ = 1;
    lastArrival_ = Clock::now();

    for (;; pause(waiter)) {
      const bool slow = waiter.waited() > timing::kBootstrapSlowRound || waiter.expired();
      bool mustEnd = waiter.expired();
      if (slow || round_ > 0) mustEnd |= handleAbortRequest();
      gather(/*pastGaps=*/slow || mustEnd);
      const bool complete = present_ == joins_.size();
      if (slow || complete) checkForOtherRoot();

      const bool mustFail = duplicated_ || sizesDiffer_ || !interrupted_.empty();
      if (complete && !mustFail) break;
      if (const auto death = mustFail ? std::nullopt : findDeath()) publishAndFail(*death);
      if (mustEnd ||
          (mustFail && (complete || round_ > 0 ||
                        Clock::now() - lastArrival_ > timing::kBootstrapStragglerWait))) {
        publishAndFail(diagnose(/*timedOut=*/mustEnd && interrupted_.empty()));
      }
    }
    publishContents();
    return std::move(joins_);
  }

  void publishContents() {
    RoundContents contents;
    WireWriter parts;
    for (const Contribution& join : joins_) {
      contents.members.push_back({join.nonce, {}});
      parts.putString(join.part);
    }
    for (const auto& [rank, key] : std::exchange(sharedKeys_, {}))
      contents.members[rank].groupKey = encrypt(key, WireWriter().put(groupKey_).bytes());
    contents.parts = encrypt(groupKey_, parts.bytes());
    keys_.publishContents(epoch_, round_, contents);
  }

  // Nothing unless the rank has published a sound record for this round.
  std::optional<Contribution> readContribution(std::size_t rank) {
    const std::optional<JoinRecord> join = keys_.readJoin(static_cast<int>(rank));
    if (!join || join->epoch != nonce_ || join->round != round_) return std::nullopt;
    const std::optional<CipherKey> key =
        round_ == 0 ? keyPair_.sharedKey(join->publicKey) : groupKey_;
    std::optional<std::string> part = key ? decrypt(*key, join->part) : std::nullopt;
    if (!part) return std::nullopt;
    if (round_ == 0) sharedKeys_[rank] = *key;
    return Contribution{join->nonce, join->size, std::move(*part)};
  }

  // Stopping at the first gap keeps the reads of a healthy round near one for each rank.
  void gather(bool pastGaps) {
    for (std::size_t rank = 1; rank < joins_.size(); ++rank) {
      if (joins_[rank].nonce != 0) continue;
      std::optional<Contribution> join = readContribution(rank);
      if (!join) {
        if (pastGaps) continue;
        return;
      }
      if (join->size != size_) {
        sizesDiffer_ = true;
        const int claimedSize = std::clamp(join->size, size_, size_ + kMaxSurplusRanks);
        joins_.resize(std::max<std::size_t>(joins_.size(), claimedSize));
      }
      confirmPeer(rank, join->nonce);
      joins_[rank] = std::move(*join);
      ++present_;
      lastArrival_ = Clock::now();
    }
  }

  // Returns whether the round must end now, because a rank has timed out or was interrupted.
  bool handleAbortRequest() {
    const std::optional<AbortRequest> request = keys_.readAbortRequest(epoch_);
    if (!request) return false;
    if (request->cause == AbortRequest::Cause::kDuplicate) {
      duplicated_ = true;
      return false;
    }
    if (request->rank >= static_cast<int>(joins_.size())) return false;
    if (request->cause == AbortRequest::Cause::kInterrupt) interrupted_ = {request->rank};
    if (request->round != round_) return !interrupted_.empty();
    timeout_ = request->timeout;
    return true;
  }

  // Fails if a second rank 0 has begun another epoch. Ranks in their first round follow that later
  // epoch, so the other rank 0 is the one to tell them. This process may be serving the store, so
  // it stays until that is done.
  void checkForOtherRoot() {
    const EpochRecord latest = keys_.readEpoch();
    if (latest.nonce == 0) keys_.publishEpoch(epoch_);
    if (latest.nonce == nonce_ || latest.nonce == 0) return;
    keys_.requestAbort({latest.nonce, 0, 0, AbortRequest::Cause::kDuplicate});
    SetupDiagnosis diagnosis;
    diagnosis.addDuplicates({0});
    if (round_ > 0) publishAndFail(diagnosis);
    for (Waiter waiter = makeWaiter().limitedTo(timing::kBootstrapDuplicateRootWait);
         !waiter.expired(); waiter.pause()) {
      const std::optional<RoundResult> result = keys_.readResult(latest);
      if (result && !result->failure.empty()) fail({result->failure, result->blamed});
    }
    fail(diagnosis);
  }

  SetupDiagnosis diagnose(bool timedOut) {
    std::vector<int> missing;
    std::vector<int> duplicated;
    std::map<int, std::vector<int>> ranksBySize;
    for (int rank = 0; rank < static_cast<int>(joins_.size()); ++rank) {
      const bool present = joins_[rank].nonce != 0;
      if (present) ranksBySize[joins_[rank].size].push_back(rank);
      if (keys_.isDuplicated(epoch_, rank)) {
        duplicated.push_back(rank);
      } else if (!present) {
        missing.push_back(rank);
      }
    }
    int usualSize = size_;
    for (const auto& [size, ranks] : ranksBySize) {
      if (ranks.size() > ranksBySize.at(usualSize).size()) usualSize = size;
    }

    SetupDiagnosis diagnosis;
    diagnosis.add(interrupted_, "was interrupted");
    diagnosis.addDuplicates(duplicated);
    for (const auto& [size, ranks] : ranksBySize) {
      if (size == usualSize) continue;
      diagnosis.add(ranks, fmt::format("gave the size as {}, but {} as {}", size,
                                       describeRanks(ranksBySize.at(usualSize)), usualSize));
    }
    std::erase_if(missing, [&](int rank) { return rank >= usualSize; });
    if (timedOut) {
      diagnosis.add(missing, describeAbsence(timeout_));
    } else if (round_ == 0 && interrupted_.empty()) {
      diagnosis.add(missing, "had not arrived by then");
    }
    if (diagnosis.text.empty()) diagnosis.text = "another job is using the same store";
    return diagnosis;
  }

  [[noreturn]] void publishAndFail(const SetupDiagnosis& diagnosis) {
    keys_.publishResult(epoch_, {.failure = diagnosis.text, .blamed = diagnosis.blamed});
    fail(diagnosis);
  }

  void reportInterrupt() override {
    keys_.publishResult(epoch_, {.failure = "rank 0 was interrupted", .blamed = {0}});
  }

  std::vector<Contribution> joins_;
  std::map<std::size_t, CipherKey> sharedKeys_;  // with each rank, during the first round
  std::size_t present_ = 0;
  Clock::time_point lastArrival_;
  bool duplicated_ = false;
  bool sizesDiffer_ = false;
  std::vector<int> interrupted_;
  std::chrono::milliseconds timeout_ = options_.timeout;  // or that of a rank that ran out first
};

class NonRootAllgather final : public StoreAllgather {
 public:
  using StoreAllgather::StoreAllgather;

 private:
  std::vector<Contribution> runRound(const std::string& part, Waiter& waiter) override {
    if (round_ == 0) {
      follow(keys_.readEpoch());
      staleResult_ = keys_.readResult(epoch_);
    }
    keys_.publishJoin(rank_, joinRecordOf(part));

    Deadline resultDeadline = Deadline::max();
    for (;;) {
      pause(waiter);
      // Read these before the result: once that is out, the next epoch may overwrite them.
      const EpochRecord latest = round_ == 0 ? keys_.readEpoch() : epoch_;
      const bool checksOwnRecord = !duplicated_ && waiter.waited() > timing::kBootstrapSlowRound;
      const std::optional<JoinRecord> own = checksOwnRecord ? keys_.readJoin(rank_) : std::nullopt;
      // Whatever replaced this rank's record was written after it, so it is not stale.
      const bool isOverwritten = own && own->nonce != nonce_;
      if (auto joins = takeResult()) return std::move(*joins);
      if (const auto death = findDeath()) fail(*death);

      if (latest.nonce != epoch_.nonce) {
        duplicated_ |= isOverwritten;
        follow(latest);
        staleResult_.reset();
        resultDeadline = Deadline::max();
        if (duplicated_) requestAbort(AbortRequest::Cause::kDuplicate);
        keys_.publishJoin(rank_, joinRecordOf(part));
      } else if (isOverwritten) {
        duplicated_ = true;
        requestAbort(AbortRequest::Cause::kDuplicate);
      } else if (checksOwnRecord && !own) {
        keys_.publishJoin(rank_, joinRecordOf(part));
      }
      if (!waiter.expired()) continue;
      if (resultDeadline == Deadline::max()) {
        resultDeadline = Clock::now() + timing::kBootstrapResultWait;
        requestAbort(AbortRequest::Cause::kTimeout);
      } else if (Clock::now() > resultDeadline) {
        fail(diagnoseWithoutRoot());
      }
    }
  }

  void follow(const EpochRecord& epoch) {
    epoch_ = epoch;
    sharedKey_ = keyPair_.sharedKey(epoch.publicKey);
  }

  JoinRecord joinRecordOf(const std::string& part) const {
    const std::optional<CipherKey> key = round_ == 0 ? sharedKey_ : groupKey_;
    return {epoch_.nonce,
            nonce_,
            size_,
            round_,
            keyPair_.publicKey(),
            key ? encrypt(*key, part) : std::string()};
  }

  std::vector<Contribution> decryptContents(const RoundContents& contents) {
    const auto plainText = [](const std::optional<CipherKey>& key, const std::string& bytes) {
      std::optional<std::string> text = key ? decrypt(*key, bytes) : std::nullopt;
      if (!text) throw SetupError("set-up: the store has changed what rank 0 published");
      return std::move(*text);
    };
    if (round_ == 0) {
      const std::string key = plainText(sharedKey_, contents.members[rank_].groupKey);
      groupKey_ = WireReader(key).get<CipherKey>();
    }
    const std::string parts = plainText(groupKey_, contents.parts);
    WireReader reader(parts);
    std::vector<Contribution> joins;
    for (const RoundContents::Member& member : contents.members)
      joins.push_back({member.nonce, size_, reader.getString()});
    return joins;
  }

  std::optional<std::vector<Contribution>> takeResult() {
    const std::optional<RoundResult> result = keys_.readResult(epoch_);
    if (!result || result == staleResult_) return std::nullopt;
    if (!result->failure.empty()) fail({result->failure, result->blamed});
    // An epoch of fewer ranks may come before the one that this rank is waiting for.
    if (result->round < round_ || rank_ >= epoch_.size) return std::nullopt;

    const RoundContents contents = keys_.readContents(epoch_, *result);
    if (result->round == round_ && std::ssize(contents.members) == size_ &&
        contents.members[rank_].nonce == nonce_) {
      return decryptContents(contents);
    }
    requestAbort(AbortRequest::Cause::kDuplicate);
    SetupDiagnosis diagnosis;
    diagnosis.addDuplicates({rank_});
    fail(diagnosis);
  }

  // Without rank 0, nothing proves that a record is fresh. So a rank counts as missing only if its
  // record is absent or plainly stale.
  SetupDiagnosis diagnoseWithoutRoot() {
    SetupDiagnosis diagnosis;
    std::vector<int> missing{0};
    const Deadline stop = Clock::now() + timing::kBootstrapScanTime;
    for (int rank = 1; round_ == 0 && rank < size_ && Clock::now() < stop; ++rank) {
      const std::optional<JoinRecord> join = keys_.readJoin(rank);
      const bool there = join && join->epoch == epoch_.nonce && join->round == 0;
      if (!there && rank != rank_) missing.push_back(rank);
    }
    diagnosis.add(missing, describeAbsence(options_.timeout));
    if (duplicated_) diagnosis.addDuplicates({rank_});

    if (round_ > 0 || epoch_.nonce == 0) return diagnosis;
    if (staleResult_ && !staleResult_->failure.empty()) {
      diagnosis.text +=
          ". The last set-up in this store had already failed: " + staleResult_->failure;
    } else if (epoch_.size != size_) {
      diagnosis.text +=
          fmt::format(". The last rank 0 to use this store gave the size as {}", epoch_.size);
    } else if (staleResult_) {
      diagnosis.text += fmt::format(
          ". The last set-up in this store went ahead with another process as rank {}", rank_);
    }
    return diagnosis;
  }

  void requestAbort(AbortRequest::Cause cause) {
    keys_.requestAbort({epoch_.nonce, round_, rank_, cause, options_.timeout});
  }

  void reportInterrupt() override { requestAbort(AbortRequest::Cause::kInterrupt); }

  std::optional<CipherKey> sharedKey_;      // with the rank 0 of `epoch_`, if there is one
  std::optional<RoundResult> staleResult_;  // what was there before this rank joined
  bool duplicated_ = false;
};

}  // namespace

Exchange allgatherThrough(std::shared_ptr<Store> store, int rank, int size, const Options& options,
                          BootstrapObserver* observer) {
  if (!store) throw ArgumentError("a communicator needs a store, but got a null pointer");
  if (rank < 0 || rank >= size) {
    throw ArgumentError(fmt::format("set-up: there is no rank {} in a size of {}", rank, size));
  }
  std::shared_ptr<StoreAllgather> allgather;
  if (rank == 0) {
    allgather = std::make_shared<RootAllgather>(std::move(store), rank, size, options, observer);
  } else {
    allgather = std::make_shared<NonRootAllgather>(std::move(store), rank, size, options, observer);
  }
  return [allgather](const std::string& part) { return allgather->exchange(part); };
}

}  // namespace wigwag::detail::bootstrap
