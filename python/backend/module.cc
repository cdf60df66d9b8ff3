#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>
#include <wigwag/error.h>

#include "python/backend/backend.h"
#include "python/backend/flags.h"
#include "python/backend/process.h"

namespace wigwag::python {
namespace {

namespace py = pybind11;

// torch deep-copies a backend's options to split it, and older versions cannot copy their own.
struct CopyableOptions : c10d::Backend::Options {
  explicit CopyableOptions(const c10d::Backend::Options& options) : Options(options) {}
};

const char* classNameOf(const Error& error) {
  if (dynamic_cast<const ArgumentError*>(&error) != nullptr) return "ArgumentError";
  if (dynamic_cast<const SetupError*>(&error) != nullptr) return "SetupError";
  if (dynamic_cast<const PeerError*>(&error) != nullptr) return "PeerError";
  if (dynamic_cast<const TimeoutError*>(&error) != nullptr) return "TimeoutError";
  if (dynamic_cast<const MismatchError*>(&error) != nullptr) return "MismatchError";
  if (dynamic_cast<const AbortError*>(&error) != nullptr) return "AbortError";
  if (dynamic_cast<const ResourceError*>(&error) != nullptr) return "ResourceError";
  return "Error";
}

// pybind11 shares its translators, so this one also serves the functions that torch binds.
void translateError(std::exception_ptr thrown) {
  try {
    std::rethrow_exception(std::move(thrown));
  } catch (const Error& error) {
    const py::object type = py::module_::import("wigwag").attr(classNameOf(error));
    const py::object message = py::bytes(error.what()).attr("decode")("utf-8", "replace");
    py::set_error(type, type(message, error.ranks()));
  }
}

void bindBackend(py::module_& module) {
  const py::call_guard<py::gil_scoped_release> releasingGil;
  py::class_<CopyableOptions, c10d::Backend::Options, c10::intrusive_ptr<CopyableOptions>>(
      module, "Options")
      .def("__deepcopy__", [](const CopyableOptions& self, const py::dict& /*memo*/) {
        return c10::make_intrusive<CopyableOptions>(self);
      });
  py::class_<Backend, c10d::Backend, c10::intrusive_ptr<Backend>>(module, "Backend")
      .def_property_readonly(
          "options",
          [](Backend& self) {
            return c10::make_intrusive<CopyableOptions>(*self.getBackendOptions());
          })
      // torch asks this of the ranks outside a new group, which have nothing to do here.
      .def("perform_nocolor_split", [](Backend& /*self*/, const py::object& /*device*/) {})
      .def("connect_chosen_devices", &Backend::connectChosenDevices, releasingGil)
      .def("shrink_to_survivors", &Backend::shrinkToSurvivors, releasingGil)
      .def("subgroup", &Backend::subgroup, releasingGil)
      .def("recent_calls", &Backend::recentCalls, releasingGil);
  module.def("create_backend", &Backend::create, releasingGil);
  module.def("prepare_for_exit", &prepareForExit, releasingGil);
  module.def("watch_for_ctrl_c", &watchForCtrlC);
}

}  // namespace
}  // namespace wigwag::python

PYBIND11_MODULE(_C, module) {
  pybind11::register_exception_translator(wigwag::python::translateError);
  wigwag::python::bindBackend(module);
  wigwag::python::bindFlags(module);
}
