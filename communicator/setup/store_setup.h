#pragma once

#include <wigwag/store.h>

#include <memory>
#include <string>

#include "communicator/setup/setup.h"

namespace wigwag::detail::setup {

// Who forms a group at a store.
struct StoreInitArgs {
  std::shared_ptr<Store> store;
  int rank = 0;
  int size = 1;
  Options waiting;  // the timeout and the interruptCheck of set-up itself
  std::shared_ptr<communicator::Context> context = nullptr;  // null for this thread's
  std::string job = {};                                      // as in GroupTerms
  bool expectsOneHost = false;                               // likewise
  bool isStoreFresh = false;  // it can hold nothing of an earlier run
  GroupLabel label = GroupLabel();
};

// If one rank cannot do its part, is missing or dies, all of them throw.
GroupResources agreeAtStore(StoreInitArgs args, const Options& options);

}  // namespace wigwag::detail::setup
