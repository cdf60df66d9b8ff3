#pragma once

// How ranks that share only a store get connections to their neighbours, run allgathers on them,
// and learn why if that fails. No rank leads, and a group of any size takes the same steps.
//
// Meeting. Each rank keeps a record with a random nonce in the store, and *acknowledges* there the
// nonces that it finds under its neighbours' keys. Any record may be left from an earlier run, so a
// neighbour counts as running only once it has acknowledged this rank. Then each writes its
// `Address`, which holds the secret that admits a caller, encrypted for the other. A rank opens
// listeners only for a neighbour whose address it has, and so never for an earlier run.
//
// A rank polls only the ranks before and after it. The other addresses travel on the connections:
// a rank passes the address of its neighbour at -d to the one at +d, and the other way round, which
// connects the neighbours at 2d. While it has to wait, a rank also *scans* the keys of all the
// neighbours that it lacks. So those that have arrived connect around those that have not, and see
// each other die.
//
// Failing. Any `SetupFailure` ends the set-up for all, each with the first that it hears of. It
// goes to the store, for the ranks that are not connected, and is passed on over the connections. A
// rank that sees a neighbour end, or gives up itself, publishes it at once. Any other cause takes a
// view of all ranks. A rank that has timed out or has a `Problem` publishes a `Query`, which every
// rank answers in its record. The rank whose query stays in the store reads all records, and
// publishes what they show.
//
// Slow ranks. After a timeout, the asker waits for the answers of the ranks that have arrived: for
// the link timeout, or until none has come for another timeout. A new query would void the answers,
// so no other rank asks while the asker's heartbeats go on and nothing else moves. The asker reads
// the records in batches, and so keeps up its heartbeats and its own set-up however slow the store
// is.
//
// A rank needs the store until its first allgather has ended, and after that only to report a
// failure. A store that closes in between is no error, since its server may have finished. If the
// rank then times out, it cannot ask the others, so it names the one that it waits for.

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "communicator/control/allgather.h"
#include "core/clock.h"
#include "rendezvous/bootstrap/answers.h"
#include "rendezvous/bootstrap/rendezvous_keys.h"

namespace wigwag::detail::control {

class Bootstrap {
 public:
  using Problem = bootstrap::Problem;
  using Record = bootstrap::RankRecord;

  // How to reach a rank.
  struct Address {
    int rank = 0;
    std::uint64_t nonce = 0;
    std::uint32_t version = 0;  // grows as the rank opens listeners
    std::string name{};         // these two as in its record
    std::uint64_t networkKey = 0;
    std::string endpoint{};  // only the driver reads it
  };

  struct Environment {
    // With the key that this rank shares with another. Each gives an empty string if it cannot.
    std::function<std::string(const Record& to, std::string_view text)> encrypt;
    std::function<std::string(int rank, const Record& from, std::string_view bytes)> decrypt;
    // Whether the owner of a record certainly listens no more.
    std::function<bool(const Record&)> isGone;
  };

  // To be read in this order: the records, the query if it is a scan, and the failure if it is a
  // scan or any record is there. A rank that has begun its next set-up is then never taken for
  // one of this set-up, since the failure that ended this one was published before its record.
  struct Reads {
    std::vector<int> ranks;
    bool isScan = false;
    bool wantsHeartbeat = false;  // at any point
  };
  struct Values {
    std::map<int, Record> records{};
    bootstrap::Query query{};
    std::optional<bootstrap::SetupFailure> failure{};
    std::optional<std::uint64_t> heartbeat{};
  };

  // To be written, and then sent, in this order.
  struct Output {
    std::optional<bootstrap::Query> query;
    std::optional<std::uint64_t> heartbeat;
    std::optional<Record> record;
    std::optional<bootstrap::SetupFailure> failure;
    std::vector<Allgather::Message> messages;
    std::vector<int> absent;  // for `findAbsent`
  };

  // A fresh store can hold nothing of an earlier run.
  Bootstrap(int rank, Record own, bool isStoreFresh, std::chrono::milliseconds linkTimeout,
            Environment environment);
  Bootstrap(const Bootstrap&) = delete;
  Bootstrap& operator=(const Bootstrap&) = delete;

  // Each rank gives a part to all, equally often and at least twice. So when one goes on to its
  // next set-up, all have finished the first allgather, and need their records no more.
  void startAllgather(std::string part, std::chrono::milliseconds timeout, Clock::time_point now);
  bool hasParts() const { return isGathering_ && !allgather_.awaited(); }
  std::vector<std::string> takeParts();
  const std::optional<bootstrap::SetupFailure>& failure() const { return failure_; }
  // That of a failure which this rank published now. It is known from the first `onValues` on.
  std::uint64_t nextGeneration() const { return latestGeneration_ + 1; }
  // Whether the failure came from a query, and so has taken this rank's problem into account.
  bool isFailureOfQuery() const { return failure_ && failure_->id == own_.answered; }
  // Whether the failure is the one given to `noteStoreError`.
  bool isFailureOfStore() const { return isFailureOfStore_; }
  bool hasTimedOut(Clock::time_point now) const { return now >= deadline_; }

  // The connections. The driver listens for the rank of each new address, and dials it if that
  // rank listens for this one.
  std::vector<Address> takeNewAddresses();
  void setEndpoint(std::string endpoint);
  void noteDialled(int rank) { neighbours_.at(rank).isDialled = true; }
  void receive(std::string_view message);
  // Nothing more will come from it. Without `isDeath`, it may only have stopped listening.
  void noteEnd(int rank, bool isDeath);

