#include "gloo_cuda/p2p/peers.h"

#include <algorithm>
#include <string>
#include <utility>

#include "core/log.h"

namespace wigwag::detail::gpu::p2p {
namespace {

// Messages go through the host where a GPU has no memory left, or processes may not share it.
template <class Make>
auto unlessRefused(const communicator::Group& group, Make make) -> decltype(make()) try {
  return make();
} catch (const Error& error) {
  log(group.options().log, LogLevel::kInfo, "rank {}: GPU messages go through the host: {}",
      group.rank(), error.what());
  return nullptr;
}

}  // namespace

bool Peers::isOnThisGpu(int peer, const RankInfo& info) const {
  const CudaPath path = group_.options().cudaPath;
  const std::vector<int>& hostOf = group_.topology().hostOf;
  const devices::DeviceInfo& own = context_.device->info();
  return (path == CudaPath::kAuto || path == CudaPath::kDirect) &&
         hostOf[peer] == hostOf[group_.rank()] && info.gpu == own.gpu &&
         info.context != own.context;
}

RankInfo Peers::infoFor(int peer) const {
  RankInfo info{.gpu = context_.device->info().gpu, .context = context_.device->info().context};
  const MutexLock lock(mutex_);
  if (const auto known = peers_.find(peer); known != peers_.end() && known->second.staging)
    info.mappedId = known->second.info.stagingId;
  if (!own_) return info;
  info.stagingId = own_->id();
  own_->handle().copy(info.stagingHandle.data(), info.stagingHandle.size());
  return info;
}

// A reply may overtake a header, so what was said once stays known.
void Peers::learn(int peer, const RankInfo& info) {
  const MutexLock lock(mutex_);
  RankInfo& known = peers_[peer].info;
  const Word mappedId = info.mappedId != 0 ? info.mappedId : known.mappedId;
  if (known.stagingId == 0) {
    known = info;
    if (info.stagingId != 0 && isOnThisGpu(peer, info)) hasUnmapped_ = true;
  }
  known.mappedId = mappedId;
}

devices::Memory Peers::stagingOf(int peer, Word id) const {
  const MutexLock lock(mutex_);
  const Peer& known = peers_.at(peer);
  if (known.staging && known.info.stagingId == id) return known.staging;
  throw ArgumentError("a rank may make only one CudaP2p for a communicator");
}

std::shared_ptr<StagingMemory> Peers::ownStagingFor(int peer) {
  MutexLock lock(mutex_);
  const auto known = peers_.find(peer);
  if (known == peers_.end() || !isOnThisGpu(peer, known->second.info)) return nullptr;
  if (own_ && own_->id() == known->second.info.mappedId) return own_;
  if (std::exchange(hasTriedToAllocate_, true)) return nullptr;
  lock.unlock();
  auto staging = unlessRefused(
      group_, [this] { return StagingMemory::of(*context_.device, context_.sizes.staging); });
  lock.lock();
  own_ = std::move(staging);
  return nullptr;
}

// CUDA does not say whether mapping memory waits for the streams, so it is done while none of them
// waits for a peer.
void Peers::mapOthers() {
  if (!hasUnmapped_ || !runtime::Reclaimer::isQuiet()) return;
  {
    const MutexLock launches(context_.launches);
    if (context_.awaitedReceives != 0) return;
    context_.readsStaging = true;
  }
  MutexLock lock(mutex_);
  hasUnmapped_ = false;
  for (auto& [peer, known] : peers_) {
    if (known.info.stagingId == 0 || !isOnThisGpu(peer, known.info) ||
        std::exchange(known.hasTriedToMap, true))
      continue;
    const std::string handle(known.info.stagingHandle.data(), known.info.stagingHandle.size());
    lock.unlock();
    auto staging = unlessRefused(group_, [&] { return context_.device->importMemory(handle); });
    lock.lock();
    known.staging = std::move(staging);
  }
}

}  // namespace wigwag::detail::gpu::p2p
