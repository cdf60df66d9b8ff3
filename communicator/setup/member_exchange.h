#pragma once

#include <wigwag/communicator.h>

#include <span>

namespace wigwag::detail::p2p {
class TagMatcher;
}

namespace wigwag::detail::setup {

// An allgather among some ranks of a group, in messages between them, so that the other ranks need
// not take part. `tagMatcher` and `ranks` must outlive it.
Communicator::Exchange exchangeAmong(p2p::TagMatcher& tagMatcher, int rank,
                                     std::span<const int> ranks);

}  // namespace wigwag::detail::setup
