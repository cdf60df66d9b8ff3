#pragma once

#include <wigwag/communicator.h>

#include <span>

namespace wigwag::detail {

class Mailbox;

// An allgather among some ranks of a group, in messages by way of the first of them, so that the
// other ranks need not take part. `mailbox` and `ranks` must outlive it.
Communicator::Exchange exchangeAmong(Mailbox& mailbox, int rank, std::span<const int> ranks);

}  // namespace wigwag::detail
