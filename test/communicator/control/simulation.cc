#include "test/communicator/control/simulation.h"

#include <fmt/core.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "core/hash.h"
#include "rendezvous/bootstrap/setup_diagnosis.h"
#include "test/communicator/control/programs.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using control::Agreement;
using control::Diagnosis;
namespace timing = detail::timing;

// A mesh thread takes in what arrives this close together before it ticks.
constexpr Duration kBatch = 20us;

}  // namespace

class Simulation::Rank final : public Process {
 public:
  Rank(Simulation& job, int self)
      : job_(job),
        network_(job.network_),
        self_(self),
        probes_(history_, linkTimeout()),
        diagnosis_(self, job.settings_.size, linkTimeout(), history_, probes_,
                   {[](int) { return false; }, [this](Duration) { return waits; }}) {
    isNewcomer() ? enterCall() : enter(kFirstGroup).agreement.noteFormed();
    tickBy(timing::kGroupTick * draw(job.random_, 100) / 100);
  }

  void makeCall(std::uint64_t count, bool finishes) {
    detail::call::Signature signature;
    signature.count = count;
    const std::uint64_t sequence = history_.enter(signature);
    if (finishes) history_.finish(sequence);
  }

  void suspect(Diagnosis::Suspicion::Kind kind, std::uint64_t sequence, RankSet awaited = {}) {
    if (!isDiagnosing() || std::exchange(hasSuspicion_, true)) return;
    suspected_ = std::move(awaited);
    diagnosis_.suspect({kind, sequence, suspected_});
    tickBy(network_.now());
  }
  void timeOut() { suspect(Diagnosis::Suspicion::Kind::kCallTimeout, history_.entered()); }
  void timeOutOnMessage() {
    suspect(Diagnosis::Suspicion::Kind::kMessageTimeout, ~std::uint64_t{0}, waits.peers);
  }
  void abort() { fail(memberships_.back(), {}); }

  void beginGrow() {
    enterCall();
    hasShrunk_ = !isNewcomer();
    enter(kGrownGroup).agreement.noteFormed();
  }

  void endGrow(bool goesOver) {
    if (isNewcomer() && !goesOver) return exit(Status::kFenced);
    status = Status::kRunning;
    if (!isNewcomer()) leave(goesOver ? kFirstGroup : kGrownGroup, /*hasMovedOn=*/true);
    if (!goesOver || !memberships_.back().ended.empty()) fail(memberships_.back(), {});
  }

  bool isInWorkingGroup() const override {
    return status == Status::kRunning && !memberships_.back().failure;
  }

  void enterCall() override { status = Status::kGrowing; }

  void leaveCall() override {
    if (memberships_.empty()) return exit(Status::kFenced);
    status = Status::kRunning;
    if (!memberships_.back().ended.empty()) fail(memberships_.back(), {});
  }

  void enterGrown(std::uint64_t id, const Group& group) override {
    job_.groups_.try_emplace(id, group);
    hasShrunk_ = !memberships_.empty();
    enter(id);
  }

  void connectNeighbours(std::uint64_t id, const std::function<void()>& whileWaiting) override {
    Membership& group = membership(id);
    const std::vector<int> neighbours = control::neighboursOf(group.rank, group.size());
    for (const int other : neighbours) send(group, other, Connected{});
    const Duration deadline = network_.now() + job_.settings_.timeout;
    for (const int other : neighbours) {
      while (!group.connected.contains(other)) {
        if (group.failure) throw PeerError("set-up: the group has failed");
        if (group.ended.contains(other)) throw detail::bootstrap::IndirectError("gone", {other});
        if (network_.now() >= deadline) throw SetupError("no answer", {other});
        whileWaiting();
        Programs::sleep(timing::kPeerEventPoll);
      }
    }
    group.agreement.noteFormed();
  }

  std::vector<std::string> allgather(std::uint64_t id, std::string part) override {
    Membership& group = membership(id);
    bool isDone = false;
    if (!group.failure) {
      group.allgather.start(std::move(part));
      const Duration deadline = network_.now() + job_.settings_.timeout;
      Programs::waitUntil([&] { return (isDone = gather(group, deadline)) || group.failure; });
    }
    Programs::sleep({});  // for ever, if this rank has died as it was sending
    if (!isDone) throw PeerError("the group has failed");
    job_.groups_.at(id).isFormed = true;
    return group.allgather.takeParts();
  }

