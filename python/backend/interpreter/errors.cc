#include "python/backend/interpreter/errors.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <string_view>
#include <utility>
#include <vector>

#include "core/error_class.h"
#include "python/backend/cuda/cuda_failures.h"
#include "python/backend/interpreter/error_log.h"

namespace wigwag::python::interpreter {
namespace {

// Only `python_type` and `raise` need the GIL, so the library's threads can make one.
class ErrorForTorch final : public torch::PyTorchError {
 public:
  explicit ErrorForTorch(const Error& error)
      : PyTorchError(error.what()), className_(detail::classNameOf(error)), error_(error) {}

  // torch calls the result with the message alone, takes no reference, and expects no exception.
  // But Python code runs here, and so may a signal handler that raises, such as Ctrl-C's.
  PyObject* python_type() override {
    try {
      const pybind11::tuple ranks(pybind11::cast(error_.ranks()));
      PyObject* const type = errors().attr("with_ranks")(errors().attr(className_), ranks).ptr();
      noteRaised();
      return type;
    } catch (const pybind11::error_already_set& raised) {
      return raised.type().inc_ref().ptr();
    }
  }

  void raise() const {
    const pybind11::object type = errors().attr(className_);
    const pybind11::object raised =
        type(pybind11::bytes(msg).attr("decode")("utf-8", "replace"), error_.ranks());
    noteRaised();
    pybind11::set_error(type, raised);
  }

  bool isTimeout() const { return is("TimeoutError"); }

 private:
  static pybind11::module_ errors() { return pybind11::module_::import("wigwag._errors"); }

  bool is(std::string_view className) const { return className == className_; }

  void noteRaised() const {
    using enum ErrorLog::Reach;
    const std::string cause = causeOf(error_.what());
    ErrorLog::noteRaised(cause, is("ArgumentError")   ? kCall
                                : is("MismatchError") ? kGroup
                                                      : kProcess);
    cuda::noteRaisedForCuda(cause);
  }

  const char* className_;
  Error error_;
};

}  // namespace

void registerErrors() {
  pybind11::register_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(forTorch(std::move(thrown)));
    } catch (const ErrorForTorch& error) {
      error.raise();
    }
  });
}

void noteEscaped(const std::string& message) {
  ErrorLog::noteEscaped(message);
  cuda::noteEscapedForCuda(message);
}

// It is not written in Python, since torch.compile would trace that around every backward pass.
pybind11::object raisingQuotedErrors(const pybind11::object& method) {
  namespace py = pybind11;
  const py::cpp_function wrapper([method](const py::args& args, const py::kwargs& kwargs) {
    try {
      return method(*args, **kwargs);
    } catch (const py::error_already_set& raised) {
      if (!raised.type().is(py::handle(PyExc_RuntimeError))) throw;
      cuda::throwCudaFailure();
      if (const std::exception_ptr quoted = ErrorLog::quotedIn(raised.what()))
        std::rethrow_exception(quoted);
      throw;
    }
  });
  return py::reinterpret_steal<py::object>(PyInstanceMethod_New(wrapper.ptr()));
}

bool isAbortBy(int rank, const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const AbortError& abort) {
    return abort.ranks() == std::vector{rank};
  } catch (...) {
    return false;
  }
}

std::exception_ptr forTorch(std::exception_ptr error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const Error& ours) {
    return std::make_exception_ptr(ErrorForTorch(ours));
  } catch (...) {  // any other stays as it is
  }
  return error;
}

bool isFromCall(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const ErrorForTorch&) {
    return true;
  } catch (...) {
    return ErrorLog::quotedIn(messageOf(error)) != nullptr;
  }
}

bool isTimeout(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(forTorch(error));
  } catch (const ErrorForTorch& ours) {
    return ours.isTimeout();
  } catch (...) {
    return false;
  }
}

}  // namespace wigwag::python::interpreter
