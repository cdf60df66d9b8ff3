#include "test/communicator/control/elastic_programs.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <span>
#include <vector>

#include "communicator/grow_protocol.h"
#include "core/hash.h"
#include "core/wire.h"

namespace wigwag::test {

class ElasticPrograms::Program {
 public:
  Program(ElasticPrograms& all, int self)
      : all_(all), job_(all.job_), process_(job_.process(self)), self_(self) {}

  void run() {
    if (self_ >= all_.firstSize_ && !join()) return;
    for (std::uint64_t old = 0;;) {
      Programs::waitUntil(
          [&] { return process_.isInWorkingGroup() && job_.groupOf(self_) != old; });
      old = job_.groupOf(self_);
      const int missing = all_.wantedSize_ - static_cast<int>(membersOf(old).size());
      for (int attempt = 0; attempt < kGrows && missing > 0; ++attempt) {
        const Outcome outcome = grow(old, missing);
        all_.outcomes_[{old, attempt}].insert(outcome);
        if (outcome != Outcome::kRefused) break;
      }
    }
  }

 private:
  static constexpr int kGrows = 2;
  static constexpr int kJoins = 3;

  const std::vector<int>& membersOf(std::uint64_t group) const {
    return job_.groups().at(group).members;
  }

  bool join() {
    isJoining_ = true;
    for (int attempt = 0; attempt < kJoins && isJoining_; ++attempt) {
      try {
        detail::communicator::runJoin(newGroup(0), store(), all_.options_);
        isJoining_ = false;
      } catch (const Error& error) {
        all_.joinErrors_.emplace(self_, error.what());
      }
    }
    process_.leaveCall();
    return !isJoining_;
  }

  Outcome grow(std::uint64_t old, int count) {
    const std::vector<int>& members = membersOf(old);
    const auto rank = static_cast<int>(std::ranges::find(members, self_) - members.begin());
    const auto nameOf = [](int other) { return "rank " + std::to_string(other); };
    Outcome outcome = Outcome::kGrown;
    process_.enterCall();
    try {
      detail::communicator::runGrow(
          {.voter = {rank, static_cast<int>(members.size()), nameOf(rank), nameOf,
                     std::bind_front(&Program::runCollective, this, old)},
           .nonce = [&] { return detail::mix(old, calls_[old]); },
           .abort = [] {},  // only as the simulation ends
           .leave = [&] { process_.leave(old, /*hasMovedOn=*/true); }},
          newGroup(old), store(), count, all_.options_);
    } catch (const SetupError&) {
      outcome = Outcome::kRefused;
    } catch (const Error&) {
      outcome = Outcome::kGroupFailed;
      job_.abort(self_);
    }
    EXPECT_EQ(job_.groupOf(self_) != old, outcome == Outcome::kGrown);
    process_.leaveCall();
    return outcome;
  }

  detail::communicator::NewGroup newGroup(std::uint64_t parent) {
    return {.form = std::bind_front(&Program::form, this, parent),
            .barrier = [this] { runCollective(grown_, {.collective = Collective::kBarrier}); },
            .leave = [this](bool hasMovedOn) { process_.leave(grown_, hasMovedOn); }};
  }

  // The three rounds of `agreeOnGroup`.
  void form(std::uint64_t parent, const detail::setup::StoreInitArgs& args) {
    const auto connections = all_.mesh_.connectionsOf(self_);
    detail::setup::StoreExchange exchange({.store = args.store,
                                           .rank = args.rank,
                                           .size = args.size,
                                           .options = args.waiting,
                                           .isStoreFresh = args.isStoreFresh},
                                          *connections);
    const auto allOrNone = [&](const std::function<std::string()>& step) {
      return detail::setup::allOrNone(
          std::bind_front(&detail::setup::StoreExchange::allgather, &exchange), args.rank, step);
    };
    grown_ = 0;
    Simulation::Group group;
    for (const std::string& part : allOrNone(
             [&] { return detail::WireWriter().put(self_).put(parent).put(++setUps_).bytes(); })) {
      detail::WireReader reader(part);
      group.members.push_back(reader.get<int>());
      group.parent = std::max(group.parent, reader.get<std::uint64_t>());
      grown_ = detail::mix(detail::mix(grown_, group.members.back()), reader.get<int>());
    }
    process_.enterGrown(grown_, group);
    try {
      allOrNone([] { return std::string(); });
      allOrNone([&] {
        beforeStep(/*isWrite=*/false);
        process_.connectNeighbours(grown_, [&] {
          if (args.waiting.interruptCheck) args.waiting.interruptCheck();
          exchange.poll();
        });
        return std::string();
      });
    } catch (const Error&) {
      process_.leave(grown_, /*hasMovedOn=*/false);
      throw;
    }
  }

  // A barrier, a broadcast, or the least of some ints.
  void runCollective(std::uint64_t group, const CollectiveOp& op) {
    beforeStep(/*isWrite=*/false);
    const std::span input(static_cast<const char*>(op.input.data()), op.input.bytes());
    const std::vector<std::string> parts = process_.allgather(group, {input.begin(), input.end()});
    ++calls_[group];
    for (const std::string& part : parts) ASSERT_EQ(part.size(), input.size()) << "a mismatch";
    if (op.collective == Collective::kBroadcast)
      std::ranges::copy(parts[op.root], static_cast<char*>(op.output.data()));
    if (op.collective != Collective::kAllreduce) return;
    for (const std::string& part : parts) {
      detail::WireReader reader(part);
      for (int& least : std::span(static_cast<int*>(op.output.data()), op.output.count()))
        least = std::min(least, reader.get<int>());
    }
  }

  std::shared_ptr<Store> store() {
    return all_.store_.connect(/*isLocal=*/false, [this](bool isWrite) {
      if (std::exchange(hasJustWritten_, isWrite) || isWrite) beforeStep(isWrite);
    });
  }

  void beforeStep(bool isWrite) {
    all_.beforeStep_(self_, {isJoining_, isWrite});
    Programs::sleep({});  // a pause or a death takes effect here
  }

  ElasticPrograms& all_;
  Simulation& job_;
  Simulation::Process& process_;
  const int self_;
  bool isJoining_ = false;
  bool hasJustWritten_ = false;
  int setUps_ = 0;
  std::uint64_t grown_ = 0;
  std::map<std::uint64_t, std::uint64_t> calls_;  // finished, by group
};

ElasticPrograms::ElasticPrograms(Simulation& job, const Simulation::Settings& settings,
                                 int wantedSize, std::function<void(int, Step)> beforeStep)
    : job_(job),
      firstSize_(settings.size),
      wantedSize_(wantedSize),
      beforeStep_(std::move(beforeStep)),
      mesh_(job.network(), settings.size + settings.newcomers),
      programs_(job.network()) {
  options_.timeout = std::chrono::ceil<std::chrono::milliseconds>(settings.timeout);
  options_.linkTimeout = std::chrono::ceil<std::chrono::milliseconds>(settings.network.linkTimeout);
  options_.secret = "the job's";
  options_.log = LogLevel::kOff;
  job.onTick([this](int rank) { programs_.poll(rank); });
}

void ElasticPrograms::start(int rank, Duration at) {
  programs_.start(rank, [this, rank, at] {
    Programs::sleep(at);
    Program(*this, rank).run();
  });
}

}  // namespace wigwag::test
