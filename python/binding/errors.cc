#include <nanobind/stl/vector.h>
#include <wigwag/error.h>

#include "core/error_class.h"
#include "python/binding/bindings.h"

namespace wigwag::binding {
namespace {

// A message may quote another rank, or be cut short, so it need not be valid UTF-8.
void setPythonError(const Error& error) {
  const nb::object type = nb::module_::import_("wigwag._errors").attr(detail::classNameOf(error));
  const nb::object message = nb::bytes(error.what()).attr("decode")("utf-8", "replace");
  PyErr_SetObject(type.ptr(), type(message, error.ranks()).ptr());
}

}  // namespace

void registerErrors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const Error& error) {
      setPythonError(error);
    } catch (const Interrupted&) {
      PyOS_InterruptOccurred();  // clears it, or Python would raise a second one
      PyErr_SetNone(PyExc_KeyboardInterrupt);
    }
  });
}

}  // namespace wigwag::binding
