#pragma once

#include <wigwag/communicator.h>
#include <wigwag/options.h>
#include <wigwag/store.h>

#include <memory>

namespace wigwag::detail {

// An allgather of byte strings through `store`, for setting up one communicator; it is called a few
// times, equally often on every rank. What earlier runs and earlier communicators left in the store
// is ignored. A call throws SetupError, listing the ranks concerned, if some are missing at the
// timeout, duplicated, or told another size. It honours Options::interruptCheck while it waits.
Communicator::Exchange meetThrough(std::shared_ptr<Store> store, int rank, int size,
                                   const Options& options);

}  // namespace wigwag::detail
