// The public messages on strided arrays.

#include <wigwag/communicator.h>

#include <array>

#include "communicator/group.h"
#include "communicator/p2p/tag_matcher.h"

namespace wigwag {
namespace {

using detail::Access;
using detail::StridedArray;
using detail::communicator::Group;

auto postSend(const Group& group, const ConstArrayDescriptor& data, int peer, std::int64_t tag) {
  const StridedArray array(data, Access::kRead, "send", group.roster().globalRank());
  return group.tagMatcher().send(array.asBuffer(), peer, {tag}, &array);
}

auto postReceive(const Group& group, const ArrayDescriptor& data, int peer, std::int64_t tag) {
  const StridedArray array(data, Access::kWrite, "receive", group.roster().globalRank());
  return group.tagMatcher().receive(array.asBuffer(), std::array{peer}, {tag}, &array);
}

}  // namespace

void Communicator::sendArray(const ConstArrayDescriptor& data, int destination, std::int64_t tag) {
  Request(postSend(Group::of(*this), data, destination, tag)).wait();
}

Request Communicator::sendArrayAsync(const ConstArrayDescriptor& data, int destination,
                                     std::int64_t tag) {
  const Group& group = Group::of(*this);
  return group.tagMatcher().start(postSend(group, data, destination, tag));
}

Received Communicator::receiveArray(const ArrayDescriptor& data, int source, std::int64_t tag) {
  return Request(postReceive(Group::of(*this), data, source, tag)).received();
}

Request Communicator::receiveArrayAsync(const ArrayDescriptor& data, int source, std::int64_t tag) {
  const Group& group = Group::of(*this);
  return group.tagMatcher().start(postReceive(group, data, source, tag));
}

}  // namespace wigwag
