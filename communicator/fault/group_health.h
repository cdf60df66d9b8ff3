#pragma once

// This folder finds out that a group has failed, names the cause, and tells every rank.
//
// `GroupHealth` holds one group's state: the calls made, the ranks that have left or died, and the
// first `Failure`. When a call times out or ranks disagree, it runs a `control::Diagnosis` to find
// the rank to blame. After a failure, `ShrinkAgreement` lets the survivors agree on who is left,
// and they form their group through a `ControlExchange`.
//
// The folder has no thread of its own. The mesh thread brings control messages and ticks, through
// the `ControlRouter`. The threads that drive calls report what they see, and ask whether to go on.

#include <wigwag/options.h>

#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "communicator/call/call_history.h"
#include "communicator/control/acknowledgements.h"
#include "communicator/control/diagnosis.h"
#include "communicator/fault/blocked_callers.h"
#include "communicator/fault/control_exchange.h"
#include "communicator/fault/control_handler.h"
#include "communicator/fault/failure.h"
#include "communicator/fault/shrink_agreement.h"
#include "communicator/setup/roster.h"
#include "communicator/status/activity.h"
#include "core/mutex.h"
#include "core/options_check.h"

namespace wigwag::detail::fault {

// Whether `rank` can finish the call only after every other rank has entered it.
bool needsAllRanks(const call::Signature& call, int rank);

// Thread-safe.
class GroupHealth final : public ControlHandler, public std::enable_shared_from_this<GroupHealth> {
 public:
  // A rank that will take no further part, though nothing has failed.
  struct Departure {
    std::uint64_t finished = kNever;  // its last collective, if it told us
    std::uint64_t messages = 0;       // how many it sent to this rank
    std::string how = "has left the group";
    bool hasDied = false;  // then neither count is known
  };

  // Keeps a failure callback registered. Once it is destroyed, the callback is not running.
  struct Listener {
    ~Listener();

    const std::shared_ptr<GroupHealth> health;
    std::function<void(const Failure&)> callback;  // empty once it has run
  };
  using Subscription = std::unique_ptr<Listener>;

  // `wake` is called whenever waiting calls should look at this object again.
  GroupHealth(setup::Roster roster, const Options& options, std::function<void()> wake);

  const setup::Roster& roster() const noexcept override { return roster_; }

  std::chrono::milliseconds timeout() const noexcept { return timeout_.load(); }
  void setTimeout(std::chrono::milliseconds timeout);
  // The setting that it comes from.
  std::string timeoutName() const { return timeoutNames_.of(timeout()); }
  // From now on, a call's timeout of `limit` is the one that applies at the end of the program.
  void noteExitTimeout(std::chrono::milliseconds limit) noexcept { exitTimeout_ = limit; }

  // Calls. One thread at a time enters, and one finishes.

  // Numbers a call and records it, so that other ranks can compare theirs.
  std::uint64_t enter(const call::Signature& signature) noexcept {
    return history_.enter(signature);
  }
  void finish(std::uint64_t sequence) noexcept { history_.finish(sequence); }
  void expectSetUpCall() noexcept { history_.expectSetUpCall(); }
  const call::CallHistory& history() const noexcept { return history_; }
  // For a group whose ranks compare their calls before their GPUs run them: the latest call that
  // this rank's GPU has begun. A diagnosis then finds a rank late whose GPU is.
  void noteDevicePosition(std::uint64_t sequence, const call::Signature& signature, bool hasEnded);

  BlockedCallers& blockedCallers() noexcept { return blockedCallers_; }
  status::Activity& activity() noexcept { return activity_; }
  // Zero if this rank logs no stall warning.
  Clock::duration stallWarning() const noexcept { return stallWarning_; }

  // False while all is well, so that a call can skip the questions below. Costs one load.
  bool hasFault() const noexcept { return hasFault_.load(std::memory_order_acquire); }

