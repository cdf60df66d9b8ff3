#pragma once

#include <c10/util/FunctionRef.h>
#include <wigwag/communicator.h>

#include <cstdint>
#include <span>

#include "python/backend/c10d/torch_op.h"
#include "python/backend/common.h"

namespace wigwag::python::host {

// Starts messages that can match each other, such as one group's on CPU tensors, and tells the
// process's MessageOrder of them. Any thread may call.
class MessageStarter {
 public:
  MessageStarter();

  // Runs `start`, which starts `messages`. If one of them has been overtaken, this fails `group`
  // instead, since the peer may have matched the one that overtook it.
  void startInOrder(Communicator& group, std::span<const P2pOp> messages,
                    c10::function_ref<void()> start);

 private:
  const std::uint64_t id_;
  Mutex starting_;  // so that messages start in the order that the MessageOrder is told
};

}  // namespace wigwag::python::host
