#pragma once

// rendezvous/bootstrap/ lets ranks that have no connections yet exchange bytes through a store.
// `allgatherThrough` is that exchange, `RendezvousKeys` its records in the store, and
// `SetupDiagnosis` the error that all ranks report if it fails. It polls, on the thread that sets
// up the communicator.

#include <wigwag/options.h>
#include <wigwag/store.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "rendezvous/bootstrap/setup_diagnosis.h"

namespace wigwag::detail::bootstrap {

// The same type as Communicator::Exchange.
using Exchange = std::function<std::vector<std::string>(const std::string&)>;

// Looks for ranks that die during the bootstrap. It is called on the bootstrap's thread.
class BootstrapObserver {
 public:
  virtual ~BootstrapObserver() = default;

  // This rank is about to publish its first JoinRecord, which has `nonce`.
  virtual void attend(std::uint64_t nonce) = 0;
  // The process with `nonce` has joined this epoch, and not an earlier one, as `rank`.
  virtual void confirmPeer(int rank, std::uint64_t nonce) = 0;
  // Called between any two polls of the store. Once it has found a death, it keeps returning it.
  virtual std::optional<SetupDiagnosis> findDeath() = 0;
};

// An allgather of byte strings through `store`, for setting up one communicator; it is called a few
// times, equally often on every rank. The strings are encrypted, so those who only read the store,
// then or later, learn nothing of them. What earlier runs and earlier communicators left in the
// store is ignored. A call throws SetupError, listing the ranks concerned, if some are missing at
// the timeout, duplicated, or told another size, or if `observer` finds one dead. It honours
// Options::interruptCheck while it waits. The observer, if any, must outlive the result.
Exchange allgatherThrough(std::shared_ptr<Store> store, int rank, int size, const Options& options,
                          BootstrapObserver* observer = nullptr);

}  // namespace wigwag::detail::bootstrap
