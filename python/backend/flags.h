#pragma once

#include <pybind11/pybind11.h>

namespace wigwag::python {

// Adds the library's flag primitives, over tensors and torch's current stream, if it has CUDA.
// wigwag/_flags.py checks their arguments.
void bindFlags(pybind11::module_& module);

}  // namespace wigwag::python
