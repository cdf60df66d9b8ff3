#include "gloo_cuda/launch/launch_sequencer.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/mutex.h"
#include "core/wait.h"

namespace wigwag::detail::gpu::launch {
namespace {

// Guards no data: it is held around a launch. All groups share it, as they share the queues.
std::mutex launchMutex;

}  // namespace

// Two ranks make the calls that concern them both in the same order, so each counts, for every
// other, the stages that it has passed in those. It writes only its own row.
struct LaunchSequencer::Shared {
  struct alignas(128) Count {
    std::atomic<Word> stages = 0;
  };

  explicit Shared(std::size_t ranks) : size(ranks), counts(ranks * ranks), isIdle(ranks) {}

  std::atomic<Word>& stagesOf(std::size_t index, std::size_t with) {
    return counts[index * size + with].stages;
  }

  const std::size_t size;
  std::vector<Count> counts;
  Mutex mutex;
  std::vector<std::function<bool()>> isIdle WIGWAG_GUARDED_BY(mutex);
};

LaunchSequencer::LaunchSequencer(std::uint64_t group, std::span<const devices::DeviceInfo> devices,
                                 int rank, Clock::duration limit)
    : limit_(limit) {
  const std::uint64_t context = devices[rank].context;
  for (int other = 0; other < std::ssize(devices); ++other) {
    if (other == rank) index_ = ranks_.size();
    if (devices[other].context == context) ranks_.push_back(other);
  }
  wasAwaited_.resize(ranks_.size());

  static struct {
    Mutex mutex;
    std::map<std::pair<Word, Word>, std::weak_ptr<Shared>> byGroup WIGWAG_GUARDED_BY(mutex);
  } all;
  const MutexLock lock(all.mutex);
  std::erase_if(all.byGroup, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Shared>& known = all.byGroup[{group, context}];
  shared_ = known.lock();
  if (!shared_) known = shared_ = std::make_shared<Shared>(ranks_.size());
}

void LaunchSequencer::setIdleCheck(std::function<bool()> isIdle) {
  const MutexLock lock(shared_->mutex);
  shared_->isIdle[index_] = std::move(isIdle);
}

// Between two calls. A peer's count is read first, so that its idleness covers all of those calls.
void LaunchSequencer::catchUp() {
  for (const std::size_t peer : needed_) {
    const Word launched = shared_->stagesOf(peer, index_) / 2 * 2;
    std::atomic<Word>& own = shared_->stagesOf(index_, peer);
    if (launched <= own) continue;
    const MutexLock lock(shared_->mutex);
    if (const auto& isIdle = shared_->isIdle[peer]; isIdle && isIdle()) own = launched;
  }
}

// Releases: pairs with the load in awaitPeers.
void LaunchSequencer::advance() {
  for (const std::size_t peer : needed_) {
    std::atomic<Word>& stages = shared_->stagesOf(index_, peer);
    stages.store(stages.load(std::memory_order_relaxed) + 1, std::memory_order_release);
  }
}

// Until they have passed as many stages as this rank.
bool LaunchSequencer::awaitPeers() const {
  return waitUntil(
      [this] {
        return std::ranges::all_of(needed_, [this](std::size_t peer) {
          return shared_->stagesOf(peer, index_) >= shared_->stagesOf(index_, peer);
        });
      },
      Clock::now() + limit_);
}

LaunchSequencer::Section::Section(LaunchSequencer& sequencer, Peers peers, Queue queue)
    : sequencer_(sequencer), launching_(launchMutex, std::defer_lock) {
  sequencer.needed_.clear();
  for (std::size_t index = 0; index < sequencer.ranks_.size(); ++index) {
    const bool isNeeded = !peers || std::ranges::count(*peers, sequencer.ranks_[index]) > 0;
    if (isNeeded && index != sequencer.index_) sequencer.needed_.push_back(index);
  }
  if (queue != Queue::kKept) sequencer.catchUp();
  sequencer.advance();
  if (queue != Queue::kKept) sequencer.wasAwaited_.assign(sequencer.ranks_.size(), false);
  if (queue == Queue::kIrrelevant) return;
  // A rank that had no part in the last call may have been given the same queue during it.
  bool waits = false;
  for (const std::size_t peer : sequencer.needed_) {
    waits = waits || !sequencer.wasAwaited_[peer];
    sequencer.wasAwaited_[peer] = true;
  }
  if (!waits) return;
  haveAllArrived_ = sequencer.awaitPeers();
  // Its holder may be blocked in a launch, behind work that waits for this rank.
  const bool isAlone =
      waitUntil([this] { return launching_.try_lock(); }, Clock::now() + sequencer.limit_);
  hasGivenUp_ = !haveAllArrived_ || !isAlone;
}

LaunchSequencer::Section::~Section() {
  if (launching_) launching_.unlock();
  sequencer_.advance();
  if (haveAllArrived_) sequencer_.awaitPeers();
}

}  // namespace wigwag::detail::gpu::launch
