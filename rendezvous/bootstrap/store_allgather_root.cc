// Rank 0's side of the StoreAllgather.

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <utility>

#include "core/log.h"
#include "core/names.h"
#include "core/timing.h"
#include "core/wire.h"
#include "rendezvous/bootstrap/store_allgather.h"
#include "rendezvous/stores/stall_warning.h"

namespace wigwag::detail::bootstrap {
namespace {

// How far past its own size rank 0 looks for ranks that were told a greater one.
constexpr int kMaxSurplusRanks = 1024;

// About how much of a page is for single ranks. Smaller pages cost rank 0 more writes, and larger
// ones cost the store more bytes.
constexpr std::size_t kPageBytes = std::size_t{16} << 10;

// One rank's input to a round, in the clear.
struct Contribution {
  std::uint64_t nonce = 0;  // 0 until it has arrived
  int size = 0;
  std::string toAll;
  std::string toNeighbours;

  static Contribution of(std::uint64_t nonce, int size, std::string_view parts) {
    WireReader reader(parts);
    return {nonce, size, reader.getString(), reader.getString()};
  }
};

class RootAllgather final : public StoreAllgather {
 public:
  explicit RootAllgather(const Args& args)
      : StoreAllgather(args), neighboursOf_(args.neighboursOf) {}

 private:
  Gathered runRound(const std::string& parts, Waiter& waiter) override {
    if (round_ == 0) {
      groupKey_ = makeCipherKey();
      epoch_ = {nonce_, size_, keys_.readEpoch().serial + 1, keyPair_.publicKey()};
      keys_.publishEpoch(epoch_);
    }
    joins_.assign(size_, Contribution{});
    joins_[0] = Contribution::of(nonce_, size_, parts);
    present_ = 1;
    lastArrival_ = Clock::now();

    for (stores::StallWarning warning(stallWarningOf(options_));; pause(waiter)) {
      const bool slow = waiter.waited() > timing::kBootstrapSlowRound || waiter.expired();
      bool mustEnd = waiter.expired();
      if (slow || round_ > 0) mustEnd |= handleAbortRequest();
      gather(/*pastGaps=*/slow || mustEnd);
      const bool complete = present_ == joins_.size();
      if (slow || complete) checkForOtherRoot();

      const bool mustFail = duplicated_ || sizesDiffer_ || !interrupted_.empty();
      if (complete && !mustFail) {
        warning.end(waiter.waited());
        break;
      }
      if (slow && !complete && warning.isDue(waiter.waited()))
        warning.log(describeStall(waiter.waited(), missingRanks()));
      if (const auto death = mustFail ? std::nullopt : findDeath()) publishAndFail(*death);
      if (mustEnd ||
          (mustFail && (complete || round_ > 0 ||
                        Clock::now() - lastArrival_ > timing::kBootstrapStragglerWait))) {
        publishAndFail(diagnose(/*timedOut=*/mustEnd && interrupted_.empty()));
      }
    }
    return publishPages();
  }

  std::vector<int> missingRanks() const {
    std::vector<int> missing;
    for (int rank = 0; rank < size_; ++rank) {
      if (joins_[rank].nonce == 0) missing.push_back(rank);
    }
    return missing;
  }

  std::string writeRuns() const {
    WireWriter runs;
    for (auto first = joins_.begin(); first != joins_.end();) {
      const auto end = std::find_if(first, joins_.end(), [&](const Contribution& join) {
        return join.toAll != first->toAll;
      });
      runs.putString(first->toAll).put(static_cast<std::uint32_t>(end - first));
      first = end;
    }
    return runs.bytes();
  }

  std::string writeNeighboursOf(int rank) const {
    WireWriter parts;
    for (const int other : neighboursOf_ ? neighboursOf_(rank, size_) : std::vector<int>()) {
      const Contribution& join = joins_[other];
      if (!join.toNeighbours.empty()) parts.put(other).put(join.nonce).putString(join.toNeighbours);
    }
    return parts.bytes();
  }

  // Each page repeats the runs, so long runs make for few pages.
  Gathered publishPages() {
    constexpr std::size_t kMemberBytes = 80;  // a nonce and a key
    const std::string runs = writeRuns();
    const std::size_t fitting =
        (kPageBytes + runs.size()) / (kMemberBytes + writeNeighboursOf(0).size());
    const int ranksPerPage = static_cast<int>(std::clamp<std::size_t>(fitting, 1, joins_.size()));

    Gathered own;
    std::vector<RoundPage> pages;
    for (int first = 0; first < size_; first += ranksPerPage) {
      RoundPage& page = pages.emplace_back();
      WireWriter parts;
      parts.putString(runs);
      for (int rank = first; rank < std::min(first + ranksPerPage, size_); ++rank) {
        page.members.push_back({joins_[rank].nonce, {}});
        if (const auto key = sharedKeys_.extract(rank))
          page.members.back().groupKey = encrypt(key.mapped(), WireWriter().put(groupKey_).bytes());
        parts.putString(writeNeighboursOf(rank));
      }
      page.parts = encrypt(groupKey_, parts.bytes());
      if (first == 0) own = readParts(parts.bytes(), 0);
    }
    keys_.publishPages(epoch_, round_, pages);
    return own;
  }

  // Nothing unless the rank has published a sound record for this round.
  std::optional<Contribution> readContribution(std::size_t rank) {
    const std::optional<JoinRecord> join = keys_.readJoin(static_cast<int>(rank));
    if (!join || join->epoch != nonce_ || join->round != round_) return std::nullopt;
    const std::optional<CipherKey> key =
        round_ == 0 ? keyPair_.sharedKey(join->publicKey) : groupKey_;
    const std::optional<std::string> parts = key ? decrypt(*key, join->part) : std::nullopt;
    if (!parts) return std::nullopt;
    if (round_ == 0) sharedKeys_[rank] = *key;
    return Contribution::of(join->nonce, join->size, *parts);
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

  void publishInterrupt() override {
    keys_.publishResult(epoch_, {.failure = "rank 0 was interrupted", .blamed = {0}});
  }

  const decltype(Args::neighboursOf) neighboursOf_;
  std::vector<Contribution> joins_;
  std::map<std::size_t, CipherKey> sharedKeys_;  // with each rank, during the first round
  std::size_t present_ = 0;
  Clock::time_point lastArrival_;
  bool duplicated_ = false;
  bool sizesDiffer_ = false;
  std::vector<int> interrupted_;
  std::chrono::milliseconds timeout_ = options_.timeout;  // or that of a rank that ran out first
};

}  // namespace

std::unique_ptr<StoreAllgather> StoreAllgather::makeRoot(const Args& args) {
  return std::make_unique<RootAllgather>(args);
}

}  // namespace wigwag::detail::bootstrap
