#include "communicator/setup/peer_info.h"

#include <fmt/core.h>
#include <wigwag/error.h>
#include <wigwag/version.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "core/names.h"
#include "core/os/system.h"
#include "core/wire.h"
#include "rendezvous/launch/job_identity.h"

namespace wigwag::detail::setup {
namespace {

// `valueOf(rank)` must be the same for all ranks. The error blames those outside the largest set
// that agrees.
template <class ValueOf>
void requireAgreement(int size, int ownRank, ValueOf valueOf) {
  std::map<std::string, std::vector<int>> ranksByValue;
  for (int rank = 0; rank < size; ++rank) ranksByValue[valueOf(rank)].push_back(rank);
  if (ranksByValue.size() == 1) return;

  const auto usual = std::ranges::max_element(ranksByValue, {}, [](const auto& entry) {
    return std::pair(entry.second.size(), -entry.second.front());
  });
  std::string message = fmt::format("set-up on rank {}: the ranks must agree, but", ownRank);
  std::vector<int> odd;
  for (const auto& [value, ranks] : ranksByValue) {
    if (value == usual->first) continue;
    message +=
        fmt::format(" {} {} {},", describeRanks(ranks), ranks.size() == 1 ? "has" : "have", value);
    odd.insert(odd.end(), ranks.begin(), ranks.end());
  }
  std::ranges::sort(odd);
  throw SetupError(fmt::format("{} and the others {}", message, usual->first), odd);
}

// A store that is not Wigwag's own, such as torch's, admits the ranks of any job.
void requireOneJob(const std::vector<PeerInfo>& infos, int ownRank) {
  const PeerInfo* first = nullptr;
  for (const PeerInfo& info : infos) {
    if (info.job.empty()) continue;
    if (first == nullptr) first = &info;
    const launch::JobIdentity expected(first->job);
    const launch::JobIdentity found(info.job);
    if (!found.differsFrom(expected)) continue;
    throw SetupError(
        fmt::format(
            "set-up on rank {}: rank {} belongs to another job ({}) than rank {} ({}). Give "
            "each job its own MASTER_PORT or, if they are one job, the same WIGWAG_JOB_ID.",
            ownRank, info.rank, found.describe(), first->rank, expected.describe()),
        {info.rank});
  }
}

}  // namespace

PeerInfo PeerInfo::of(int rank, int size, const Options& options, std::size_t workspace,
                      connect::Endpoint endpoint, std::string job, bool expectsOneHost) {
  PeerInfo info{
      {fmt::format("Wigwag {}", WIGWAG_VERSION), fmt::format("a group size of {}", size),
       fmt::format("WIGWAG_TRANSPORT={}", nameOf(options.transport)),
       fmt::format("WIGWAG_ALGORITHM={}", nameOf(options.algorithm)),
       fmt::format("WIGWAG_CUDA_PATH={}", nameOf(options.cudaPath)),
       fmt::format("WIGWAG_REPRODUCIBLE={:d}", options.reproducible),
       options.tlsCertificate.empty() ? "no WIGWAG_TLS_CERTIFICATE" : "a WIGWAG_TLS_CERTIFICATE"},
      rank,
      os::randomId(),
      workspace,
      {},
      os::cpuQuota(),
      std::move(endpoint),
      std::move(job),
      expectsOneHost};
  // The call fails on a host with more cores than the set holds; that one is not oversubscribed.
  if (sched_getaffinity(0, sizeof info.cores, &info.cores) != 0)
    std::memset(&info.cores, 0xff, sizeof info.cores);
  return info;
}

std::string PeerInfo::serialise() const {
  WireWriter writer;
  writer.putString(settings.front()).put(static_cast<std::uint8_t>(settings.size()));
  for (const std::string& setting : settings) writer.putString(setting);
  return writer.put(rank)
      .put(nonce)
      .put(workspace)
      .put(cores)
      .put(quota)
      .putString(endpoint.serialise())
      .putString(job)
      .put<std::uint8_t>(expectsOneHost)
      .bytes();
}

std::vector<PeerInfo> PeerInfo::readAll(std::span<const std::string> serialised, int ownRank) {
  const auto size = static_cast<int>(serialised.size());
  // Nothing but the version can be read from another version's info.
  requireAgreement(size, ownRank, [&](int rank) {
    return WireReader(serialised[static_cast<std::size_t>(rank)]).getString();
  });

  std::vector<PeerInfo> infos;
  for (const std::string& bytes : serialised) {
    WireReader reader(bytes);
    reader.getString();
    PeerInfo& info = infos.emplace_back();
    info.settings.resize(reader.get<std::uint8_t>());
    for (std::string& setting : info.settings) setting = reader.getString();
    info.rank = reader.get<int>();
    info.nonce = reader.get<std::uint64_t>();
    info.workspace = reader.get<std::uint64_t>();
    info.cores = reader.get<cpu_set_t>();
    info.quota = reader.get<os::CpuQuota>();
    info.endpoint = connect::Endpoint::parse(reader.getString());
    info.job = reader.getString();
    info.expectsOneHost = reader.get<std::uint8_t>() != 0;
  }
  requireOneJob(infos, ownRank);
  for (std::size_t setting = 0; setting < infos.front().settings.size(); ++setting) {
    requireAgreement(size, ownRank, [&](int rank) {
      return infos[static_cast<std::size_t>(rank)].settings.at(setting);
    });
  }
  for (int rank = 0; rank < size; ++rank) {
    const PeerInfo& info = infos[static_cast<std::size_t>(rank)];
    if (info.rank == rank) continue;
    throw SetupError(
        fmt::format("set-up on rank {}: the one in the place of rank {} calls itself rank {}",
                    ownRank, rank, info.rank),
        {rank});
  }
  return infos;
}

// Launchers pin each rank to a core of its own, so it is the union of their sets that counts.
Oversubscription oversubscriptionOf(std::span<const PeerInfo> infos, const PeerInfo& own) {
  cpu_set_t cores{};
  int ranks = 0;
  int ranksInQuota = 0;
  for (const PeerInfo& info : infos) {
    if (info.endpoint.hostName != own.endpoint.hostName) continue;
    CPU_OR(&cores, &cores, &info.cores);
    ++ranks;
    if (own.quota.group != 0 && info.quota.group == own.quota.group) ++ranksInQuota;
  }
  if (std::min(ranksInQuota, CPU_COUNT(&cores)) > own.quota.cores) return Oversubscription::kQuota;
  return ranks > CPU_COUNT(&cores) ? Oversubscription::kCores : Oversubscription::kNone;
}

}  // namespace wigwag::detail::setup
