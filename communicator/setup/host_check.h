#pragma once

#include <wigwag/communicator.h>

#include <span>

#include "communicator/setup/peer_info.h"

namespace wigwag::detail::setup {

// A store that is not Wigwag's own, such as torch's, takes an entry from anyone who can reach it.
// So this is called if a rank expects its group to be on one host. If the group is not, each rank
// must prove the secret through `exchange`, before any opens a port. Throws SetupError if one of
// another host cannot.
void requireSecretOfOtherHosts(const Communicator::Exchange& exchange,
                               std::span<const PeerInfo> infos, const PeerInfo& own,
                               const Options& options);

}  // namespace wigwag::detail::setup
