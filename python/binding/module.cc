#include "python/binding/bindings.h"

NB_MODULE(_core, module) {
  using namespace wigwag::binding;
  nb::set_leak_warnings(false);        // a daemon thread may keep its objects to the end
  module.attr("__name__") = "wigwag";  // the name that the classes show
  registerErrors();
  bindLog(module);
  bindSharedMemory(module);
  bindStores(module);
  bindStatus(module);
  bindRequests(module);
  bindReductions(module);
  bindRegistration(module);
  bindExit(module);
  nb::class_<CommunicatorHandle> communicator(
      module, "Communicator",
      "One rank's handle on a group of ranks, for arrays on the host or a GPU.",
      nb::is_weak_referenceable());
  bindCommunicator(communicator);
  bindCalls(communicator);
  module.attr("ANY_SOURCE") = wigwag::kAnySource;
  module.attr("__name__") = "wigwag._core";
}
