#pragma once

#include <wigwag/options.h>
#include <wigwag/store.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace wigwag::detail {

// The same type as Communicator::Exchange.
using Exchange = std::function<std::vector<std::string>(const std::string&)>;

// An allgather of byte strings through `store`, for setting up one communicator; it is called a few
// times, equally often on every rank. What earlier runs and earlier communicators left in the store
// is ignored. A call throws SetupError, listing the ranks concerned, if some are missing at the
// timeout, duplicated, or told another size. It honours Options::interruptCheck while it waits.
Exchange meetThrough(std::shared_ptr<Store> store, int rank, int size, const Options& options);

}  // namespace wigwag::detail