  enum class CallStatus : std::uint8_t {
    kRun,
    kDoNotStart,   // ranks disagree on this call or an earlier one, and a diagnosis is under way
    kTryToFinish,  // the group has failed, but not in this call
    kFail,
  };
  // Fails the group if the call needs a rank that has left, or one that cannot have finished it
  // before it died.
  CallStatus statusOf(std::uint64_t sequence, bool hasBegun);

  // For a call that stalls after kTryToFinish. It asks every rank for its status, and the call
  // fails if one has not made it, has made another or does not answer. If the group has failed only
  // because a rank is gone, the others are healthy, and the call waits for them as usual.
  void askIfCallCanFinish(std::uint64_t sequence);

  // Tells the others that this rank gives up the call, and returns the error for its caller.
  // The group must have failed.
  std::exception_ptr giveUp(std::uint64_t sequence);

  // Suspicions. Each opens a diagnosis, which fails the group within a second. If the group has
  // failed already, it fails the call at once.

  // `other` is the rank whose data showed it, or -1.
  void suspectMismatch(std::uint64_t sequence, int other);
  // `awaited` may be empty. For a GPU's call, `sequence` is kNever and `waitedFor` says which.
  // `waited` is the group's timeout unless given.
  void suspectTimeout(std::uint64_t sequence, std::vector<int> awaited,
                      std::string_view waitedFor = {},
                      std::optional<std::chrono::milliseconds> waited = {});
  // Only those `awaited`, or those for whom they wait, can be to blame for a message.
  void suspectMessageTimeout(std::vector<int> awaited, std::string_view waitedFor,
                             std::chrono::milliseconds waited);
  void suspectEndedLink(std::uint64_t sequence, int other, std::string_view why);

  // "the link between rank 0 (...) and rank 1 (...) is down: ...", if one of this rank's is.
  std::optional<std::string> describeLinkOutage() const;

  // In an alltoallv, `other` sends a part of another length than this rank expects.
  void failOnCounts(std::uint64_t sequence, int other, std::size_t sent, std::size_t expected);

  // Deaths. Every rank learns of one, but it fails nothing until a call needs the dead rank.

  bool hasDied(int other) const;
  std::vector<int> deadRanks() const;
  // Fails the group because collective `sequence` needs `dead`.
  void failOnDeath(int dead, std::uint64_t sequence);
  // The same for a message or a GPU's call. It fails what this rank has not finished.
  void failOnDeath(int dead) { failOnDeath(dead, history_.finished() + 1); }
  // For work that needs every rank, such as set-up. Returns whether any has died.
  bool failIfAnyDied();

  // Only the first failure counts. Later ones can only fail earlier calls.
  void fail(Failure failure);
  // Fails the group in this rank's name, and with it all of its calls in flight. The caller knows
  // of this failure, so it counts as reported.
  void abort(std::string_view reason) noexcept;
  // The same, for an exception out of this rank's own work, which is still to be reported.
  void abort(const std::exception_ptr& error) noexcept;

  bool hasFailed() const noexcept override { return failed_.load(std::memory_order_acquire); }
  std::optional<Failure> failure() const;
  // The typed error, as "<what> on rank 0: <cause>". The group must have failed. From now on every
  // call fails, so that none succeeds after the user has seen an error.
  std::exception_ptr error(std::string_view what);
  void check(std::string_view what);

  // Runs `callback` once the group has failed, at once if it has. It runs on any thread, often the
  // mesh's, and must neither block nor subscribe or unsubscribe here.
  [[nodiscard]] Subscription onFailure(std::function<void(const Failure&)> callback);

  // For work that may begin only when all ranks have acted on the group's failure. Every rank calls
  // the first once it has, and polls the second. That waits for no rank that is gone or does not
  // answer.
  void acknowledgeFailure();
  bool isFailureAcknowledged();

  // Errors that nobody has been given are printed when the group ends.

  // Of the group's failure. `check` sets it.
  const ReportedFlag& failureReported() const noexcept { return failureReported_; }
  // The same flag, for an asynchronous call that ends with that failure.
  const ReportedFlag& trackFailure() noexcept {
    hasFailedCall_ = true;
    return failureReported_;
  }
  // For an error that ends one call and does not fail the group. Those with one text count as one.
  ReportedFlag trackError(std::string text);
  // Nothing is printed for this group, or for the groups made from it later: whoever calls this
  // reports its errors, present and future.
  void markErrorsReported() noexcept { areErrorsReported_ = true; }
  bool areErrorsReported() const noexcept { return areErrorsReported_; }
  // Only the first call prints.
  void printUnreportedErrors() noexcept;

