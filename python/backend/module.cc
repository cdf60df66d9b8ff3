#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>

#include "python/backend/c10d/backend.h"
#include "python/backend/c10d/future.h"
#include "python/backend/cuda/cuda_failures.h"
#include "python/backend/interpreter/ctrl_c.h"
#include "python/backend/interpreter/errors.h"
#include "python/backend/interpreter/exit.h"
#include "python/library/exit_status.h"

namespace wigwag::python {
namespace {

namespace py = pybind11;

// torch deep-copies a backend's options to split it, and older versions cannot copy their own.
struct CopyableOptions : c10d::Backend::Options {
  explicit CopyableOptions(const c10d::Backend::Options& options) : Options(options) {}
};

void bindBackend(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> releasingGil;
  py::class_<CopyableOptions, c10d::Backend::Options, c10::intrusive_ptr<CopyableOptions>>(
      module, "Options")
      .def("__deepcopy__", [](const CopyableOptions& self, const py::dict& /*memo*/) {
        return c10::make_intrusive<CopyableOptions>(self);
      });
  py::class_<GroupIdentity>(module, "GroupIdentity")
      .def(py::init<std::string, std::string, std::vector<int>>());
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def_property_readonly(
          "options",
          [](Backend& self) {
            return c10::make_intrusive<CopyableOptions>(*self.getBackendOptions());
          })
      // torch asks this of the ranks outside a new group, which have nothing to do here.
      .def("perform_nocolor_split", [](Backend& /*self*/, const py::object& /*device*/) {})
      .def("set_identity", &Backend::setIdentity, releasingGil)
      .def("connect_chosen_devices", &Backend::connectChosenDevices, releasingGil)
      .def("shrink_to_survivors", &Backend::shrinkToSurvivors, releasingGil)
      .def("grow", &Backend::grow, releasingGil)
      .def("finished_calls", &Backend::finishedCalls, releasingGil)
      .def("finished_before_shrink", &Backend::finishedBeforeShrink)
      .def(
          "has_failed", [](Backend& self) { return self.getError() != c10d::ErrorType::SUCCESS; },
          releasingGil)
      .def("subgroup", &Backend::subgroup, releasingGil)
      .def("recent_calls", &Backend::recentCalls, releasingGil);
  module.def("create_backend", &Backend::create, releasingGil);
  module.def("create_unconnected_backend",
             [](const Backend::StorePtr& store, int rank, int size,
                std::chrono::milliseconds timeout, const GroupIdentity& identity) {
               return c10::make_intrusive<Backend>(store, rank, size, timeout, identity);
             });
  module.def("join", &Backend::join, releasingGil);
  module.def("prepare_for_exit", &interpreter::prepareForExit, releasingGil);
  module.def("note_escaped", &interpreter::noteEscaped);
  module.def("raising_quoted_errors", &interpreter::raisingQuotedErrors);
  module.def("fail_at_exit", &failAtExit);
  module.def("begin_job", [] {
    host::Callback::restartCounts();
    cuda::forgetSeenCudaFailures();
  });
  module.def("watch_for_ctrl_c", &interpreter::watchForCtrlC);
  module.def("note_signals_handled", &interpreter::noteSignalsHandled);
}

// Python refuses to set an attribute of a class that is written in C.
void setMethod(const py::type& type, const py::str& name, const py::object& method) {
  auto* const object = reinterpret_cast<PyTypeObject*>(type.ptr());
  py::reinterpret_borrow<py::dict>(object->tp_dict)[name] = method;
  PyType_Modified(object);
}

void bindGates(py::module_& module) {
  module.def("note_batch", &Backend::noteBatch);
  module.def("gate_operators", &cuda::gateOperators);
  module.def("raise_cuda_failure", &cuda::throwCudaFailure);
  module.def("await_cuda_calls", &cuda::awaitCudaCalls);
  module.def("set_updating_weights",
             [](bool isOn) { return std::exchange(cuda::isUpdatingWeights, isOn); });
  module.def("set_method", &setMethod);
}

}  // namespace
}  // namespace wigwag::python

PYBIND11_MODULE(_C, module) {
  wigwag::python::interpreter::registerErrors();
  wigwag::python::bindBackend(module);
  wigwag::python::bindFutures(module);
  wigwag::python::bindCombinedWork(module);
  wigwag::python::host::WorkRegistry::bindWorks(module);
  wigwag::python::bindGates(module);
  wigwag::python::cuda::bindFlags(module);
}
