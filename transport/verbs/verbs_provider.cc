#include "transport/verbs/verbs_provider.h"

#include <fmt/core.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <utility>

#include "core/log.h"
#include "core/text.h"
#include "transport/verbs/direct.h"

namespace wigwag::detail::verbs {
namespace {

// Room for a link's rings, and for one large transfer in each direction.
constexpr std::size_t kPreferredPerLink = 3 * RingPool::kMostBlock;
// A group's rings take at most a quarter of what is left of the memory limit.
constexpr std::size_t kRingBudgetDivisor = 4;

// In seconds. Typical figures for a small RDMA write, not measured ones.
constexpr double kWriteLatency = 3e-6;
constexpr double kWriteOverhead = 0.5e-6;

std::vector<Port> findPorts(const std::string& names) {
  std::vector<Port> ports = selectPorts(listPorts(), names);
  if (ports.empty()) throw SetupError("this host has no RDMA device");
  return ports;
}

// It asks the kernel, since a container often has the ports but not libibverbs or /dev/infiniband.
// SYSFS_PATH moves /sys, as it does for libibverbs.
bool kernelHasActivePort() {
  namespace fs = std::filesystem;
  const std::string_view moved = environmentValue("SYSFS_PATH");
  try {
    const fs::path devices = fs::path(moved.empty() ? "/sys" : moved) / "class/infiniband";
    for (const fs::directory_entry& device : fs::directory_iterator(devices)) {
      for (const fs::directory_entry& port : fs::directory_iterator(device.path() / "ports")) {
        std::string state;
        if (std::getline(std::ifstream(port.path() / "state"), state) && state.ends_with(" ACTIVE"))
          return true;
      }
    }
  } catch (const fs::filesystem_error&) {  // the kernel has no RDMA support
  }
  return false;
}

// What a rank with new peers publishes begins with one of these, and goes on with why it cannot use
// RDMA, if so.
constexpr char kHasPort = 'p';
constexpr char kHasNoPort = '-';

}  // namespace

bool VerbsProvider::canReach(const connect::Endpoint& /*self*/,
                             const connect::Endpoint& peer) const {
  return statusOf(peer.id).isUsed;
}

void VerbsProvider::forget(const connect::Endpoint& peer) {
  const MutexLock lock(mutex_);
  peers_.erase(peer.id);
}

void VerbsProvider::reconsider(const connect::Endpoint& peer) {
  const MutexLock lock(mutex_);
  if (const auto found = peers_.find(peer.id); found != peers_.end())
    found->second.isUsed = found->second.rings != nullptr;
}

bool VerbsProvider::pollPaths() {
  const MutexLock lock(mutex_);
  bool isAnyBack = false;
  for (const auto& device : devices_) {
    device->readEvents();
    isAnyBack = device->takeRecovery() || isAnyBack;
  }
  return isAnyBack;
}

// The group uses RDMA only if all ranks can.
transport::GroupOffer VerbsProvider::prepareGroup(const connect::Endpoint& self, Endpoints members,
                                                  MemoryBudget& budget) {
  if (!isForced() && options_.transport != Transport::kAuto) return {};
  std::vector<std::uint64_t> newPeers;
  MutexLock lock(mutex_);
  for (const connect::Endpoint& member : members) {
    const bool isCandidate = isForced() ? member.id != self.id : member.hostKey != self.hostKey;
    if (isCandidate && !peers_.contains(member.id)) newPeers.push_back(member.id);
  }
  lock.unlock();
  if (newPeers.empty()) return {};

  std::shared_ptr<RingPool> rings;
  std::string problem;
  try {
    rings = reserveRings(newPeers.size(), budget);
  } catch (const ArgumentError& error) {
    throw SetupError(error.what());
  } catch (const ResourceError& error) {
    if (isForced()) throw;
    problem = error.what();
  } catch (const Error& error) {
    if (isForced())
      throw SetupError(fmt::format("WIGWAG_TRANSPORT is verbs, but {}", error.what()));
    problem = error.what();
  }
  const auto rank = static_cast<std::size_t>(
      std::ranges::find(members, self.id, &connect::Endpoint::id) - members.begin());
  return {(hasActivePort() ? kHasPort : kHasNoPort) + problem,
          [this, rank, newPeers, rings](std::span<const std::string> published) {
            commit(rank, newPeers, rings, published);
          }};
}

bool VerbsProvider::hasActivePort() const {
  const MutexLock lock(mutex_);
  return !devices_.empty() || kernelHasActivePort();
}

void VerbsProvider::reportFallback(bool warns, std::string_view why) {
  log(options_.log, warns && !hasWarned_.exchange(true) ? LogLevel::kWarn : LogLevel::kInfo, "{}",
      why);
}

void VerbsProvider::commit(std::size_t rank, std::span<const std::uint64_t> peers,
                           std::shared_ptr<RingPool> rings,
                           std::span<const std::string> published) {
  const auto firstRank = [&](auto isSo) {
    return static_cast<std::size_t>(std::ranges::find_if(published, isSo) - published.begin());
  };
  std::string whyNot;
  const std::size_t unable = firstRank([](const std::string& entry) { return entry.size() > 1; });
  if (unable < published.size()) {
    rings.reset();
    whyNot = fmt::format("on rank {}, {}", unable, published[unable].substr(1));
    // One rank warns for the group, and none if no port goes unused.
    reportFallback(
        rank == firstRank([](const std::string& entry) { return entry.starts_with(kHasPort); }),
        "hosts are joined by TCP, not RDMA: " + whyNot);
  }
  const MutexLock lock(mutex_);
  if (rings) registry_->enable(devices_, rings->unused());
  for (const std::uint64_t peer : peers)
    peers_.try_emplace(peer, PeerStatus{rings != nullptr, whyNot, rings});
}

Devices VerbsProvider::openDevices() {
  if (!options_.tlsCertificate.empty())
    throw SetupError("TLS is on, and RDMA would not be encrypted");
  const MutexLock lock(mutex_);
  if (!devices_.empty()) return devices_;
  const QueueSettings settings{static_cast<std::uint8_t>(options_.rdmaTrafficClass),
                               static_cast<std::uint8_t>(options_.rdmaServiceLevel),
                               static_cast<std::uint16_t>(options_.rdmaPkeyIndex)};
  Devices devices;
  std::string problems;
  for (const Port& port : findPorts(options_.rdmaDevices)) {
    if (port.problem.empty()) devices.push_back(openDevice(port, settings));
    problems += fmt::format("{}{}: {}", problems.empty() ? "" : "; ", port.name(), port.problem);
  }
  if (devices.empty()) throw SetupError(fmt::format("no RDMA port can be used ({})", problems));
  return devices_ = devices;
}

// Makes do with smaller rings if the limit on locked memory leaves enough to be of use.
std::shared_ptr<RingPool> VerbsProvider::reserveRings(std::size_t peers, MemoryBudget& budget) {
  const Devices devices = openDevices();
  const std::size_t links = std::min(peers, RingPool::kPlannedLinks);
  const std::size_t least = links * RingPool::kLeastBlock;
  MemoryBudget::Grant grant = budget.grant(links * kPreferredPerLink, least, kRingBudgetDivisor);
  try {
    return std::make_shared<RingPool>(devices, peers, grant, budget);
  } catch (const ResourceError&) {
    // The other half is for the queues, which the devices pin as links are made.
    const std::size_t fitting = lockedMemoryLimit() / 2 / devices.size();
    if (fitting < std::max(least, RingPool::kMostBlock) || fitting >= grant.bytes()) throw;
    grant.shrinkTo(fitting);
    return std::make_shared<RingPool>(devices, peers, grant, budget);
  }
}

std::unique_ptr<transport::MemoryHandle> VerbsProvider::registerMemory(transport::Bytes bytes) {
  return registry_->add(bytes);
}

std::unique_ptr<transport::MemoryHandle> VerbsProvider::registerForCall(
    const transport::CallMemory& memory, MemoryBudget& budget) {
  return memory.transferBytes < kLeastDirectBytes ? nullptr : registry_->addForCall(memory, budget);
}

// Assumes a peer with ports like its own.
transport::LinkEstimate VerbsProvider::estimate(const connect::Endpoint& /*self*/,
                                                Endpoints /*peers*/) const {
  const MutexLock lock(mutex_);
  std::vector<Port> ports;
  for (const auto& device : devices_) ports.push_back(device->port());
  std::vector<PortPair> pairs = pairPorts(ports, ports, true);
  double megabits = 0;
  for (const PortPair& rail : takeBestPairs(pairs)) megabits += rail.megabits;
  return {{kWriteLatency, kWriteOverhead, megabits * 1e6 / 8}};
}

VerbsProvider::PeerStatus VerbsProvider::statusOf(std::uint64_t peer) const {
  const MutexLock lock(mutex_);
  const auto found = peers_.find(peer);
  return found == peers_.end() ? PeerStatus() : found->second;
}

void VerbsProvider::setStatus(std::uint64_t peer, PeerStatus status) {
  const MutexLock lock(mutex_);
  peers_[peer] = std::move(status);
}

std::string VerbsProvider::describeLink(const connect::Endpoint& peer) const {
  const PeerStatus status = statusOf(peer.id);
  return status.detail.empty() ? "" : (status.isUsed ? "over " : "no RDMA: ") + status.detail;
}

transport::HostReport VerbsProvider::describeHost() const {
  std::vector<std::string> lines;
  try {
    for (const Port& port : findPorts(options_.rdmaDevices)) {
      lines.push_back(port.problem.empty()
                          ? fmt::format("{}: {}, MTU {}, {:g} Gb/s{}", port.name(),
                                        describe(port.gids.front()), port.mtu, port.megabits / 1e3,
                                        port.isFar ? ", far from this rank's cores" : "")
                          : fmt::format("{}: not used, as {}", port.name(), port.problem));
    }
  } catch (const Error& error) {
    lines.emplace_back(error.what());
  }
  return {"RDMA", lines};
}

}  // namespace wigwag::detail::verbs
