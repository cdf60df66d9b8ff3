// Random collectives, with one rank that is slow, aborts, leaves, stalls or freezes at a random
// moment. Each call gives the right answer, or else NaN and an error that names that rank.
// CHAOS_SEED and CHAOS_ROUNDS choose the rounds.

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdlib>
#include <optional>
#include <random>
#include <thread>

#include "core/collective.h"
#include "test/gloo_cuda/rig.h"

namespace wigwag::test {
namespace chaos {

using namespace std::chrono_literals;

constexpr int kCalls = 5;
constexpr auto kTimeout = 500ms;

enum class Fault : std::uint8_t { kDelay, kAbort, kLeave, kStall, kFreeze };

// One collective, with buffers of its own.
class Trial {
 public:
  Trial(Rank& r, std::mt19937& random)
      : r_(r),
        collective_(std::array{Collective::kAllreduce, Collective::kBroadcast,
                               Collective::kAllgather, Collective::kReduceScatter,
                               Collective::kAlltoall}[random() % 5]),
        part_(std::array{1U, 1001U, 50'000U}[random() % 3]),
        root_(static_cast<int>(random() % r.size)),
        input_(r.put(patternOf<float>(r.rank, part_ * r.size))),
        output_(r.put(vectorOf<float>(is(Collective::kReduceScatter) ? part_ : part_ * r.size))),
        flag_(r.put(std::vector<std::uint64_t>(1))) {}

  void enqueue(CudaCommunicator& gpu) {
    const cudaStream_t stream = r_.stream;
    if (is(Collective::kAllreduce)) gpu.allreduce(input_, output_, stream);
    if (is(Collective::kBroadcast)) gpu.broadcast(input_, output_, root_, stream);
    if (is(Collective::kAllgather)) gpu.allgather(input_.view.slice(0, part_), output_, stream);
    if (is(Collective::kReduceScatter)) gpu.reduceScatter(input_, output_, stream);
    if (is(Collective::kAlltoall)) gpu.alltoall(input_, output_, stream);
    r_.rig.copyLater(flag_.view.data(), gpu.failureFlag(), flag_.view.bytes(), 0ms, stream);
    isEnqueued_ = true;
  }

  // Whether it failed.
  bool expectAnswerOrNan() const {
    if (!isEnqueued_) return false;
    const std::vector<float> result = r_.get<float>(output_);
    const bool hasFailed = r_.get<std::uint64_t>(flag_)[0] != 0;
    EXPECT_TRUE(hasFailed ? std::ranges::all_of(result, [](float x) { return std::isnan(x); })
                          : areEqual(result, expected()))
        << detail::nameOf(collective_) << " of " << part_ << (hasFailed ? " failed" : " succeeded");
    return hasFailed;
  }

 private:
  bool is(Collective collective) const { return collective_ == collective; }

  std::vector<float> expected() const {
    const std::size_t whole = part_ * r_.size;
    if (is(Collective::kBroadcast)) return patternOf<float>(root_, whole);
    std::vector<float> values = sumOfPatterns<float>(r_.size, whole);
    if (is(Collective::kAllreduce)) return values;
    const std::size_t own = r_.rank * part_;
    if (is(Collective::kReduceScatter)) return {&values[own], &values[own] + part_};
    for (std::size_t i = 0; i < whole; ++i) {
      const std::size_t position = i % part_ + (is(Collective::kAlltoall) ? own : 0);
      values[i] = static_cast<float>(patternAt(static_cast<int>(i / part_), position));
    }
    return values;
  }

  Rank& r_;
  Collective collective_;
  std::size_t part_;
  int root_;
  Array input_;
  Array output_;
  Array flag_;
  bool isEnqueued_ = false;
};

// All ranks draw the same one from a seed.
class Round {
 public:
  Round(Rank& r, unsigned seed)
      : r_(r),
        random_(seed),
        // Only a process can be frozen.
        fault_(static_cast<Fault>(seed % (r.setting.isReal && r.setting.isProcesses ? 5 : 4))),
        victim_(static_cast<int>(random_() % r.size)),
        place_(static_cast<int>(random_() % kCalls)),
        delay_(random_() % 3000) {
    for (int i = 0; i < kCalls; ++i) trials_.emplace_back(r, random_);
    r.world.broadcast(std::span(&victimsPid_, 1), victim_);
  }

  void run() {
    SCOPED_TRACE(
        fmt::format("fault {} of rank {} at call {}", static_cast<int>(fault_), victim_, place_));
    if (fault_ == Fault::kFreeze) gpu_->setTimeout(kTimeout);
    r_.world.barrier();
    const auto began = std::chrono::steady_clock::now();
    std::jthread injector([this] { injectFault(); });
    std::exception_ptr error;
    try {
      makeCalls(injector);
    } catch (const Error&) {
      error = std::current_exception();
    }
    r_.rig.synchronize(r_.stream);
    const auto took = std::chrono::steady_clock::now() - began;
    if (injector.joinable()) injector.join();
    if (freezes()) kill(victimsPid_, SIGCONT);
    r_.world.barrier();

    for (const Trial& trial : trials_)
      EXPECT_TRUE(!trial.expectAnswerOrNan() || error || hasQuit());
    if (r_.rank == victim_ && fault_ != Fault::kDelay) return;
    EXPECT_LT(took, 15s);  // a wait that nothing ends takes a minute
    expectRight(error);
  }

 private:
  bool freezes() const { return fault_ == Fault::kFreeze && r_.rank == (victim_ + 1) % r_.size; }

  bool hasQuit() const {
    return r_.rank == victim_ && (fault_ == Fault::kLeave || fault_ == Fault::kStall);
  }

  void injectFault() {
    std::this_thread::sleep_for(delay_);
    if (fault_ == Fault::kAbort && r_.rank == victim_) gpu_->abort("chaos");
    if (freezes()) kill(victimsPid_, SIGSTOP);
  }

  // No rank gets through the closing barrier after an abort, or without the victim.
  void makeCalls(std::jthread& injector) {
    for (int i = 0; i < kCalls; ++i) {
      if (i == place_ && fault_ == Fault::kStall) {
        // Only now, so that a busy machine cannot make another rank the late one.
        r_.rig.synchronize(r_.stream);
        r_.world.barrier();
        gpu_->setTimeout(kTimeout);
      }
      if (i == place_ && hasQuit()) {
        r_.rig.synchronize(r_.stream);
        if (fault_ == Fault::kLeave) gpu_.reset();
        return;
      }
      if (i == place_ && r_.rank == victim_) std::this_thread::sleep_for(delay_);
      trials_[i].enqueue(*gpu_);
    }
    injector.join();
    gpu_->barrier(r_.stream);
    r_.rig.synchronize(r_.stream);
    gpu_->check();
  }

  void expectRight(const std::exception_ptr& error) const {
    if (!error) {
      EXPECT_THAT(fault_, testing::AnyOf(Fault::kDelay, Fault::kFreeze));
      return;
    }
    try {
      std::rethrow_exception(error);
    } catch (const Error& thrown) {
      const std::type_info& kind = fault_ == Fault::kAbort   ? typeid(AbortError)
                                   : fault_ == Fault::kLeave ? typeid(PeerError)
                                                             : typeid(TimeoutError);
      EXPECT_TRUE(fault_ != Fault::kDelay && typeid(thrown) == kind) << thrown.what();
      EXPECT_THAT(thrown.ranks(), testing::ElementsAre(victim_)) << thrown.what();
    }
  }

  Rank& r_;
  std::optional<CudaCommunicator> gpu_ = r_.join();
  std::mt19937 random_;
  const Fault fault_;
  const int victim_;
  const int place_;
  const std::chrono::microseconds delay_;
  pid_t victimsPid_ = getpid();
  std::vector<Trial> trials_;
};

unsigned numberIn(const char* variable, unsigned usual) {
  const char* const text = std::getenv(variable);
  return text != nullptr ? static_cast<unsigned>(std::stoul(text)) : usual;
}

}  // namespace chaos

TEST_P(Promises, GiveARightAnswerOrARightErrorInChaos) {
  if (GetParam().size == 1) GTEST_SKIP() << "needs a peer";
  const unsigned first = chaos::numberIn("CHAOS_SEED", 1);
  const unsigned rounds = chaos::numberIn("CHAOS_ROUNDS", GetParam().isReal ? 5 : 4);
  runOn(GetParam(), [&](Rank& r) {
    for (unsigned seed = first; seed < first + rounds; ++seed) {
      SCOPED_TRACE(fmt::format("CHAOS_SEED={}", seed));
      chaos::Round(r, seed).run();
    }
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
  });
}

}  // namespace wigwag::test
