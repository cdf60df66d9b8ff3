#include "python/backend/interpreter.h"

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <optional>

namespace wigwag::python {

void checkSignals() {
  if (gettid() != getpid() || Py_IsInitialized() == 0) return;
  const pybind11::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw pybind11::error_already_set();
}

void withoutGil(const std::function<void()>& action) {
  std::optional<pybind11::gil_scoped_release> released;
  if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) released.emplace();
  action();
}

}  // namespace wigwag::python
