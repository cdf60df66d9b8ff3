#include "gloo_cuda/group/workspace.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "communicator/group.h"
#include "core/log.h"
#include "core/wire.h"
#include "gloo_cuda/group/exchange.h"
#include "gloo_cuda/protocol/alltoallv.h"
#include "gloo_cuda/runtime/reclaimer.h"

namespace wigwag::detail::gpu::group {
namespace {

constexpr std::size_t kPageBytes = 4096;
constexpr std::size_t kMebibyte = std::size_t{1} << 20;

// CUDA shares whole blocks of this size, so a smaller allocation would expose its neighbours.
constexpr std::size_t kSharedGranule = 2 * kMebibyte;

devices::Memory ownerOf(os::SharedMemory pages) {
  const auto owner = std::make_shared<os::SharedMemory>(std::move(pages));
  return {owner, owner->data()};
}

std::size_t tableBytes(int size) {
  return std::max({(size + 1) * sizeof(Word),
                   protocol::AlltoallvAlgorithm::tableBytes(protocol::kMaxPeers),
                   sizeof(protocol::StridedLayout)});
}

// Where processes take turns on a GPU, each slice costs a turn, so the slots are large. A proxy's
// work hides those turns, and gains by slices that stay in the host's cache.
std::size_t preferredSlotBytes(const PathChoice& choice) {
  return (choice.isTimeSliced && !choice.usesProxy() ? 16 : 4) * kMebibyte;
}

// What the first group of a rank gets.
std::size_t poolSlotBytes(const MemoryBudget& budget) {
  return std::min(preferredSlotBytes({.isTimeSliced = true}), std::bit_floor(budget.limit() / 3));
}

std::size_t controlBytes(int peers) {
  return schedule::roundUp(peers * sizeof(protocol::HostControl), kPageBytes);
}

}  // namespace

Workspace::Workspace(Communicator& ranks, devices::Device& device,
                     std::span<const devices::DeviceInfo> devices, const PathChoice& choice) {
  onDevice_.rank = ranks.rank();
  onDevice_.size = ranks.size();
  if (choice.usesNccl()) {
    onAllRanks(ranks, [&] {
      layOutForNccl(ranks, device);
      return std::string();
    });
    return;
  }
  const bool usesProxy = choice.usesProxy();
  onDevice_.self = usesProxy ? protocol::kKernelPeer : ranks.rank();
  onDevice_.peers = usesProxy ? 2 : ranks.size();
  onDevice_.isOneContext = choice.isOneContext;
  onDevice_.isOnHost = choice.path != PathChoice::Path::kDirect;

  const bool needsScratch = device.info().gpusInProcess > 1;
  const std::size_t leasedSlotBytes = agreeOnSlots(ranks, choice, needsScratch);
  onHost_ = onDevice_;
  onAllRanks(ranks, [&] {
    allocateOwn(device, needsScratch);
    if (usesProxy) layOutForProxy(device);
    return std::string();
  });
  if (!usesProxy) layOutOnHost(ranks, device, choice.path == PathChoice::Path::kFused);
  if (choice.path == PathChoice::Path::kDirect) layOutOnGpu(ranks, device, devices);
  if (leasedSlotBytes > 0) leaseFromPools(ranks, device, devices, leasedSlotBytes);
}

Workspace::~Workspace() {
  if (shared_.empty()) return;
  const bool hasFailed = loadWord(control().stop) != protocol::kNoError;
  // After a failure, another process may never release it. Its mapping then keeps the memory valid.
  std::vector<int> users = threads_;
  for (int peer = 0; !hasFailed && peer < onHost_.peers; ++peer) users.push_back(peer);
  held_.clear();
  runtime::Reclaimer::adopt(std::make_shared<decltype(shared_)>(std::move(shared_)),
                            [users, block = hostBlock_, controls = onHost_.controls] {
                              return std::ranges::all_of(users, [&](int user) {
                                return loadWord(controls[user].hasReleased);
                              });
                            });
  // After `adopt`, whose lock a peer's thread holds when it reads this word. Each rank maps the
  // word at an address of its own, so that lock is the only order that ThreadSanitizer can see.
  storeWord(control().hasReleased, 1);
}

// Later groups take ever smaller parts of the budget. But GPU memory that processes share comes in
// granules whatever the budget gives, so a group that would get little takes nothing, and fills
// one.
std::size_t Workspace::agreeOnSlots(Communicator& ranks, const PathChoice& choice,
                                    bool needsScratch) {
  const std::size_t least = std::max<std::size_t>(4 * kPageBytes, 1024 * ranks.size());
  const bool mayLease = choice.path == PathChoice::Path::kDirect && choice.isTimeSliced;
  const std::vector<std::string> offers = onAllRanks(ranks, [&] {
    MemoryBudget& budget = communicator::Group::of(ranks).budget();
    const std::size_t divisor = 3 + budget.granted() / (8 * kMebibyte);
    const std::size_t pooled = mayLease ? poolSlotBytes(budget) : 0;
    const bool isCounted = budget.left() / divisor >= pooled / 4;
    std::size_t slot =
        std::max(least, std::min(pooled / 16, (kSharedGranule - protocol::kHeaderBytes) / 2));
    if (isCounted) {
      grants_.push_back(budget.grant(preferredSlotBytes(choice), least, divisor));
      slot = grants_.front().bytes();
      grants_.push_back(budget.grant(slot, slot, 1));
      if (needsScratch) grants_.push_back(budget.grant(std::min(slot, 4 * kMebibyte), least, 4));
    }
    return WireWriter().put(slot).put(pooled).bytes();
  });
  std::size_t slot = SIZE_MAX;
  std::size_t pooled = SIZE_MAX;
  for (const std::string& offer : offers) {
    WireReader reader(offer);
    slot = std::min(slot, reader.get<std::size_t>());
    pooled = std::min(pooled, reader.get<std::size_t>());
  }
  onDevice_.slotBytes = slot / 1024 * 1024;
  for (MemoryBudget::Grant& grant : grants_) grant.shrinkTo(onDevice_.slotBytes);
  return pooled > slot ? pooled : 0;
}

void Workspace::allocateOwn(devices::Device& device, bool needsScratch) {
  const std::size_t head =
      schedule::roundUp(sizeof(protocol::Counters) + tableBytes(onDevice_.size), kPageBytes);
  const std::size_t scratchBytes = !needsScratch     ? 0
                                   : grants_.empty() ? onDevice_.slotBytes / 4
                                                     : grants_.back().bytes();
  std::byte* const memory = held_.emplace_back(device.allocate(head + scratchBytes)).get();
  onDevice_.counters = reinterpret_cast<protocol::Counters*>(memory);
  onDevice_.table = reinterpret_cast<Word*>(memory + sizeof(protocol::Counters));
  scratch_ = {memory + head, scratchBytes};
}

void Workspace::layOutForNccl(Communicator& ranks, devices::Device& device) {
  grants_.push_back(
      communicator::Group::of(ranks).budget().grant(kMebibyte / 4, 4 * kPageBytes, 16));
  onHost_ = onDevice_;
  allocateOwn(device, /*needsScratch=*/true);
  hostBlock_ = ownerOf(os::SharedMemory(os::SharedMemory::createFile(controlBytes(1))));
  onHost_.controls = reinterpret_cast<protocol::HostControl*>(hostBlock_.get());
  onDevice_.controls = reinterpret_cast<protocol::HostControl*>(
      held_.emplace_back(device.pin(hostBlock_, controlBytes(1))).get());
}

void Workspace::layOutForProxy(devices::Device& device) {
  const std::size_t table = controlBytes(2) + areaBytes();
  const std::size_t bytes = schedule::roundUp(table + tableBytes(onDevice_.size), kPageBytes);
  hostBlock_ = ownerOf(os::SharedMemory(os::SharedMemory::createFile(bytes)));
  const auto place = [&](protocol::Addresses& at, std::byte* block) {
    at.controls = reinterpret_cast<protocol::HostControl*>(block);
    at.setArea(protocol::kKernelPeer, block + controlBytes(2));
    at.areas[protocol::kProxyPeer] = at.areas[protocol::kKernelPeer] + sizeof(protocol::AreaHeader);
    at.proxyTable = reinterpret_cast<Word*>(block + table);
  };
  place(onHost_, hostBlock_.get());
  place(onDevice_, held_.emplace_back(device.pin(hostBlock_, bytes)).get());
}

void Workspace::layOutOnHost(Communicator& ranks, devices::Device& device, bool holdsAreas) {
  const int size = ranks.size();
  const std::size_t bytes =
      schedule::roundUp(controlBytes(size) + (holdsAreas ? size * areaBytes() : 0), kPageBytes);
  hostBlock_ = ownerOf(communicator::Group::of(ranks).shareOnHost(bytes));
  onHost_.controls = reinterpret_cast<protocol::HostControl*>(hostBlock_.get());
  onAllRanks(ranks, [&] {
    std::byte* const block = held_.emplace_back(device.pin(hostBlock_, bytes)).get();
    onDevice_.controls = reinterpret_cast<protocol::HostControl*>(block);
    for (int rank = 0; holdsAreas && rank < size; ++rank) {
      onDevice_.setArea(rank, block + controlBytes(size) + rank * areaBytes());
    }
    return std::string();
  });
}

std::vector<std::byte*> Workspace::shareOnGpu(Communicator& ranks, devices::Device& device,
                                              std::span<const devices::DeviceInfo> devices,
                                              const std::function<devices::Memory()>& own) {
  const std::vector<std::string> offers = onAllRanks(ranks, [&] {
    const devices::Memory& memory = shared_.emplace_back(own());
    return WireWriter()
        .put(memory.get())
        .putString(onDevice_.isOneContext ? "" : device.exportMemory(memory))
        .bytes();
  });
  std::vector<std::byte*> addresses;
  onAllRanks(ranks, [&] {
    for (int rank = 0; rank < ranks.size(); ++rank) {
      WireReader offer(offers[rank]);
      addresses.push_back(offer.get<std::byte*>());
      if (devices[rank].context == device.info().context) {
        threads_.push_back(rank);
      } else {
        addresses.back() = held_.emplace_back(device.importMemory(offer.getString())).get();
      }
    }
    return std::string();
  });
  return addresses;
}

void Workspace::layOutOnGpu(Communicator& ranks, devices::Device& device,
                            std::span<const devices::DeviceInfo> devices) {
  const std::vector<std::byte*> areas = shareOnGpu(ranks, device, devices, [&] {
    return device.allocate(std::max(areaBytes(), onDevice_.isOneContext ? 0 : kSharedGranule));
  });
  for (int rank = 0; rank < ranks.size(); ++rank) onDevice_.setArea(rank, areas[rank]);
}

// If a GPU has no room for a pool, all ranks learn that together, and keep to their own slots.
void Workspace::leaseFromPools(Communicator& ranks, devices::Device& device,
                               std::span<const devices::DeviceInfo> devices,
                               std::size_t slotBytes) {
  const communicator::Group& group = communicator::Group::of(ranks);
  const std::size_t held = held_.size();
  const std::size_t shared = shared_.size();
  try {
    const std::vector<std::byte*> pools = shareOnGpu(ranks, device, devices, [&] {
      pool_ = SlotPool::of(group.budget(), device, poolSlotBytes(group.budget()));
      return pool_->memory();
    });
    lease_ = std::make_shared<SlotLease>(hostBlock_, ranks.rank(), pools, slotBytes);
    pool_->offerTo(lease_);
  } catch (const Error& error) {
    if (group.health().hasFailed()) throw;
    log(group.options().log, LogLevel::kInfo, "rank {}: no pool of slots: {}", ranks.rank(),
        error.what());
    held_.resize(held);
    shared_.resize(shared);
    pool_ = nullptr;
  }
}

void Workspace::offerPoolSlots() const {
  if (!lease_->isFixed()) pool_->offerTo(lease_);
}

void Workspace::mapDomain(devices::Device& device, os::SharedMemory page) {
  const devices::Memory& onDevice =
      held_.emplace_back(device.pin(ownerOf(std::move(page)), sizeof(protocol::DomainPage)));
  onDevice_.domain = reinterpret_cast<protocol::DomainPage*>(onDevice.get());
}

// Acquires: pairs with the fence in Primitives::fail.
protocol::DeviceError Workspace::errorOfPeer(int peer) const {
  return protocol::DeviceError{loadWord(onHost_.controls[peer].report.error)};
}

// A kernel closes a gate and then looks at `stop`, so one of the two opens it.
void Workspace::stop(protocol::DeviceError why) const {
  Word none = protocol::kNoError;
  std::atomic_ref(control().stop).compare_exchange_strong(none, why);
  for (Word& gate : control().gates) storeWord(gate, 0);
}

}  // namespace wigwag::detail::gpu::group
