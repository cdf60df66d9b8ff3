#include "python/backend/errors.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/utils/pybind.h>

#include <utility>
#include <vector>

namespace wigwag::python {
namespace {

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

// Only `python_type` and `raise` need the GIL, so the library's threads can make one.
class ErrorForTorch final : public torch::PyTorchError {
 public:
  explicit ErrorForTorch(const Error& error)
      : PyTorchError(error.what()), className_(classNameOf(error)), ranks_(error.ranks()) {}

  // torch calls the result with the message alone, and takes no reference.
  PyObject* python_type() override {
    const pybind11::tuple ranks(pybind11::cast(ranks_));
    return errors().attr("with_ranks")(errors().attr(className_), ranks).ptr();
  }

  void raise() const {
    const pybind11::object type = errors().attr(className_);
    pybind11::set_error(type,
                        type(pybind11::bytes(msg).attr("decode")("utf-8", "replace"), ranks_));
  }

 private:
  static pybind11::module_ errors() { return pybind11::module_::import("wigwag._errors"); }

  const char* className_;
  std::vector<int> ranks_;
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

std::exception_ptr forTorch(std::exception_ptr error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const Error& ours) {
    return std::make_exception_ptr(ErrorForTorch(ours));
  } catch (...) {  // NOLINT(bugprone-empty-catch): any other stays as it is
  }
  return error;
}

}  // namespace wigwag::python
