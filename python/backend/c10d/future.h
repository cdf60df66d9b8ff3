#pragma once

#include <torch/csrc/utils/pybind.h>

#include <optional>

#include "python/backend/c10d/work.h"

namespace wigwag::python {

// What Python gets for `future`. With a source, it is of the class in wigwag/_futures.py.
pybind11::object futureForPython(FuturePtr future, std::optional<FutureSource> source);

// pybind11 gives Python the most derived class that is registered, also from torch's own functions.
template <class Work>
void bindWork(pybind11::module_& module, const char* name) {
  pybind11::class_<Work, c10d::Work, c10::intrusive_ptr<Work>>(module, name)
      .def("get_future",
           [](Work& work) { return futureForPython(work.getFuture(), work.futureSource()); });
}

void bindFutures(pybind11::module_& module);

}  // namespace wigwag::python
