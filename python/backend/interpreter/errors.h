#pragma once

#include <pybind11/pytypes.h>
#include <wigwag/error.h>

#include <exception>
#include <string>

namespace wigwag::python::interpreter {

// Makes the library's errors reach Python as the classes of wigwag/_errors.py, through every
// function that pybind11 binds, torch's too. An error counts as seen at that moment, and not when
// it is thrown in C++.
void registerErrors();

// The error with this message has escaped from a future's callback, and so counts as not raised.
void noteEscaped(const std::string& message);

// torch passes such an error on as a plain RuntimeError that quotes it. This wraps a method that
// may raise one of those, so that it raises the error itself.
pybind11::object raisingQuotedErrors(const pybind11::object& method);

// A rank knows of its own abort, so that error needs no report.
bool isAbortBy(int rank, const std::exception_ptr& error);

// torch binds some functions by hand, such as the backward pass, and those turn an exception that
// they do not know into a bare RuntimeError. This gives an `Error` a form that they know.
std::exception_ptr forTorch(std::exception_ptr error);

// Whether it has that form, or quotes the error of a call, as that of a callback's future does.
bool isFromCall(const std::exception_ptr& error);

// For either form.
bool isTimeout(const std::exception_ptr& error);

template <class Action>
auto throwingForTorch(Action action) {
  try {
    return action();
  } catch (const Error&) {
    std::rethrow_exception(forTorch(std::current_exception()));
  }
}

}  // namespace wigwag::python::interpreter