  void leave(std::uint64_t id, bool hasMovedOn) override {
    sendToAll(membership(id), Goodbye{true, hasMovedOn});
    std::erase_if(memberships_, [id](const Membership& group) { return group.id == id; });
  }

  void handle(const Event& event) {
    if (std::holds_alternative<Tick>(event.body)) return tick();
    tickBy(network_.now() + kBatch);
    if (const Lost* lost = std::get_if<Lost>(&event.body)) return lose(event.from, lost->kind);
    const auto found = std::ranges::find(memberships_, event.group, &Membership::id);
    if (found != memberships_.end()) {
      std::visit([&](const auto& body) { take(*found, found->rankOf(event.from), body); },
                 event.body);
    } else if (status == Status::kShrinking) {
      held_.push_back(event);
    } else if (std::holds_alternative<Hello>(event.body)) {
      network_.send({self_, event.from, event.group, Goodbye{false, hasShrunk_}});
    }
  }

  std::uint64_t group() const { return memberships_.empty() ? 0 : memberships_.back().id; }
  bool hasGivenUp() const { return status == Status::kFenced || status == Status::kMinority; }
  bool isAtRest() const { return isBusy || hasGivenUp() || isInWorkingGroup(); }

  std::string describe() const {
    if (memberships_.empty()) return fmt::format("rank {}: in no group\n", self_);
    const Membership& own = memberships_.back();
    const Agreement::State& state = own.agreement.state();
    const auto text = [](const RankSet& ranks) { return testing::PrintToString(ranks.ranks()); };
    return fmt::format(
        "rank {}: status {}, in {}{}; round {}, excluded {}, ended {}, answered {}, voted {}\n",
        self_, static_cast<int>(status), testing::PrintToString(own.members),
        own.failure ? ", failed" : "", state.round, text(state.excluded), text(state.ended),
        text(state.answered), text(state.voted));
  }

  Status status = Status::kRunning;
  bool isBusy = false;
  Diagnosis::Waits waits;

 private:
  struct Membership {
    Membership(std::uint64_t groupId, const std::vector<int>& all, int self, Duration linkTimeout)
        : id(groupId),
          members(all),
          isSorted(std::ranges::is_sorted(all)),
          rank(rankOf(self)),
          agreement(rank, size(), linkTimeout),
          allgather(rank, size()) {}

    int size() const { return static_cast<int>(members.size()); }
    int rankOf(int member) const {
      const auto found =
          isSorted ? std::ranges::lower_bound(members, member) : std::ranges::find(members, member);
      return found != members.end() && *found == member ? static_cast<int>(found - members.begin())
                                                        : -1;
    }

    const std::uint64_t id;
    const std::vector<int>& members;
    const bool isSorted;  // newcomers are in the order in which they came
    const int rank;
    Agreement agreement;
    control::Allgather allgather;
    std::optional<Failed> failure;
    RankSet connected;
    RankSet ended;
    RankSet dead;
  };

  Membership& membership(std::uint64_t id) {
    return *std::ranges::find(memberships_, id, &Membership::id);
  }
  bool isNewcomer() const { return self_ >= job_.settings_.size; }
  Duration linkTimeout() const { return job_.settings_.network.linkTimeout; }
  detail::Clock::time_point now() const { return detail::Clock::time_point(network_.now() + 1h); }
  bool isDiagnosing() const { return group() == kFirstGroup && !memberships_.back().failure; }

  template <class Body>
  void send(const Membership& group, int rank, Body body) {
    if (!losses_.contains(group.members[rank]))
      network_.send({self_, group.members[rank], group.id, std::move(body)});
  }

  template <class Body>
  void sendToAll(const Membership& group, const Body& body) {
    for (const int peer : network_.peersOf(self_)) {
      if (group.rankOf(peer) >= 0) send(group, group.rankOf(peer), body);
    }
  }

