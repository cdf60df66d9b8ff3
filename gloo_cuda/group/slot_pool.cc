#include "gloo_cuda/group/slot_pool.h"

#include <algorithm>
#include <map>
#include <utility>

namespace wigwag::detail::gpu::group {
namespace {

// A turn of more calls than this pays for the few slow ones that it takes to get a pair back.
constexpr Word kLongestPause = 64;

}  // namespace

std::shared_ptr<SlotPool> SlotPool::of(const MemoryBudget& budget, devices::Device& device,
                                       std::size_t slotBytes) {
  static struct {
    Mutex mutex;
    std::map<std::pair<const void*, Word>, std::weak_ptr<SlotPool>> pools WIGWAG_GUARDED_BY(mutex);
  } all;
  const MutexLock lock(all.mutex);
  std::erase_if(all.pools, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<SlotPool>& known = all.pools[{&budget, device.info().context}];
  std::shared_ptr<SlotPool> pool = known.lock();
  if (!pool || pool->pairsLostToFailures() >= kPairs / 2)
    known = pool = std::make_shared<SlotPool>(device, slotBytes);
  return pool;
}

SlotPool::SlotPool(devices::Device& device, std::size_t slotBytes)
    : memory_(device.allocate(slotBytes * 2 * kPairs)) {
  for (std::size_t pair = 0; Offer & offer : offers_) offer.offset = slotBytes * 2 * pair++;
}

void SlotPool::offerTo(const std::shared_ptr<SlotLease>& lease) {
  const MutexLock lock(mutex_);
  const Word lastUse = std::exchange(lease->lastUse, ++uses_);
  if (lastUse != 0)
    lease->longestPause = std::clamp(uses_ - lastUse, lease->longestPause, kLongestPause);
  const auto isIdle = [now = uses_, lastUse](const SlotLease& holder) {
    return holder.lastUse < lastUse && now - holder.lastUse > holder.longestPause;
  };
  auto chosen = std::ranges::find(offers_, lease, &Offer::lease);
  if (chosen == offers_.end()) {
    chosen = std::ranges::find_if(
        offers_, [](const Offer& offer) { return !offer.lease || offer.lease->haveAllLeft(); });
  }
  if (chosen == offers_.end()) {
    chosen = std::ranges::find_if(offers_, [&](const Offer& offer) {
      return isIdle(*offer.lease) && offer.lease->tryToWithdraw();
    });
  }
  if (chosen == offers_.end()) return;
  if (std::exchange(chosen->lease, lease) != lease) lease->offer(chosen->offset);
  std::rotate(chosen, chosen + 1, offers_.end());
}

int SlotPool::pairsLostToFailures() {
  const MutexLock lock(mutex_);
  int lost = 0;
  for (Offer& offer : offers_) {
    if (!offer.lease || !offer.lease->hasFailed()) continue;
    if (offer.lease->tryToWithdraw()) offer.lease = nullptr;
    if (offer.lease) ++lost;
  }
  return lost;
}

}  // namespace wigwag::detail::gpu::group
