#include "communicator/setup/peer_info.h"

#include <fmt/core.h>
#include <wigwag/error.h>
#include <wigwag/version.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <utility>

#include "core/names.h"
#include "core/os/system.h"
#include "core/wire.h"
#include "rendezvous/bootstrap/setup_diagnosis.h"
#include "rendezvous/launch/job_identity.h"

namespace wigwag::detail::setup {
namespace {

// `valueOf(rank)` must be the same for all ranks.
template <class ValueOf>
void requireAgreement(int size, int ownRank, ValueOf valueOf) {
  std::map<std::string, std::vector<int>> ranksByValue;
  for (int rank = 0; rank < size; ++rank) ranksByValue[valueOf(rank)].push_back(rank);
  const auto diagnosis = bootstrap::SetupDiagnosis::ofSetting(ranksByValue);
  if (!diagnosis.text.empty()) diagnosis.raise(ownRank, fmt::format("set-up on rank {}", ownRank));
}

// A store that is not Wigwag's own, such as torch's, admits the ranks of any job.
void requireOneJob(const std::vector<GroupTerms>& terms, int ownRank) {
  const auto first = std::ranges::find_if(terms, [](const auto& own) { return !own.job.empty(); });
  for (auto next = first; next != terms.end(); ++next) {
    const launch::JobIdentity expected(first->job);
    const launch::JobIdentity found(next->job);
    if (next->job.empty() || !found.differsFrom(expected)) continue;
    const auto rank = static_cast<int>(next - terms.begin());
    throw SetupError(
        fmt::format(
            "set-up on rank {}: rank {} belongs to another job ({}) than rank {} ({}). Give "
            "each job its own MASTER_PORT or, if they are one job, the same WIGWAG_JOB_ID.",
            ownRank, rank, found.describe(), first - terms.begin(), expected.describe()),
        {rank});
  }
}

}  // namespace

GroupTerms GroupTerms::of(int size, const Options& options, std::string job, bool expectsOneHost) {
  return {
      {fmt::format("Wigwag {}", WIGWAG_VERSION), fmt::format("a group size of {}", size),
       fmt::format("WIGWAG_TRANSPORT={}", nameOf(options.transport)),
       fmt::format("WIGWAG_ALGORITHM={}", nameOf(options.algorithm)),
       fmt::format("WIGWAG_CUDA_PATH={}", nameOf(options.cudaPath)),
       fmt::format("WIGWAG_REPRODUCIBLE={:d}", options.reproducible),
       options.tlsCertificate.empty() ? "no WIGWAG_TLS_CERTIFICATE" : "a WIGWAG_TLS_CERTIFICATE"},
      std::move(job),
      expectsOneHost};
}

std::string GroupTerms::serialise() const {
  WireWriter writer;
  writer.putString(settings.front()).put(static_cast<std::uint8_t>(settings.size()));
  for (const std::string& setting : settings) writer.putString(setting);
  return writer.putString(job).put<std::uint8_t>(expectsOneHost).bytes();
}

bool GroupTerms::check(std::span<const std::string> serialised, int ownRank) {
  if (std::ranges::adjacent_find(serialised, std::not_equal_to()) == serialised.end())
    serialised = serialised.first(1);
  const auto size = static_cast<int>(serialised.size());
  // Nothing but the version can be read from another version's terms.
  requireAgreement(size, ownRank, [&](int rank) {
    return WireReader(serialised[static_cast<std::size_t>(rank)]).getString();
  });

  std::vector<GroupTerms> all;
  for (const std::string& bytes : serialised) {
    WireReader reader(bytes);
    reader.getString();
    GroupTerms& terms = all.emplace_back();
    terms.settings.resize(reader.get<std::uint8_t>());
    for (std::string& setting : terms.settings) setting = reader.getString();
    terms.job = reader.getString();
    terms.expectsOneHost = reader.get<std::uint8_t>() != 0;
  }
  requireOneJob(all, ownRank);
  for (std::size_t setting = 0; setting < all.front().settings.size(); ++setting) {
    requireAgreement(size, ownRank, [&](int rank) {
      return all[static_cast<std::size_t>(rank)].settings.at(setting);
    });
  }
  return std::ranges::any_of(all, &GroupTerms::expectsOneHost);
}

PeerInfo PeerInfo::of(int rank, std::size_t workspace, connect::Endpoint endpoint) {
  PeerInfo info{rank, os::randomId(), workspace, {}, os::cpuQuota(), std::move(endpoint)};
  // The call fails on a host with more cores than the set holds; that one is not oversubscribed.
  if (sched_getaffinity(0, sizeof info.cores, &info.cores) != 0)
    std::memset(&info.cores, 0xff, sizeof info.cores);
  return info;
}

std::string PeerInfo::serialise() const {
  WireWriter writer;
  writer.put(rank).put(nonce).put(workspace).put(cores).put(quota);
  return writer.putString(endpoint.serialise()).bytes();
}

std::vector<PeerInfo> PeerInfo::readAll(std::span<const std::string> serialised, int ownRank) {
  std::vector<PeerInfo> infos;
  infos.reserve(serialised.size());
  for (const std::string& bytes : serialised) {
    const auto rank = static_cast<int>(infos.size());
    WireReader reader(bytes);
    const PeerInfo& info = infos.emplace_back(
        PeerInfo{reader.get<int>(), reader.get<std::uint64_t>(), reader.get<std::uint64_t>(),
                 reader.get<cpu_set_t>(), reader.get<os::CpuQuota>(),
                 connect::Endpoint::parse(reader.getString())});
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

os::CacheSizes cacheSizesOf(std::span<const PeerInfo> infos, const PeerInfo& own) {
  std::vector<cpu_set_t> ranks;
  for (const PeerInfo& info : infos) ranks.push_back(info.cores);
  return os::cacheSizesOf(own.cores, ranks);
}

}  // namespace wigwag::detail::setup
