#pragma once

#include <sched.h>
#include <wigwag/options.h>

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "core/os/cpu_quota.h"
#include "core/wait.h"
#include "transport/connect/endpoint.h"

namespace wigwag::detail::setup {

// What a rank tells the others about itself when a group is formed.
struct PeerInfo {
  // Each setting that all ranks must share, as "WIGWAG_TRANSPORT=tcp". The version comes first.
  std::vector<std::string> settings;
  int rank = 0;
  std::uint64_t nonce = 0;
  std::uint64_t workspace = 0;  // the bytes that its budget grants
  cpu_set_t cores{};
  os::CpuQuota quota;
  connect::Endpoint endpoint;
  std::string job{};  // the text of its JobIdentity, if its launcher has given it this rank
  bool expectsOneHost = false;  // as in launch::GroupOrigin

  static PeerInfo of(int rank, int size, const Options& options, std::size_t workspace,
                     connect::Endpoint endpoint, std::string job, bool expectsOneHost);

  std::string serialise() const;

  // Throws SetupError, naming the ranks that stand out, unless the infos are those of one group.
  static std::vector<PeerInfo> readAll(std::span<const std::string> serialised, int ownRank);
};

// Whether the ranks on `own`'s host are more than their cores, or those in its control group more
// than its quota lets run.
Oversubscription oversubscriptionOf(std::span<const PeerInfo> infos, const PeerInfo& own);

}  // namespace wigwag::detail::setup