  template <class State>
  void sendOutput(const Membership& group, const control::Output<State>& output) {
    for (const int rank : output.newContacts) send(group, rank, Hello{});
    for (auto [rank, state] : output.messages) {
      if (job_.settings_.isThorough) {
        detail::WireWriter writer;
        state->write(writer);
        detail::WireReader reader(writer.bytes());
        state = std::make_shared<const State>(State::read(reader, group.size()));
      }
      send(group, rank, std::move(state));
    }
    if (output.nextTick != detail::Deadline::max())
      tickBy(network_.now() + (output.nextTick - now()));
  }

  static void take(Membership& group, int sender, const Connected& /*connected*/) {
    group.connected.insert(sender);
  }
  void take(Membership& group, int sender, const Hello& /*hello*/) {
    group.agreement.noteEntered(sender);
    if (group.failure) send(group, sender, *group.failure);
  }
  void take(Membership& group, int sender, const Goodbye& goodbye) {
    group.ended.insert(sender);
    goodbye.mayHaveMovedOn ? group.agreement.noteMovedOn(sender)
                           : group.agreement.noteEnded(sender, goodbye.isWitnessed);
    if (status == Status::kRunning) fail(group, {});
  }
  void take(Membership& group, int /*sender*/, const Failed& failed) { fail(group, failed); }
  void take(Membership& group, int /*sender*/, const Died& died) {
    noteDeath(group, died.rank);
    if (died.rank != self_ && !network_.isConnected(self_, died.rank))
      lose(died.rank, Lost::Kind::kEndInferred);
  }
  void take(Membership& /*group*/, int sender, const Probe& probe) {
    probes_.receive(sender, *probe, now());
    compareProbes();
  }
  void take(Membership& /*group*/, int sender, const DiagnosisState& state) {
    if (isDiagnosing()) diagnosis_.receive(sender, *state);
  }
  void take(Membership& group, int sender, const AgreementState& state) {
    fail(group, {});
    group.agreement.receive(sender, *state);
  }
  static void take(Membership& group, int sender, const Parts& parts) {
    group.allgather.receive(sender, *parts);
  }
  static void take(Membership& /*group*/, int /*sender*/, const auto& /*other*/) {
    throw std::logic_error("that event is no message");
  }

  void compareProbes() {
    if (const auto mismatch = probes_.findMismatch())
      suspect(Diagnosis::Suspicion::Kind::kMismatch, mismatch->first, {mismatch->second});
  }

  void fail(Membership& group, Failed failed) {
    if (group.failure) return;
    sendToAll(group, group.failure.emplace(std::move(failed)));
    tickBy(network_.now());
  }

  // The program's next call needs the dead rank.
  void noteDeath(Membership& group, int member) {
    if (group.dead.insert(member)) sendToAll(group, Died{member});
    fail(group, {});
  }

  void lose(int peer, Lost::Kind kind) {
    if (!losses_.try_emplace(peer, kind).second) return;
    for (Membership& group : memberships_) noteLoss(group, peer, kind);
  }

  void noteLoss(Membership& group, int peer, Lost::Kind kind) {
    const int other = group.rankOf(peer);
    if (other < 0) return;
    const bool hasLeft = !group.ended.insert(other);
    if (kind == Lost::Kind::kUnreachable) {
      group.agreement.noteUnreachable(other);
      fail(group, {});
    } else {
      group.agreement.noteEnded(other, kind == Lost::Kind::kEndSeen);
      if (!hasLeft) noteDeath(group, peer);
    }
  }

  Membership& enter(std::uint64_t id) {
    Membership& group =
        memberships_.emplace_back(id, job_.groups_.at(id).members, self_, linkTimeout());
    for (const Event& event : std::exchange(held_, {})) handle(event);
    for (const auto& [peer, kind] : std::map(losses_))
      noteLoss(group, peer, kind == Lost::Kind::kEndSeen ? Lost::Kind::kEndInferred : kind);
    return group;
  }

  void tickBy(Duration at) {
    if (nextTick_ && *nextTick_ <= at) return;
    nextTick_ = at;
    network_.schedule(at, {self_, self_, 0, Tick{}});
  }

