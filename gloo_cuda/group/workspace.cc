#include "gloo_cuda/group/workspace.h"

#include <algorithm>
#include <utility>

#include "communicator/group.h"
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
  agreeOnSlots(ranks, choice, needsScratch);
  onHost_ = onDevice_;
  onAllRanks(ranks, [&] {
    allocateOwn(device, needsScratch);
    if (usesProxy) layOutForProxy(device);
    return std::string();
  });
  if (!usesProxy) layOutOnHost(ranks, device, choice.path == PathChoice::Path::kFused);
  if (choice.path == PathChoice::Path::kDirect) layOutOnGpu(ranks, device, devices);
}

Workspace::~Workspace() {
  if (!ownArea_) return;
  // After a failure, another process may never release it. Its mapping then keeps the memory valid.
  std::vector<int> users = threads_;
  for (int peer = 0; loadWord(control().stop) == protocol::kNoError && peer < onHost_.peers;
       ++peer) {
    users.push_back(peer);
  }
  held_.clear();
  runtime::Reclaimer::adopt(
      std::move(ownArea_), [users, block = hostBlock_, controls = onHost_.controls] {
        return std::ranges::all_of(users,
                                   [&](int user) { return loadWord(controls[user].hasReleased); });
      });
  // After `adopt`, whose lock a peer's thread holds when it reads this word. Each rank maps the
  // word at an address of its own, so that lock is the only order that ThreadSanitizer can see.
  storeWord(control().hasReleased, 1);
}

// Where processes take turns on a GPU, each slice costs a turn, so the slots are large. Later
// groups take ever smaller parts of the budget.
void Workspace::agreeOnSlots(Communicator& ranks, const PathChoice& choice, bool needsScratch) {
  const std::size_t preferred = (choice.isTimeSliced ? 16 : 4) * kMebibyte;
  const std::size_t least = std::max<std::size_t>(4 * kPageBytes, 1024 * ranks.size());
  const std::vector<std::string> offers = onAllRanks(ranks, [&] {
    MemoryBudget& budget = communicator::Group::of(ranks).budget();
    grants_.push_back(budget.grant(preferred, least, 3 + budget.granted() / (8 * kMebibyte)));
    const std::size_t slot = grants_.front().bytes();
    grants_.push_back(budget.grant(slot, slot, 1));
    if (needsScratch) grants_.push_back(budget.grant(std::min(slot, 4 * kMebibyte), least, 4));
    return WireWriter().put(slot).bytes();
  });
  std::size_t slot = preferred;
  for (const std::string& offer : offers) {
    slot = std::min(slot, WireReader(offer).get<std::size_t>());
  }
  onDevice_.slotBytes = slot / 1024 * 1024;
  for (MemoryBudget::Grant& grant : grants_) grant.shrinkTo(onDevice_.slotBytes);
}

void Workspace::allocateOwn(devices::Device& device, bool needsScratch) {
  const std::size_t head =
      schedule::roundUp(sizeof(protocol::Counters) + tableBytes(onDevice_.size), kPageBytes);
  const std::size_t scratchBytes = needsScratch ? grants_.back().bytes() : 0;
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
    at.areas[protocol::kKernelPeer] = block + controlBytes(2);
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
      onDevice_.areas[rank] = block + controlBytes(size) + rank * areaBytes();
    }
    return std::string();
  });
}

void Workspace::layOutOnGpu(Communicator& ranks, devices::Device& device,
                            std::span<const devices::DeviceInfo> devices) {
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
      if (devices[rank].context == device.info().context) {
        threads_.push_back(rank);
      } else {
        onDevice_.areas[rank] = held_.emplace_back(device.importMemory(offer.getString())).get();
      }
    }
    return std::string();
  });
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
