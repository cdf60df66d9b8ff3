#pragma once

#include <sched.h>
#include <wigwag/options.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/os/caches.h"
#include "core/os/cpu_quota.h"
#include "core/wait.h"
#include "transport/connect/endpoint.h"

namespace wigwag::detail::setup {

// What is the same on all ranks of one group, or nearly.
struct GroupTerms {
  // Each setting that all ranks must share, as "WIGWAG_TRANSPORT=tcp". The version comes first.
  std::vector<std::string> settings;
  std::string job{};  // the text of its JobIdentity, if its launcher has given it this rank
  bool expectsOneHost = false;  // as in launch::GroupOrigin

  static GroupTerms of(int size, const Options& options, std::string job, bool expectsOneHost);

  std::string serialise() const;

  // Throws SetupError, naming the ranks that stand out, unless the terms are those of one group.
  // Returns whether any rank expects the group to be on one host.
  static bool check(std::span<const std::string> serialised, int ownRank);
};

// What a rank tells the others about itself when a group is formed.
struct PeerInfo {
  int rank = 0;
  std::uint64_t nonce = 0;
  std::uint64_t workspace = 0;  // the bytes that its budget grants
  cpu_set_t cores{};
  os::CpuQuota quota;
  connect::Endpoint endpoint;

  static PeerInfo of(int rank, std::size_t workspace, connect::Endpoint endpoint);

  std::string serialise() const;

  // Throws SetupError if a rank is not in its place.
  static std::vector<PeerInfo> readAll(std::span<const std::string> serialised, int ownRank);
};

// Whether the ranks on `own`'s host are more than their cores, or those in its control group more
// than its quota lets run.
Oversubscription oversubscriptionOf(std::span<const PeerInfo> infos, const PeerInfo& own);

// For ranks that are all on `own`'s host.
os::CacheSizes cacheSizesOf(std::span<const PeerInfo> infos, const PeerInfo& own);

}  // namespace wigwag::detail::setup
