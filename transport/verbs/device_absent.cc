// For a build without the headers of libibverbs.

#include "transport/verbs/device.h"

namespace wigwag::detail::verbs {
namespace {

[[noreturn]] void throwAbsent() {
  throw SetupError("this build of Wigwag was made without the headers of libibverbs");
}

}  // namespace

std::vector<Port> listPorts() { throwAbsent(); }

std::shared_ptr<RdmaDevice> openDevice(const Port& /*port*/, QueueSettings /*settings*/) {
  throwAbsent();
}

}  // namespace wigwag::detail::verbs
