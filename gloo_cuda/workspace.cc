#include "gloo_cuda/workspace.h"

#include <algorithm>
#include <utility>

#include "communicator/group.h"
#include "core/wire.h"
#include "gloo_cuda/exchange.h"
#include "gloo_cuda/polling.h"
#include "gloo_cuda/runtime/reclaimer.h"

namespace wigwag::detail::gpu {
namespace {

constexpr std::size_t kPageBytes = 4096;
constexpr std::size_t kMebibyte = std::size_t{1} << 20;

// CUDA shares whole blocks of this size, so a smaller allocation would expose its neighbours.
constexpr std::size_t kSharedGranule = 2 * kMebibyte;

Memory ownerOf(SharedMemory pages) {
  const auto owner = std::make_shared<SharedMemory>(std::move(pages));
  return {owner, owner->data()};
}

std::size_t tableBytes(int size) {
  return std::max((std::max(size, kMaxSources) + 1) * sizeof(Word), sizeof(StridedLayout));
}

std::size_t controlBytes(int parties) { return roundUp(parties * sizeof(Control), kPageBytes); }

}  // namespace

Workspace::Workspace(Communicator& ranks, Device& device, std::span<const DeviceFacts> devices,
                     const Route& route) {
  const bool isRelayed = route.path == Route::Path::kRelay;
  onDevice_.rank = ranks.rank();
  onDevice_.size = ranks.size();
  onDevice_.party = isRelayed ? kKernelParty : ranks.rank();
  onDevice_.parties = isRelayed ? 2 : ranks.size();
  onDevice_.isOneContext = route.isOneContext;
  onDevice_.isOnHost = route.path != Route::Path::kDirect;

  const bool needsScratch = route.usesNccl || device.facts().gpusInProcess > 1;
  agreeOnSlots(ranks, route, needsScratch);
  onHost_ = onDevice_;
  onAllRanks(ranks, [&] {
    allocateOwn(device, needsScratch);
    if (isRelayed) layOutForRelay(device);
    return std::string();
  });
  if (!isRelayed) layOutOnHost(ranks, device, route.path == Route::Path::kFused);
  if (route.path == Route::Path::kDirect) layOutOnGpu(ranks, device, devices);
}

Workspace::~Workspace() {
  if (!ownArea_) return;
  // After a failure, another process may never let go. Its mapping then keeps the memory valid.
  std::vector<int> users = threads_;
  for (int party = 0; loadWord(control().stop) == kNoTrouble && party < onHost_.parties; ++party) {
    users.push_back(party);
  }
  held_.clear();
  storeWord(control().hasLetGo, 1);
  Reclaimer::adopt(std::move(ownArea_), [users, block = hostBlock_, controls = onHost_.controls] {
    return std::ranges::all_of(users, [&](int user) { return loadWord(controls[user].hasLetGo); });
  });
}

// Where processes take turns on a GPU, each window costs a turn, so the slots are large. Later
// groups take ever smaller shares of the budget.
void Workspace::agreeOnSlots(Communicator& ranks, const Route& route, bool needsScratch) {
  const std::size_t preferred = (route.isTimeSliced && !route.usesNccl ? 16 : 4) * kMebibyte;
  const std::size_t least = std::max<std::size_t>(4 * kPageBytes, 1024 * ranks.size());
  const std::vector<std::string> offers = onAllRanks(ranks, [&] {
    MemoryBudget& budget = Group::of(ranks).budget();
    grants_.push_back(budget.grant(preferred, least, 3 + budget.granted() / (8 * kMebibyte)));
    const std::size_t slot = grants_.front().bytes();
    grants_.push_back(budget.grant(slot, slot, 1));
    if (needsScratch) grants_.push_back(budget.grant(std::min(slot, 4 * kMebibyte), least, 4));
    std::size_t offer = slot;
    if (route.usesNccl) offer = std::min(offer, grants_.back().bytes());  // all cut it alike
    return WireWriter().put(offer).bytes();
  });
  std::size_t slot = preferred;
  for (const std::string& offer : offers) {
    slot = std::min(slot, WireReader(offer).get<std::size_t>());
  }
  onDevice_.slotBytes = slot / 1024 * 1024;
  for (MemoryBudget::Grant& grant : grants_) grant.shrinkTo(onDevice_.slotBytes);
}

void Workspace::allocateOwn(Device& device, bool needsScratch) {
  const std::size_t head = roundUp(sizeof(Counters) + tableBytes(onDevice_.size), kPageBytes);
  const std::size_t scratchBytes = needsScratch ? grants_.back().bytes() : 0;
  std::byte* const memory = held_.emplace_back(device.allocate(head + scratchBytes)).get();
  onDevice_.counters = reinterpret_cast<Counters*>(memory);
  onDevice_.table = reinterpret_cast<Word*>(memory + sizeof(Counters));
  scratch_ = {memory + head, scratchBytes};
}

void Workspace::layOutForRelay(Device& device) {
  const std::size_t table = controlBytes(2) + areaBytes();
  const std::size_t bytes = roundUp(table + tableBytes(onDevice_.size), kPageBytes);
  hostBlock_ = ownerOf(SharedMemory(SharedMemory::createFile(bytes)));
  const auto place = [&](Addresses& at, std::byte* block) {
    at.controls = reinterpret_cast<Control*>(block);
    at.areas[kKernelParty] = block + controlBytes(2);
    at.areas[kRelayParty] = at.areas[kKernelParty] + sizeof(Board);
    at.relayTable = reinterpret_cast<Word*>(block + table);
  };
  place(onHost_, hostBlock_.get());
  place(onDevice_, held_.emplace_back(device.pin(hostBlock_, bytes)).get());
}

void Workspace::layOutOnHost(Communicator& ranks, Device& device, bool holdsAreas) {
  const int size = ranks.size();
  const std::size_t bytes =
      roundUp(controlBytes(size) + (holdsAreas ? size * areaBytes() : 0), kPageBytes);
  hostBlock_ = ownerOf(Group::of(ranks).shareOnHost(bytes));
  onHost_.controls = reinterpret_cast<Control*>(hostBlock_.get());
  onAllRanks(ranks, [&] {
    std::byte* const block = held_.emplace_back(device.pin(hostBlock_, bytes)).get();
    onDevice_.controls = reinterpret_cast<Control*>(block);
    for (int rank = 0; holdsAreas && rank < size; ++rank) {
      onDevice_.areas[rank] = block + controlBytes(size) + rank * areaBytes();
    }
    return std::string();
  });
}

void Workspace::layOutOnGpu(Communicator& ranks, Device& device,
                            std::span<const DeviceFacts> devices) {
  const bool isShared = !onDevice_.isOneContext;
  const std::vector<std::string> offers = onAllRanks(ranks, [&] {
    ownArea_ = device.allocate(std::max(areaBytes(), isShared ? kSharedGranule : 0));
    return WireWriter()
        .put(ownArea_.get())
        .putString(isShared ? device.exportMemory(ownArea_) : "")
        .bytes();
  });
  onAllRanks(ranks, [&] {
    for (int rank = 0; rank < ranks.size(); ++rank) {
      WireReader offer(offers[rank]);
      onDevice_.areas[rank] = offer.get<std::byte*>();
      if (devices[rank].context == device.facts().context) {
        threads_.push_back(rank);
      } else {
        onDevice_.areas[rank] = held_.emplace_back(device.importMemory(offer.getString())).get();
      }
    }
    return std::string();
  });
}

// Acquires: pairs with the fence in Run::fail.
Trouble Workspace::troubleOf(int party) const {
  return Trouble{loadWord(onHost_.controls[party].report.trouble)};
}

// A kernel closes a gate and then looks at `stop`, so one of the two opens it.
void Workspace::stop(Trouble why) const {
  Word none = kNoTrouble;
  std::atomic_ref(control().stop).compare_exchange_strong(none, why);
  for (Word& gate : control().gates) storeWord(gate, 0);
}

}  // namespace wigwag::detail::gpu