  ShrinkAgreement& shrinkAgreement() noexcept { return shrinkAgreement_; }

  // An allgather on the control connections, which needs no working group. It throws the group's
  // error, as that of `what`, and fails the group if a rank is gone without having sent its part.
  std::vector<std::string> allgather(std::string part, std::string_view what,
                                     const std::function<void()>& whileWaiting);

  // Leaving.

  // Makes sure that this rank learns if `other` leaves.
  void watch(int other);
  void countMessageTo(int other) noexcept;
  std::optional<Departure> departureOf(int other) const;
  // Says goodbye. The mesh may be gone after this, and is not touched again. A rank that
  // `hasMovedOn` is in another group of this job, so it still counts against those that shrink.
  void leave(bool hasMovedOn = false) noexcept;
  bool hasLeft() const;
  // For a group whose GPUs run a call after the ranks have finished it here. If `isBusy` when the
  // process exits, the group fails. It runs under this object's lock. Null takes it back.
  void setDeviceCheck(std::function<bool()> isBusy);

  void onControlMessage(mesh::Peer& from, ControlMessage kind, WireReader& body) override;
  void onLoss(mesh::Peer& peer, const mesh::Loss& loss) override;
  Deadline onTick(Clock::time_point now) override;
  bool isIdle() const noexcept override;
  void onExit() override;

 private:
  // What made this rank open a diagnosis. `fallback` is the result if that shows nothing better.
  struct Suspicion {
    Failure fallback;
    std::string preamble;  // for a timeout, "nothing moved for 5 s: "; otherwise empty
    Clock::duration waited{};
  };

  // It is a fault if its rank is not found gone by the deadline.
  struct BrokenLink {
    Failure failure;
    Deadline deadline;
  };

  void abortAs(Failure::Kind kind, std::string_view what, std::string_view reason, bool isReported);
  void notifyListeners() WIGWAG_EXCLUDES(mutex_);
  void send(int other, const WireWriter& message) const;
  Failure deathOf(int dead, std::uint64_t firstFailedCall) const;

  void record(Failure failure) WIGWAG_REQUIRES(mutex_);
  void failAllCalls() WIGWAG_REQUIRES(mutex_);
  Deadline advanceAcknowledgements(Clock::time_point now) WIGWAG_REQUIRES(mutex_);
  void sendToAll(const WireWriter& message) WIGWAG_REQUIRES(mutex_);
  void sendToNeighbours(const WireWriter& message) WIGWAG_REQUIRES(mutex_);
  WireWriter failureMessage() const WIGWAG_REQUIRES(mutex_);

  // group_health_deaths.cc
  void recordDeparture(int other, Departure departure) WIGWAG_REQUIRES(mutex_);
  void recordDeath(int other, std::uint64_t entered) WIGWAG_REQUIRES(mutex_);
  void askNeighboursOf(int other, Departure departure) WIGWAG_REQUIRES(mutex_);
  void settleAbsences() WIGWAG_REQUIRES(mutex_);
  void onAbsenceMessage(int sender, ControlMessage kind, WireReader& body) WIGWAG_REQUIRES(mutex_);
  void sendKnownFaults(int other) WIGWAG_REQUIRES(mutex_);
  bool failIfNeedsDead(std::uint64_t sequence) WIGWAG_REQUIRES(mutex_);
  bool failIfNeedsDeparted(std::uint64_t sequence) WIGWAG_REQUIRES(mutex_);

