// The side of the StoreAllgather that every rank but 0 has.

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "core/timing.h"
#include "core/wire.h"
#include "rendezvous/bootstrap/store_allgather.h"
#include "rendezvous/stores/stall_warning.h"

namespace wigwag::detail::bootstrap {
namespace {

class NonRootAllgather final : public StoreAllgather {
 public:
  explicit NonRootAllgather(const Args& args) : StoreAllgather(args) {}

 private:
  Gathered runRound(const std::string& part, Waiter& waiter) override {
    if (round_ == 0) {
      follow(keys_.readEpoch());
      staleResult_ = keys_.readResult(epoch_);
    }
    keys_.publishJoin(rank_, joinRecordOf(part));

    Deadline resultDeadline = Deadline::max();
    const Clock::duration checkInterval = size_ * timing::kBootstrapCheckPerRank;
    Deadline nextCheck = Clock::now() + std::max(checkInterval, timing::kBootstrapSlowRound);
    for (stores::StallWarning warning(stallWarningOf(options_));;) {
      pause(waiter);
      // Read these before the result: once that is out, the next epoch may overwrite them.
      const EpochRecord latest = round_ == 0 ? keys_.readEpoch() : epoch_;
      const bool checksOwnRecord = !duplicated_ && Clock::now() > nextCheck;
      if (checksOwnRecord) nextCheck = Clock::now() + checkInterval;
      const std::optional<JoinRecord> own = checksOwnRecord ? keys_.readJoin(rank_) : std::nullopt;
      // Whatever replaced this rank's record was written after it, so it is not stale.
      const bool isOverwritten = own && own->nonce != nonce_;
      if (auto gathered = takeResult()) {
        warning.end(waiter.waited());
        return std::move(*gathered);
      }
      if (const auto death = findDeath()) fail(*death);
      if (warning.isDue(waiter.waited()) && isRootAbsent(latest) && isLowestPresent())
        warning.log(describeStall(waiter.waited(), {0}));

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
        resultDeadline = Clock::now() + timing::kBootstrapResultWait + checkInterval;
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

  // Whether the store has no epoch, or only one that had ended before this rank came.
  bool isRootAbsent(const EpochRecord& latest) const {
    return round_ == 0 && latest.nonce == epoch_.nonce && (epoch_.nonce == 0 || staleResult_);
  }

  // Without rank 0, nothing proves that a record is fresh. So a rank counts as missing only if its
  // record is absent or plainly stale.
  bool seemsPresent(int rank) {
    const std::optional<JoinRecord> join = keys_.readJoin(rank);
    return join && join->epoch == epoch_.nonce && join->round == 0;
  }

  bool isLowestPresent() {
    for (int rank = rank_ - 1; rank > 0; --rank) {
      if (seemsPresent(rank)) return false;
    }
    return true;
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

  Gathered decryptPage(const RoundPage& page, std::size_t place) {
    const auto plainText = [](const std::optional<CipherKey>& key, const std::string& bytes) {
      std::optional<std::string> text = key ? decrypt(*key, bytes) : std::nullopt;
      if (!text) throw SetupError("set-up: the store has changed what rank 0 published");
      return std::move(*text);
    };
    if (round_ == 0) {
      const std::string key = plainText(sharedKey_, page.members[place].groupKey);
      groupKey_ = WireReader(key).get<CipherKey>();
    }
    for (std::size_t index = 0; index < page.members.size(); ++index)
      confirmPeer(rank_ - place + index, page.members[index].nonce);
    return readParts(plainText(groupKey_, page.parts), place);
  }

  std::optional<Gathered> takeResult() {
    const std::optional<RoundResult> result = keys_.readResult(epoch_);
    if (!result || result == staleResult_) return std::nullopt;
    if (!result->failure.empty()) fail({result->failure, result->blamed});
    // An epoch of fewer ranks may come before the one that this rank is waiting for.
    if (result->round < round_ || rank_ >= epoch_.size) return std::nullopt;

    const RoundPage page = keys_.readPage(epoch_, *result, rank_);
    const std::size_t place = static_cast<std::size_t>(rank_) % result->ranksPerPage;
    if (result->round == round_ && epoch_.size == size_ && place < page.members.size() &&
        page.members[place].nonce == nonce_) {
      return decryptPage(page, place);
    }
    requestAbort(AbortRequest::Cause::kDuplicate);
    SetupDiagnosis diagnosis;
    diagnosis.addDuplicates({rank_});
    fail(diagnosis);
  }

  SetupDiagnosis diagnoseWithoutRoot() {
    SetupDiagnosis diagnosis;
    std::vector<int> missing{0};
    const Deadline stop = Clock::now() + timing::kBootstrapScanTime;
    for (int rank = 1; round_ == 0 && rank < size_ && Clock::now() < stop; ++rank) {
      if (rank != rank_ && !seemsPresent(rank)) missing.push_back(rank);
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

  void publishInterrupt() override { requestAbort(AbortRequest::Cause::kInterrupt); }

  std::optional<CipherKey> sharedKey_;      // with the rank 0 of `epoch_`, if there is one
  std::optional<RoundResult> staleResult_;  // what was there before this rank joined
  bool duplicated_ = false;
};

}  // namespace

std::unique_ptr<StoreAllgather> StoreAllgather::makeNonRoot(const Args& args) {
  return std::make_unique<NonRootAllgather>(args);
}

}  // namespace wigwag::detail::bootstrap
