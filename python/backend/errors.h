#pragma once

#include <wigwag/error.h>

#include <exception>

namespace wigwag::python {

// Makes the library's errors reach Python as the classes of wigwag/_errors.py, through every
// function that pybind11 binds, torch's too.
void registerErrors();

// torch binds some functions by hand, such as the backward pass, and those turn an exception that
// they do not know into a bare RuntimeError. This gives an `Error` a form that they know.
std::exception_ptr forTorch(std::exception_ptr error);

template <class Action>
auto throwingForTorch(Action action) {
  try {
    return action();
  } catch (const Error&) {
    std::rethrow_exception(forTorch(std::current_exception()));
  }
}

}  // namespace wigwag::python
