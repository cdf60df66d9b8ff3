#pragma once

// setup/ forms a group. `agreeOnGroup` runs three rounds of an allgather, in which the ranks check
// each other's `PeerInfo`, open their listeners and transports, and connect to their neighbours.
// The result is a `Membership`, which holds the `Roster` of the ranks, and the `GroupResources`.
//
// Groups differ only in the allgather. `agreeAtStore` gives it a `StoreExchange`, for ranks that
// have no connections yet. All of it runs on the thread that makes the Communicator.

#include <wigwag/communicator.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "algorithms/cost/selection.h"
#include "algorithms/schedule/geometry.h"
#include "communicator/setup/membership.h"
#include "core/os/caches.h"
#include "core/os/shared_memory.h"
#include "rendezvous/bootstrap/setup_diagnosis.h"

namespace wigwag::detail::setup {

// What the ranks of a new group have agreed on.
struct GroupResources {
  std::shared_ptr<Membership> membership;
  cost::Topology topology;
  MemoryBudget::Grant grant;
  os::SharedMemory shmBuffer;                               // empty if the group runs schedules
  std::vector<std::shared_ptr<const void>> reservations{};  // as in transport::GroupOffer
  os::CacheSizes caches{};  // this rank's, if there is a `shmBuffer`
};

// Who forms a group, and by what means.
struct GroupInitArgs {
  Communicator::Exchange exchange;
  int rank = 0;
  int size = 1;
  std::shared_ptr<communicator::Context> context = nullptr;  // null for this thread's
  std::shared_ptr<Membership> membership = nullptr;  // null unless the members are known already
  std::function<void()> whileWaiting = {};           // in place of the options' interruptCheck
  std::string job = {};                              // as in GroupTerms
  bool expectsOneHost = false;                       // likewise
  GroupLabel label = GroupLabel();
};

using bootstrap::IndirectError;

// If one rank cannot do its part, all of them throw.
GroupResources agreeOnGroup(const GroupInitArgs& args, const Options& options);

// Runs `step` on every rank and returns all ranks' results. If it throws on one, all throw: that
// rank its own exception, the others a SetupError that names it. A rank whose step has only lost a
// peer is named last.
std::vector<std::string> allOrNone(const Communicator::Exchange& exchange, int rank,
                                   const std::function<std::string()>& step);

// One block of shared memory on its way from a host's first rank to the others.
class SharedBlock {
 public:
  // The first rank makes and offers it, until this object is destroyed. Each rank reserves its
  // `ownPart`, and together those must cover the block.
  SharedBlock(mesh::Mesh& mesh, const fault::GroupHealth& health, const cost::Topology& topology,
              std::uint64_t key, std::size_t bytes, schedule::Extent ownPart);
  SharedBlock(const SharedBlock&) = delete;
  SharedBlock& operator=(const SharedBlock&) = delete;
  ~SharedBlock();

  // Once all ranks know that it was offered.
  os::SharedMemory map(const std::function<void()>& whileWaiting);

 private:
  mesh::Mesh& mesh_;
  const fault::GroupHealth& health_;
  std::uint64_t key_;
  schedule::Extent ownPart_;
  int owner_;
  os::SharedMemory own_;
};

}  // namespace wigwag::detail::setup
