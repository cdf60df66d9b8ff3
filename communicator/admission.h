#pragma once

// How a running group and its newcomers find each other at a store.
//
// Rank 0 publishes an invitation. A newcomer answers with a random ticket, and rank 0 lists the
// tickets that it admits. A store has no atomic update, so newcomers share one key, and write again
// until they are listed. An answer names its invitation, so one from a dead process is not seen.

#include <wigwag/options.h>
#include <wigwag/store.h>

#include <cstdint>
#include <memory>
#include <string>

#include "core/clock.h"

namespace wigwag::detail::communicator {

class Admission {
 public:
  struct Place {
    int rank = 0;
    int size = 0;
    std::uint64_t nonce = 0;  // of the invitation
  };

  // Throws SetupError if there is neither a secret in `options` nor a usable secret file.
  Admission(std::shared_ptr<Store> store, const Options& options);

  // A view of the store for the set-up that follows. Its values are encrypted with the secret and
  // the nonce, and any other reads as absent. So only those who have the secret can take part, and
  // nothing is left from an earlier set-up.
  std::shared_ptr<Store> storeFor(const Place& place) const;

  // On all members, with their places in the new group. Returns when `count` newcomers have theirs.
  // Throws SetupError at rank 0's timeout.
  void admit(const Place& place, int count) const;
  // On a newcomer. Throws SetupError at the deadline, or if a group invites with another secret.
  Place awaitPlace(Deadline deadline) const;

 private:
  std::shared_ptr<Store> store_;
  std::string secret_;
  Options options_;
};

}  // namespace wigwag::detail::communicator
