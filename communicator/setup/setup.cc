#include "communicator/setup/setup.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <atomic>
#include <iterator>
#include <map>
#include <optional>
#include <utility>

#include "communicator/engines/on_demand_executor.h"
#include "communicator/engines/shm_buffer.h"
#include "communicator/setup/host_check.h"
#include "communicator/setup/peer_info.h"
#include "core/interface_defaults.h"
#include "core/log.h"
#include "core/names.h"
#include "core/wire.h"

namespace wigwag::detail::setup {
namespace {

constexpr char kSucceeded = '+';
constexpr char kFailed = '-';
constexpr char kLostAPeer = '~';  // only an effect of another rank's failure

// Each group takes a smaller fraction of what is left than the one before. Past the first few, a
// group whose share would be small keeps no workspace, and its calls take scratch on demand.
MemoryBudget::Grant grantWorkspace(communicator::Context& context, int size,
                                   const Options& options) {
  constexpr std::size_t kFewGroups = 16;
  constexpr std::size_t kSmallShare = std::size_t{512} << 10;
  MemoryBudget& budget = context.budget();
  const std::size_t groups = context.groupCount();
  const std::size_t divisor = (options.reproducible ? 4 : 16) + groups;
  // Room for one element of any size for each rank.
  const std::size_t least = std::max(8, size) * 4 * Reduction::kMaxElementSize;
  const std::size_t left = budget.left();
  if (least <= left / 2 && (groups < kFewGroups || left / divisor >= kSmallShare))
    return budget.grant(HostWorkspace::preferred(size, options.reproducible).bytes, least, divisor);

  // The last sixteenth of the limit is left for the calls of such groups.
  const std::size_t own = engines::OnDemandExecutor::kWorkspace.bytes;
  MemoryBudget::Grant grant = budget.grant(0, own + options.memoryLimit / 16, 1);
  grant.shrinkTo(own);
  return grant;
}

cost::Topology topologyOf(const std::vector<PeerInfo>& infos, const Options& options) {
  cost::Topology topology{{}, options.algorithm, options.reproducible};
  const bool sharesMemory =
      options.transport == Transport::kAuto || options.transport == Transport::kShm;
  std::map<std::uint64_t, int> hosts;
  for (const PeerInfo& info : infos) {
    const std::uint64_t key = sharesMemory ? info.endpoint.hostKey : hosts.size();
    topology.hostOf.push_back(hosts.try_emplace(key, static_cast<int>(hosts.size())).first->second);
  }
  return topology;
}

// Each host's first rank says so, once, however many groups it is in.
void warnIfLoopbackIsNotEnough(const std::vector<PeerInfo>& infos, const PeerInfo& own,
                               const Options& options) {
  const InterfaceDefaults defaults = InterfaceDefaults::fromEnvironment();
  if (!options.networkInterface.empty() || defaults.variable == nullptr || !defaults.names.empty())
    return;
  const auto isHere = [&](const PeerInfo& info) {
    return info.endpoint.networkKey == own.endpoint.networkKey;
  };
  static std::atomic<bool> hasWarned = false;
  if (std::ranges::all_of(infos, isHere) || hasWarned.exchange(true)) return;
  const auto isEarlierHere = [&](const PeerInfo& info) {
    return info.rank < own.rank && isHere(info);
  };
  if (std::ranges::any_of(infos, isEarlierHere)) return;
  log(options.log, LogLevel::kWarn,
      "{} names only the loopback interface, but this job spans hosts, so the ranks on {} listen "
      "on "
      "all interfaces. Set WIGWAG_INTERFACE to choose among them.",
      defaults.variable, own.endpoint.hostName);
}

bool isFaster(const transport::LinkEstimate& one, const transport::LinkEstimate& other) {
  return std::pair(one.cost.latency, -one.cost.bandwidth) <
         std::pair(other.cost.latency, -other.cost.bandwidth);
}

// This rank's slowest link to any member.
transport::LinkEstimate estimateLinks(const mesh::Mesh& mesh,
                                      std::span<const connect::Endpoint> members) {
  const connect::Endpoint self = mesh.self();
  std::map<const transport::Provider*, std::vector<connect::Endpoint>> peersOf;
  for (const connect::Endpoint& member : members) {
    if (member.id != self.id) peersOf[&mesh.providerFor(member)].push_back(member);
  }
  transport::LinkEstimate slowest{kSharedMemoryCost};
  for (const auto& [provider, peers] : peersOf)
    slowest = std::max(slowest, provider->estimate(self, peers), isFaster);
  return slowest;
}

// Every rank takes the slowest of all ranks' estimates, so that all choose the same algorithms.
void agreeOnCosts(std::span<const std::string> estimates, cost::Topology& topology) {
  transport::LinkEstimate slowest;
  topology.sharesSlowLinks = std::ranges::max(topology.hostOf) + 1 < topology.size();
  for (const std::string& bytes : estimates) {
    WireReader reader(bytes);
    const transport::LinkEstimate estimate{reader.get<LinkCost>(), reader.get<std::uint8_t>() != 0};
    slowest = std::max(slowest, estimate, isFaster);
    topology.sharesSlowLinks = topology.sharesSlowLinks && estimate.isSlowWire;
  }
  topology.remote = slowest.cost;
}

// Each rank's entry is its endpoint, with its addresses, and then what each provider published.
// Only the addresses are taken from it: where a rank is was checked in the first round.
void commitOffers(mesh::Mesh& mesh, const Roster& roster, std::span<const std::string> entries,
                  std::span<const transport::GroupOffer> offers) {
  std::vector<std::vector<std::string>> published(offers.size());
  for (int other = 0; const std::string& entry : entries) {
    WireReader reader(entry);
    connect::Endpoint endpoint = roster.member(other);
    endpoint.addresses = connect::Endpoint::parse(reader.getString()).addresses;
    if (other++ != roster.rank) mesh.peer(endpoint);
    for (std::vector<std::string>& byRank : published) byRank.push_back(reader.getString());
  }
  for (std::size_t provider = 0; provider < offers.size(); ++provider) {
    if (offers[provider].commit) offers[provider].commit(published[provider]);
  }
}

// With the idle connections, so that a death right after set-up is proved and witnessed.
void connectNeighbours(const Membership& membership, const std::function<void()>& whileWaiting) {
  fault::GroupHealth& health = *membership.health();
  const Roster& roster = health.roster();
  const Deadline deadline = deadlineAfter(health.timeout());
  for (const int other : roster.neighbours()) {
    while (!roster.peer(other).isControlConnected() || roster.peer(other).awaitsIdleConnection()) {
      health.failIfAnyDied();  // no rank can have finished set-up before this one is connected
      health.check("set-up");
      const std::optional<mesh::Loss> loss = roster.peer(other).loss();
      if (loss || Clock::now() >= deadline) {
        const std::string message = fmt::format(
            "connect on {}: cannot reach {}: {}", roster.describeSelf(), roster.identify({other}),
            loss ? loss->detail : "no answer within " + health.timeoutName());
        if (loss && provesGone(*loss)) throw IndirectError(message, {other});
        throw SetupError(message, {other});
      }
      whileWaiting();
      membership.context()->awaitPeerEvent();
    }
  }
}

}  // namespace

std::vector<std::string> allOrNone(const Communicator::Exchange& exchange, int rank,
                                   const std::function<std::string()>& step) {
  std::exception_ptr error;
  char outcome = kFailed;
  std::string own;
  try {
    own = kSucceeded + step();
  } catch (const PeerError&) {
    error = std::current_exception();
    outcome = kLostAPeer;
  } catch (const IndirectError&) {
    error = std::current_exception();
    outcome = kLostAPeer;
  } catch (const Error&) {
    error = std::current_exception();
  } catch (const std::bad_alloc&) {
    error = std::make_exception_ptr(
        ResourceError("set-up: " + fault::textOf(std::current_exception())));
  }
  if (error) own = outcome + fault::textOf(error);
  const bool isCause = own.starts_with(kFailed);

  std::vector<std::string> results;
  try {
    results = exchange(own);
  } catch (const Error&) {
    if (!isCause) throw;
  }
  auto failure = std::ranges::find_if(results, [](const std::string& result) {
    return !result.starts_with(kSucceeded) && !result.starts_with(kLostAPeer);
  });
  if (isCause || (error && failure == results.end())) std::rethrow_exception(error);
  if (failure == results.end()) {
    failure = std::ranges::find_if(
        results, [](const std::string& result) { return result.starts_with(kLostAPeer); });
  }
  for (std::string& result : results) result.erase(0, 1);
  if (failure == results.end()) return results;
  const auto other = static_cast<int>(failure - results.begin());
  throw IndirectError(fmt::format("set-up on rank {}: rank {} failed: {}", rank, other, *failure),
                      {other});
}

SharedBlock::SharedBlock(mesh::Mesh& mesh, const fault::GroupHealth& health,
                         const cost::Topology& topology, std::uint64_t key, std::size_t bytes,
                         schedule::Extent ownPart)
    : mesh_(mesh), health_(health), key_(key), ownPart_(ownPart) {
  const int rank = health.roster().rank;
  const std::vector<int>& hostOf = topology.hostOf;
  owner_ = static_cast<int>(std::ranges::find(hostOf, hostOf[static_cast<std::size_t>(rank)]) -
                            hostOf.begin());
  if (owner_ != rank) return;
  os::FileDescriptor file = os::SharedMemory::createSparseFile(bytes);
  os::SharedMemory::reserve(file, ownPart.offset, ownPart.bytes);
  own_ = os::SharedMemory(file);
  mesh_.offerFile(key_, std::move(file));
}

SharedBlock::~SharedBlock() {
  if (owner_ == health_.roster().rank) mesh_.withdrawFile(key_);
}

os::SharedMemory SharedBlock::map(const std::function<void()>& whileWaiting) {
  const Roster& roster = health_.roster();
  if (owner_ == roster.rank) return std::move(own_);
  const os::FileDescriptor file =
      mesh_.fetchFile(roster.member(owner_), key_, deadlineAfter(health_.timeout()), whileWaiting);
  os::SharedMemory::reserve(file, ownPart_.offset, ownPart_.bytes);
  return os::SharedMemory(file);
}

// Three rounds: who each rank is, how to reach it, and that it is connected and what its links
// cost.
GroupResources agreeOnGroup(const GroupInitArgs& args, const Options& options) {
  const int rank = args.rank;
  const auto exchange = [&](const std::string& part) {
    std::vector<std::string> parts = args.exchange(part);
    if (parts.size() == static_cast<std::size_t>(args.size)) return parts;
    throw SetupError(fmt::format("set-up on rank {}: the exchange gave {} parts for {} ranks", rank,
                                 parts.size(), args.size));
  };
  const std::function<void()> whileWaiting = [&] {
    if (const auto& check = args.whileWaiting ? args.whileWaiting : options.interruptCheck) check();
  };

  os::raiseDescriptorLimit();
  GroupResources resources{args.membership, {}, {}, {}};
  std::shared_ptr<communicator::Context> context = args.context;
  PeerInfo own;
  std::vector<std::string> terms = allOrNone(exchange, rank, [&] {
    if (!context) context = communicator::Context::forThisThread(options);
    resources.grant = grantWorkspace(*context, args.size, options);
    own = PeerInfo::of(rank, resources.grant.bytes(), context->mesh().self());
    const GroupTerms ownTerms = GroupTerms::of(args.size, options, args.job, args.expectsOneHost);
    return WireWriter().putString(ownTerms.serialise()).putString(own.serialise()).bytes();
  });
  std::vector<std::string> details;
  for (std::string& part : terms) {
    WireReader reader(part);
    std::string first = reader.getString();
    details.push_back(reader.getString());
    part = std::move(first);
  }
  const bool expectsOneHost = GroupTerms::check(std::exchange(terms, {}), rank);
  const std::vector<PeerInfo> infos = PeerInfo::readAll(std::exchange(details, {}), rank);
  if (expectsOneHost) requireSecretOfOtherHosts(exchange, infos, own, options);
  warnIfLoopbackIsNotEnough(infos, own, options);

  std::vector<connect::Endpoint> members;
  std::uint64_t seed = 0;
  for (const PeerInfo& info : infos) {
    members.push_back(info.endpoint);
    seed = mix(seed, info.nonce);
    resources.grant.shrinkTo(info.workspace);
  }
  resources.topology = topologyOf(infos, options);
  context->engine()->noteOversubscription(oversubscriptionOf(infos, own));
  const bool usesShmBuffer =
      args.size > 1 && options.algorithm == Algorithm::kAuto &&
      resources.grant.bytes() > engines::OnDemandExecutor::kWorkspace.bytes &&
      std::ranges::max(resources.topology.hostOf) == 0;

  mesh::Mesh& mesh = context->mesh();
  std::optional<SharedBlock> shmBuffer;
  std::vector<transport::GroupOffer> offers;
  const std::vector<std::string> entries = allOrNone(exchange, rank, [&] {
    mesh.admit(members);
    if (!resources.membership)
      resources.membership =
          std::make_shared<Membership>(context, seed, rank, members, args.label, options);
    if (usesShmBuffer) {
      const std::size_t slotBytes = HostWorkspace{resources.grant.bytes()}.slotBytes();
      resources.caches = cacheSizesOf(infos, own);
      shmBuffer.emplace(mesh, *resources.membership->health(), resources.topology, seed,
                        engines::ShmBuffer::bytesFor(args.size, slotBytes),
                        engines::ShmBuffer::partOf(rank, args.size, slotBytes));
    }
    const connect::Endpoint self = mesh.self();
    WireWriter entry;
    entry.putString(self.serialise());
    for (const auto& provider : mesh.providers()) {
      offers.push_back(provider->prepareGroup(self, members, context->budget()));
      entry.putString(offers.back().published);
      std::ranges::move(offers.back().reservations, std::back_inserter(resources.reservations));
    }
    return entry.bytes();
  });

  const std::vector<std::string> estimates = allOrNone(exchange, rank, [&] {
    const Roster& roster = resources.membership->health()->roster();
    commitOffers(mesh, roster, entries, std::exchange(offers, {}));
    for (const int other : roster.neighbours()) roster.peer(other).connectControl();
    if (shmBuffer) resources.shmBuffer = shmBuffer->map(whileWaiting);
    connectNeighbours(*resources.membership, whileWaiting);
    const transport::LinkEstimate estimate = estimateLinks(mesh, members);
    return WireWriter().put(estimate.cost).put<std::uint8_t>(estimate.isSlowWire).bytes();
  });
  agreeOnCosts(estimates, resources.topology);
  log(options.log, LogLevel::kInfo, "rank {} of {}: {} host(s); collectives use {}, with {} KiB",
      rank, args.size, std::ranges::max(resources.topology.hostOf) + 1,
      usesShmBuffer ? "the shared-memory buffer" : "schedules", resources.grant.bytes() >> 10);
  return resources;
}

}  // namespace wigwag::detail::setup
