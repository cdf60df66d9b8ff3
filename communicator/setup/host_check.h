#pragma once

#include <wigwag/communicator.h>

#include <span>
#include <string>
#include <string_view>

#include "communicator/setup/peer_info.h"

namespace wigwag::detail::setup {

// A store that is not Wigwag's own, such as torch's, takes an entry from anyone who can reach it.
// So this is called if a rank expects its group to be on one host. If the group is not, each rank
// must prove the secret through `exchange`. Throws SetupError if one of another host cannot.
void requireSecretOfOtherHosts(const Communicator::Exchange& exchange,
                               std::span<const PeerInfo> infos, const PeerInfo& own,
                               const Options& options);

// That secret, and the error for a rank that lacks it. A `StoreExchange` asks it of its neighbours
// before it opens a port for them.
std::string secretForOtherHosts(const Options& options);
[[noreturn]] void refuseOtherHost(int ownRank, int rank, std::string_view name);

}  // namespace wigwag::detail::setup
