#pragma once

#include <cstdint>
#include <string>

#include "rendezvous/launch/job_identity.h"

namespace wigwag::detail::launch {

// What the environment says of this process's place in its job.
struct LaunchInfo {
  int rank = 0;
  int size = 1;

  // It does not differ between the ranks of one job, on any host.
  JobIdentity identity;

  // If a launcher says that all ranks are on this host: a name that no other job here has.
  std::string localName;

  // Otherwise, and if there is more than one rank: where rank 0 serves the store.
  std::string host;
  std::uint16_t port = 0;
  // Where the launcher has put rank 0, if it says. MASTER_ADDR comes before it.
  std::string firstHost;
  // What a launcher says of where the ranks are. Containers with networks of their own are hosts.
  enum class Spread : std::uint8_t { kUnknown, kOneHost, kSeveralHosts };
  Spread spread = Spread::kUnknown;
  // The launcher counts all ranks on one host, whether or not they are in containers there.
  bool isLaunchedOnOneHost = false;
};

// Whether a launcher or the user has made this process a part of a job.
bool hasRank();

// Throws SetupError, naming the variable that is missing or makes no sense.
LaunchInfo jobFromEnvironment();

// What the launcher's variables say of a group that this process is about to join through a store.
struct GroupOrigin {
  // The job's identity, if the process has the same rank and size in the group as in its job.
  // Otherwise the default one, since a group with other numbers may join several jobs on purpose.
  JobIdentity identity;
  // The job was launched on one host, and is large enough to hold the group.
  bool expectsOneHost = false;
};

GroupOrigin originOfGroup(int rank, int size);

}  // namespace wigwag::detail::launch