  // group_health_diagnosis.cc
  using SuspicionKind = control::Diagnosis::Suspicion::Kind;
  Suspicion describeMismatch(std::uint64_t sequence, int other) const;
  Suspicion describeTimeout(std::uint64_t sequence, std::vector<int> awaited,
                            std::string_view waitedFor, std::chrono::milliseconds waited) const;
  void suspect(SuspicionKind kind, Suspicion suspicion);
  void diagnose(SuspicionKind kind, std::uint64_t sequence, Suspicion suspicion)
      WIGWAG_REQUIRES(mutex_);
  void dispute(std::uint64_t sequence) WIGWAG_REQUIRES(mutex_);
  Deadline advanceDiagnosis(Clock::time_point now) WIGWAG_REQUIRES(mutex_);
  void checkBrokenLinks(Clock::time_point now) WIGWAG_REQUIRES(mutex_);
  void probe(Clock::time_point now) WIGWAG_REQUIRES(mutex_);
  void compareProbes() WIGWAG_REQUIRES(mutex_);

  const setup::Roster roster_;
  const LogLevel log_;
  const Clock::duration stallWarning_;
  const std::function<void()> wake_;
  const TimeoutNames timeoutNames_;
  std::atomic<std::chrono::milliseconds> timeout_;
  std::atomic<std::chrono::milliseconds> exitTimeout_{};  // 0 until it applies
  // The group is idle for as long as this is the number of its latest call. kNever if it is not.
  std::atomic<std::uint64_t> idleAt_{0};
  call::CallHistory history_;
  // Their locks are taken under mutex_, never around it.
  BlockedCallers blockedCallers_;
  status::Activity activity_{history_, roster_.neighbours().size()};
  ShrinkAgreement shrinkAgreement_;
  ControlExchange exchange_{roster_};
  std::vector<std::atomic<std::uint64_t>> messagesTo_;
  std::atomic<bool> hasFault_{false};
  std::atomic<bool> failed_{false};
  const ReportedFlag failureReported_ = std::make_shared<std::atomic<bool>>();
  std::atomic<bool> areErrorsReported_{false};
  std::atomic<bool> hasFailedCall_{false};

  mutable Mutex mutex_;
  std::optional<Failure> failure_ WIGWAG_GUARDED_BY(mutex_);
  std::map<std::string, ReportedFlag> callErrors_ WIGWAG_GUARDED_BY(mutex_);
  bool failsAllCalls_ WIGWAG_GUARDED_BY(mutex_) = false;
  bool hasLeft_ WIGWAG_GUARDED_BY(mutex_) = false;
  std::function<bool()> isDeviceBusy_ WIGWAG_GUARDED_BY(mutex_);
  // The neighbours and the ranks that are watched. Connections to others close while unused.
  std::map<int, std::shared_ptr<const void>> holds_ WIGWAG_GUARDED_BY(mutex_);
  std::map<int, Departure> departures_ WIGWAG_GUARDED_BY(mutex_);
  // For each dead rank, the fewest collectives that any rank had entered on learning of the death.
  std::map<int, std::uint64_t> deaths_ WIGWAG_GUARDED_BY(mutex_);
  // Ranks that are gone, and not yet known to have left or to have died.
  std::map<int, Departure> unexplained_ WIGWAG_GUARDED_BY(mutex_);
  // For a rank, those that have sent kAskIfLeft about it.
  std::multimap<int, int> askers_ WIGWAG_GUARDED_BY(mutex_);
  control::CallProbes probes_ WIGWAG_GUARDED_BY(mutex_);
  control::Diagnosis diagnosis_ WIGWAG_GUARDED_BY(mutex_);
  control::Acknowledgements acknowledgements_ WIGWAG_GUARDED_BY(mutex_){roster_.rank,
                                                                        roster_.size()};
  std::optional<Suspicion> suspicion_ WIGWAG_GUARDED_BY(mutex_);
  std::vector<BrokenLink> brokenLinks_ WIGWAG_GUARDED_BY(mutex_);
  std::uint64_t disputedFrom_ WIGWAG_GUARDED_BY(mutex_) = kNever;

  Mutex listenersMutex_;  // never taken with mutex_ held
  std::vector<Listener*> listeners_ WIGWAG_GUARDED_BY(listenersMutex_);
};

}  // namespace wigwag::detail::fault
