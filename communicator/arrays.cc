// The public calls on strided arrays. Each is the plain call, with the array standing for its
// buffer.

#include <wigwag/communicator.h>

#include <array>
#include <memory>

#include "communicator/call.h"
#include "communicator/call_queue.h"
#include "communicator/group.h"
#include "communicator/mailbox.h"

namespace wigwag {
namespace {

using detail::Access;
using detail::Call;
using detail::Group;
using detail::StridedArray;

// Keeps a call together with the array that it borrows.
class ArrayCall {
 public:
  ArrayCall(const Group& group, const ArrayDescriptor& data, const Reduction& op)
      : array_(data, Access::kWrite, "allreduce", group.rank()),
        call_(group.callMaker().allreduce(array_.asBuffer(), array_.asBuffer(), op)) {}

  ArrayCall(const Group& group, const ArrayDescriptor& data, int root)
      : array_(data, root == group.rank() ? Access::kRead : Access::kWrite, "broadcast",
               group.rank()),
        call_(group.callMaker().broadcast(array_.asBuffer(), array_.asBuffer(), root)) {}

  const Call& get() {
    if (!array_.isContiguous()) call_.array = &array_;
    return call_;
  }

 private:
  StridedArray array_;
  Call call_;
};

std::shared_ptr<detail::Completion> postSend(const Group& group, const ConstArrayDescriptor& data,
                                             int destination, std::int64_t tag) {
  const StridedArray array(data, Access::kRead, "send", group.rank());
  return group.mailbox().send(array.asBuffer(), destination, {tag}, &array);
}

std::shared_ptr<detail::Completion> postReceive(const Group& group, const ArrayDescriptor& data,
                                                int source, std::int64_t tag) {
  const StridedArray array(data, Access::kWrite, "receive", group.rank());
  return group.mailbox().receive(array.asBuffer(), std::array{source}, {tag}, &array);
}

}  // namespace

void Communicator::allreduceArray(const ArrayDescriptor& data, const Reduction& op) {
  const Group& group = Group::of(*this);
  group.calls().run(ArrayCall(group, data, op).get());
}

Request Communicator::allreduceArrayAsync(const ArrayDescriptor& data, const Reduction& op) {
  const Group& group = Group::of(*this);
  return Request(group.calls().submit(ArrayCall(group, data, op).get()));
}

void Communicator::broadcastArray(const ArrayDescriptor& data, int root) {
  const Group& group = Group::of(*this);
  group.calls().run(ArrayCall(group, data, root).get());
}

Request Communicator::broadcastArrayAsync(const ArrayDescriptor& data, int root) {
  const Group& group = Group::of(*this);
  return Request(group.calls().submit(ArrayCall(group, data, root).get()));
}

void Communicator::sendArray(const ConstArrayDescriptor& data, int destination, std::int64_t tag) {
  Request(postSend(Group::of(*this), data, destination, tag)).wait();
}

Request Communicator::sendArrayAsync(const ConstArrayDescriptor& data, int destination,
                                     std::int64_t tag) {
  const Group& group = Group::of(*this);
  return group.mailbox().start(postSend(group, data, destination, tag));
}

Received Communicator::receiveArray(const ArrayDescriptor& data, int source, std::int64_t tag) {
  return Request(postReceive(Group::of(*this), data, source, tag)).received();
}

Request Communicator::receiveArrayAsync(const ArrayDescriptor& data, int source, std::int64_t tag) {
  const Group& group = Group::of(*this);
  return group.mailbox().start(postReceive(group, data, source, tag));
}

}  // namespace wigwag
