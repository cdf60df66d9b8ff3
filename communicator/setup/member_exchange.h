#pragma once

#include <wigwag/communicator.h>

#include <chrono>
#include <span>

namespace wigwag::detail::p2p {
class TagMatcher;
}

namespace wigwag::detail::setup {

// An allgather among some ranks of a group, in messages between them, so that the other ranks need
// not take part. `tagMatcher` and `ranks` must outlive it. `timeout` is the group's.
Communicator::Exchange exchangeAmong(p2p::TagMatcher& tagMatcher, int rank,
                                     std::span<const int> ranks, std::chrono::milliseconds timeout);

}  // namespace wigwag::detail::setup