  void tick() {
    if (nextTick_ > network_.now()) return;  // an earlier one has taken its place
    nextTick_.reset();
    if (isDiagnosing()) diagnose();
    for (Membership& group : memberships_) sendOutput(group, group.agreement.tick(now()));
    if (!isBusy && !hasGivenUp() && network_.isAlive(self_)) runProgram();
    if (job_.onTick_ && network_.isAlive(self_)) job_.onTick_(self_);
    tickBy(network_.now() + timing::kGroupTick);
  }

  void diagnose() {
    Membership& group = memberships_.back();
    if (const std::optional<control::Probe> probe = probes_.takeDue(now())) {
      const auto shared = std::make_shared<const control::Probe>(*probe);
      for (const int other : control::neighboursOf(self_, group.size())) send(group, other, shared);
      compareProbes();
    }
    sendOutput(group, diagnosis_.tick(now()));
    const std::optional<Diagnosis::Finding> finding = diagnosis_.takeFinding();
    if (!finding) return;
    RankSet blamed = finding->late | finding->silent | finding->busy;
    int most = 0;
    for (const auto& [signature, ranks] : finding->versions) most = std::max(most, ranks.size());
    for (const auto& [signature, ranks] : finding->versions) {
      if (ranks.size() < most || most == 1) blamed.merge(ranks);
    }
    job_.findings_.push_back({network_.now(), blamed.empty() ? suspected_ : blamed});
    fail(group, {std::make_shared<const RankSet>(finding->overdue)});
  }

  void runProgram() {
    if (status == Status::kGrowing) return;
    Membership& group = memberships_.back();
    const auto isFenced = [](const Membership& any) {
      return any.agreement.outcome() == Agreement::Outcome::kFenced;
    };
    if (std::ranges::any_of(memberships_, isFenced)) return exit(Status::kFenced);
    if (group.agreement.outcome() == Agreement::Outcome::kMinority) return exit(Status::kMinority);
    if (group.agreement.outcome() == Agreement::Outcome::kDecided) return beginForming(group);
    if (group.agreement.hasJoined()) return;
    if (!group.failure) return status == Status::kShrinking ? form(group) : void();
    status = Status::kShrinking;
    hasShrunk_ = true;
    group.agreement.join(group.id == kFirstGroup ? history_.finished() : 0,
                         group.failure->overdue ? *group.failure->overdue : RankSet(),
                         job_.settings_.timeout);
    tickBy(network_.now());
  }

  void beginForming(const Membership& failed) {
    const Agreement::State& decision = failed.agreement.state();
    std::uint64_t id = detail::mix(failed.id, 0);
    for (const int rank : decision.excluded.ranks()) id = detail::mix(id, rank + 1);
    const auto [entry, isNew] =
        job_.groups_.try_emplace(id, Group{failed.id, {}, decision.finished});
    for (const int rank : isNew ? failed.agreement.survivors().ranks() : std::vector<int>())
      entry->second.members.push_back(failed.members[rank]);
    if (entry->second.finished != decision.finished)
      throw std::logic_error("two survivors differ on the last call that all have finished");

    Membership& group = enter(id);
    if (!job_.settings_.isThorough) return finishForming(group);
    for (const int other : control::neighboursOf(group.rank, group.size()))
      send(group, other, Hello{});
    group.allgather.start(std::to_string(self_));
    formBy_ = network_.now() + linkTimeout() + timing::kShrinkOverdueLimit;
    tickBy(network_.now());
  }

  // Returns whether the group's allgather is complete.
  bool gather(Membership& group, Duration deadline) {
    for (auto& [to, bytes] : group.allgather.advance())
      send(group, to, std::make_shared<const std::string>(std::move(bytes)));
    const std::optional<int> awaited = group.allgather.awaited();
    if (awaited && (group.ended.contains(*awaited) || network_.now() >= deadline)) fail(group, {});
    return !awaited;
  }

  void form(Membership& group) {
    if (!gather(group, formBy_)) return;
    const auto partOf = [](int member) { return std::to_string(member); };
    if (!std::ranges::equal(group.allgather.takeParts(), group.members, {}, {}, partOf))
      throw std::logic_error("the allgather has mixed up its parts");
    if (network_.isAlive(self_)) finishForming(group);
  }

