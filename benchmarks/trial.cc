#include "benchmarks/trial.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <utility>

namespace wigwag::bench {
namespace {

// Keeps a CUDA graph small, and still spreads the start of a batch over many calls.
constexpr std::size_t kLargestBatch = 1000;
constexpr double kMostCallsPerRound = 1e6;

// By nearest rank, so that it is always a time that was seen.
double percentile(std::vector<double>& values, double fraction) {
  const double rank = std::ceil(fraction * static_cast<double>(values.size()));
  const auto chosen = values.begin() + static_cast<std::ptrdiff_t>(rank) - 1;
  std::nth_element(values.begin(), chosen, values.end());
  return *chosen;
}

template <class T>
T largestOverRanks(Communicator& world, T value) {
  world.allreduce(std::span(&value, 1), ReduceOp::kMax);
  return value;
}

}  // namespace

Trial::Trial(Communicator& world, Device& device, Workload& workload, const Settings& settings)
    : world_(world), device_(device), workload_(workload), settings_(settings) {
  if (settings.buffers == BufferState::kCold) {
    // Blocks lie over a page apart, which is further than a processor prefetches.
    const std::size_t largest = largestOverRanks(world, workload.blockBytes());
    stride_ = (largest / 256 + 1) * 256 + 4096;
    blocks_ = 2 + largestOverRanks(world, 4 * device.cacheBytes()) / stride_;
  }
  const std::size_t bytes = (blocks_ - 1) * stride_ + workload.blockBytes();
  world.barrier();
  ordinary_ = device.allocate(bytes);
  if (settings.isShared) shared_ = SharedBuffer(bytes);
  world.barrier();
}

void Trial::useMemoryOf(const Contender& contender) {
  const bool isShared = shared_.size() > 0 && &contender == &device_.wigwag();
  std::byte* const memory = isShared ? shared_.data() : ordinary_;
  if (std::exchange(memory_, memory) != memory) repeatsLeft_ = 0;
}

std::vector<Score> Trial::run(std::span<Contender* const> contenders) {
  const std::size_t count = contenders.size();
  std::vector<Score> scores(count);
  std::vector<std::vector<double>> means(count);
  std::vector<std::vector<double>> singles(count);

  for (std::size_t i = 0; i < count; ++i) {
    if (settings_.check) scores[i].wrong = countWrong(*contenders[i], 2 * i + 1);
    scores[i].callsPerRound = chooseCallsPerRound(*contenders[i]);
  }

  for (int round = 0; round < settings_.rounds; ++round) {
    for (std::size_t turn = 0; turn < count; ++turn) {
      const std::size_t i = (round + turn) % count;  // each in turn goes first
      const std::size_t calls = scores[i].callsPerRound;
      // The first calls wake the contender up and win the caches back. Then the mean and the
      // single calls are timed apart, so that reading the clock cannot disturb the mean.
      timeCalls(*contenders[i], 1 + calls / 10, nullptr);
      means[i].push_back(timeCalls(*contenders[i], calls, nullptr) / static_cast<double>(calls));
      timeCalls(*contenders[i], calls, &singles[i]);
    }
  }

  for (std::size_t i = 0; i < count; ++i) {
    Score& score = scores[i];
    world_.allreduce(std::span(means[i]), ReduceOp::kMax);
    score.time = percentile(means[i], 0.5);
    score.p50 = largestOverRanks(world_, percentile(singles[i], 0.5));
    score.p99 = largestOverRanks(world_, percentile(singles[i], 0.99));
    if (score.wrong) {
      const std::uint64_t own = *score.wrong + countWrong(*contenders[i], 2 * i + 2);
      std::uint64_t total = own;
      world_.allreduce(std::span(&total, 1));
      score.wrong = std::max(own, total);  // a broken allreduce must not clear itself
    }
  }
  return scores;
}

std::uint64_t Trial::countWrong(Contender& contender, std::size_t variant) {
  useMemoryOf(contender);
  device_.write(memory_, workload_.blockBytes(), [&](std::byte* block) {
    workload_.poisonOutput(block);
    workload_.writeInput(block, variant);
  });
  repeatsLeft_ = 0;
  const Batch once = {memory_ + workload_.inputOffset(), memory_ + workload_.outputOffset(), 0, 1};
  device_.time(contender, once, nullptr);
  contender.barrier();
  return workload_.countWrong(device_.read(memory_, workload_.blockBytes()), variant);
}

std::size_t Trial::chooseCallsPerRound(Contender& contender) {
  timeCalls(contender, settings_.warmupCalls, nullptr);
  if (settings_.callsPerRound > 0) return settings_.callsPerRound;

  // Goes by the wall clock, which includes writing the buffers. A round makes its calls twice.
  const double budget = settings_.seconds / settings_.rounds / 2;
  for (std::size_t calls = 1;; calls *= 4) {
    const auto start = std::chrono::steady_clock::now();
    timeCalls(contender, calls, nullptr);
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    const double seconds = largestOverRanks(world_, took.count());
    // A few calls may be slow by chance, unless they are slow enough to fill all the rounds.
    if (seconds > (calls < 16 ? settings_.seconds : budget) / 4) {
      const double fitting = budget / seconds * static_cast<double>(calls);
      return static_cast<std::size_t>(std::clamp(fitting, 2.0, kMostCallsPerRound));
    }
  }
}

double Trial::timeCalls(Contender& contender, std::size_t calls, std::vector<double>* eachCall) {
  useMemoryOf(contender);
  double seconds = 0;
  while (calls > 0) {
    const Batch batch = nextBatch(calls);
    seconds += device_.time(contender, batch, eachCall);
    calls -= batch.calls;
  }
  // A library with no thread of its own must finish its sends before this rank waits elsewhere.
  contender.barrier();
  return seconds;
}

// Up to `calls` calls, on buffers that are in the state that was asked for.
Batch Trial::nextBatch(std::size_t calls) {
  const bool isCold = blocks_ > 1;
  const std::size_t repeats =
      settings_.buffers == BufferState::kRewritten ? 1 : workload_.safeRepeats();
  calls = std::min({calls, kLargestBatch, isCold ? blocks_ - nextBlock_ : repeats});

  if (repeatsLeft_ < (isCold ? 1 : calls)) {
    // Cold blocks are written in the order of their use, so the rest push the next out of cache.
    const std::size_t bytes = (blocks_ - 1) * stride_ + workload_.blockBytes();
    device_.write(memory_, bytes, [&](std::byte* memory) {
      for (std::size_t i = 0; i < blocks_; ++i) {
        std::byte* block = memory + (nextBlock_ + i) % blocks_ * stride_;
        if (isCold) workload_.poisonOutput(block);  // takes the page faults now
        workload_.writeInput(block, 0);
      }
    });
    repeatsLeft_ = repeats;
  }

  std::byte* block = memory_ + nextBlock_ * stride_;
  nextBlock_ = (nextBlock_ + calls) % blocks_;
  if (nextBlock_ == 0) repeatsLeft_ -= isCold ? 1 : calls;
  return {block + workload_.inputOffset(), block + workload_.outputOffset(), stride_, calls};
}

}  // namespace wigwag::bench