  // This rank.
  void noteProblem(Problem problem, std::string error = {});
  // `stored` is the failure that the store has now.
  void giveUp(bootstrap::SetupDiagnosis diagnosis,
              const std::optional<bootstrap::SetupFailure>& stored);
  // Has the lowest rank that is running find out for whom it waits.
  void findAbsent() { wantsAbsent_ = true; }

  // The store. `onValues` follows each `takeReads` that gave something.
  std::optional<Reads> takeReads(Clock::time_point now);
  void onValues(Values values);
  Deadline nextReads() const;
  // A request has failed. The driver makes no more, and goes on as if they had found nothing.
  void noteStoreError(bootstrap::SetupDiagnosis error, Clock::time_point now);

  // Due after any of the above.
  Output takeOutput();

 private:
  enum class Kind : std::uint8_t { kAddresses, kParts, kFailure };
  enum class End : std::uint8_t { kNone, kGone, kDeath, kExplained };

  struct Neighbour {
    std::optional<Record> record;
    bool wasRead = false;
    bool isOfThisRun = false;  // the record was written since this rank began
    bool isRunning = false;    // it has acknowledged this rank
    std::uint32_t encryptedVersion = 0;
    std::optional<Address> address;  // its nonce never changes
    bool isAddressNew = false;
    bool isDialled = false;
    const Neighbour* opposite = nullptr;  // the one whose address it is passed, if any
    std::uint32_t sentVersion = 0;        // of this rank's address
    std::uint32_t passedVersion = 0;
    End end = End::kNone;
  };

  // What this rank will publish, unless it finds another failure in the store.
  struct Suspicion {
    bootstrap::SetupFailure failure;
    Deadline due{};
    std::optional<int> suspect{};  // if its record may yet give a better reason
  };

  // One reading of the records of all ranks.
  struct Pass {
    Clock::time_point start;
    int nextRank = 0;
    std::map<int, Record> records{};
  };

  struct StoreError {
    bootstrap::SetupDiagnosis diagnosis;
    bool mayHaveFinished;  // its server
  };

  int rankAt(int distance) const { return (rank_ + own_.size + distance) % own_.size; }
  bool agreesWith(const Record& other) const;
  bool awaitsNextRanks() const;
  int awaitedRank() const { return allgathersEnded_ > 0 ? allgather_.awaited().value_or(-1) : -1; }
  bool needsStore(Clock::time_point now) const;
  bool isQueryFresh() const { return query_.id != 0 && query_.id != earlierQuery_; }
  bool isQueryAboutTimeout() const { return isQueryFresh() && query_.timeout.count() != 0; }

  bool adopt(const std::optional<bootstrap::SetupFailure>& stored);
  void learn(Address address);
  void readNeighbour(int rank, Neighbour& neighbour, const Record* record);
  void suspectEnded(Clock::time_point now);
  void failWithoutStore(const StoreError& error);
  void checkOwnRecord(const Record* stored);
  void publish(bootstrap::SetupFailure failure);

  // In bootstrap_query.cc.
  timing::Duration answerTime() const;
  bool isAsker() const;
  bool areAnswersDue() const;
  void readAnswers(std::map<int, Record> records);
  bool isDiagnosisDue(const bootstrap::Answers& answers, Clock::time_point readSince) const;
  std::string describeEarlierRun(const std::map<int, Record>& records) const;
  void noteQuery(const bootstrap::Query& query);
  bool hasAskerStopped() const;
  void ask();
  void answer();

  WireWriter startMessage(Kind kind) const;
  void sendAddresses();
  void advanceAllgather();

  const int rank_;
  const bool isStoreFresh_;
  const std::chrono::milliseconds linkTimeout_;
  const Environment environment_;
  Record own_;
  bool hasRecordChanged_ = false;
  Address address_;
  std::map<int, Neighbour> neighbours_;
  Output output_;

  Allgather allgather_;
  std::optional<std::string> part_;  // until the allgather can begin
  bool isGathering_ = false;
  int allgathersEnded_ = 0;
  std::chrono::milliseconds timeout_{};
  Clock::time_point start_;
  Deadline deadline_ = Deadline::max();

  Reads reads_;
  Clock::time_point readAt_;    // before the latest reads
  Clock::time_point lastNews_;  // of a neighbour, whose next step will follow soon
  bool hasRead_ = false;
  bool hasGotAddresses_ = false;  // in a message, since the last scan
  Deadline nextScan_;

  // What was in the store at first.
  std::uint64_t earlierQuery_ = 0;
  std::optional<bootstrap::SetupFailure> earlierFailure_;

  std::uint64_t latestGeneration_ = 0;  // the highest that it has seen there
  bootstrap::Query query_;
  Clock::time_point querySeenAt_;
  std::uint64_t heartbeat_ = 0;
  Clock::time_point heartbeatSeenAt_;
  std::uint64_t queriesAsked_ = 0;
  std::optional<Pass> pass_;
  int ranksToAsk_;
  int answerCount_ = 0;
  Clock::time_point lastAnswerAt_;
  bool wantsAbsent_ = false;

  std::optional<Suspicion> suspicion_;
  std::optional<StoreError> storeError_;
  std::optional<bootstrap::SetupFailure> failure_;
  bool isFailureOfStore_ = false;
  bool hasSentFailure_ = false;
};

}  // namespace wigwag::detail::control