  void finishForming(Membership& group) {
    group.agreement.noteFormed();
    job_.groups_.at(group.id).isFormed = true;
    job_.lastFormedAt_ = network_.now();
    status = Status::kRunning;
    for (; memberships_.size() > 1; memberships_.pop_front()) {
      if (job_.settings_.isThorough) sayGoodbye(memberships_.front());
    }
    for (const Event& event : std::exchange(held_, {})) handle(event);
  }

  void sayGoodbye(const Membership& group) {
    sendToAll(group, Goodbye{true, group.agreement.outcome() == Agreement::Outcome::kDecided});
  }

  // A program may go on for any time with a communicator that it cannot use.
  void exit(Status why) {
    status = why;
    if (draw(job_.random_, 2) == 0) return;
    for (const Membership& group : memberships_) sayGoodbye(group);
    network_.kill(self_);
  }

  Simulation& job_;
  Network& network_;
  const int self_;
  detail::call::CallHistory history_;
  control::CallProbes probes_;
  Diagnosis diagnosis_;
  bool hasSuspicion_ = false;
  RankSet suspected_;
  bool hasShrunk_ = false;
  std::list<Membership> memberships_;  // a failed group, and the attempts to replace it
  std::vector<Event> held_;
  std::map<int, Lost::Kind> losses_;
  std::optional<Duration> nextTick_;
  Duration formBy_{};
};

Simulation::Simulation(Settings settings, unsigned seed)
    : settings_(settings),
      random_(seed),
      network_(settings.size + settings.newcomers, settings.network, random_,
               [this](const Event& event) { ranks_[event.to]->handle(event); }) {
  groups_[kFirstGroup] = {0, RankSet::all(settings.size).ranks(), 0, true};
  for (int rank = 0; rank < settings.size + settings.newcomers; ++rank)
    ranks_.push_back(std::make_unique<Rank>(*this, rank));
}

Simulation::~Simulation() = default;

Simulation::Process& Simulation::process(int rank) { return *ranks_[rank]; }

void Simulation::makeCall(int rank, std::uint64_t count, bool finishes) {
  ranks_[rank]->makeCall(count, finishes);
}

void Simulation::timeOut(int rank) { ranks_[rank]->timeOut(); }

void Simulation::block(int rank, Diagnosis::Waits waits) { ranks_[rank]->waits = std::move(waits); }

void Simulation::timeOutOnMessage(int rank) { ranks_[rank]->timeOutOnMessage(); }

void Simulation::abort(int rank) { ranks_[rank]->abort(); }

void Simulation::keepBusy(int rank, std::optional<Duration> until) {
  ranks_[rank]->isBusy = true;
  if (until) network_.schedule(*until, rank, [this, rank] { ranks_[rank]->isBusy = false; });
}

void Simulation::beginGrow(bool willAllGoOver) {
  const auto size = static_cast<int>(ranks_.size());
  groups_[kGrownGroup] = {kFirstGroup, RankSet::all(size).ranks(), 0, willAllGoOver};
  network_.connectNeighbours(settings_.size);
  for (const auto& rank : ranks_) rank->beginGrow();
}

void Simulation::endGrow(int rank, bool goesOver) { ranks_[rank]->endGrow(goesOver); }

Simulation::Status Simulation::statusOf(int rank) const { return ranks_[rank]->status; }

std::uint64_t Simulation::groupOf(int rank) const { return ranks_[rank]->group(); }

std::string Simulation::describe() const {
  std::string text;
  for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
    if (network_.isAlive(rank)) text += ranks_[rank]->describe();
  }
  return text;
}

bool Simulation::run(Duration earliest, Duration limit) {
  const auto isAwake = [&](int rank) { return network_.isAlive(rank) && !network_.isPaused(rank); };
  return network_.run(limit, [&] {
    if (network_.now() < earliest) return false;
    for (int rank = 0; rank < std::ssize(ranks_); ++rank) {
      const Rank& own = *ranks_[rank];
      const bool mustShrink = settings_.newcomers == 0 && own.group() == kFirstGroup;
      if (isAwake(rank) && (!own.isAtRest() || (!own.isBusy && !own.hasGivenUp() && mustShrink)))
        return false;
    }
    return true;
  });
}

}  // namespace wigwag::test
