// The flags between a stream and the host, for Python.

#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <pybind11/chrono.h>
#include <torch/csrc/utils/pybind.h>
#include <wigwag/cuda/flags.h>
#include <wigwag/cuda/memory.h>

#include <optional>

#include "python/backend/cuda/cuda_backend.h"
#include "python/backend/cuda/cuda_work.h"

namespace wigwag::python::cuda {
namespace {

std::uint64_t* addressOf(const at::Tensor& flag) {
  auto* const address = static_cast<std::uint64_t*>(flag.data_ptr());
  return flag.is_cuda() ? address : deviceView(address);
}

std::uint64_t* addressOf(const std::optional<at::Tensor>& flag) {
  return flag ? addressOf(*flag) : nullptr;
}

cudaStream_t streamOf(const at::Tensor& sequence) {
  return handleOf(currentStream(sequence.device()));
}

void writeFlagFrom(const at::Tensor& flag, const at::Tensor& sequence) {
  const c10::DeviceGuard onDevice(sequence.device());
  writeFlag(addressOf(flag), CudaSequence{addressOf(sequence)}, streamOf(sequence));
}

void waitFlagFor(const at::Tensor& flag, const at::Tensor& sequence,
                 std::chrono::milliseconds timeout, const std::optional<at::Tensor>& abort,
                 const std::optional<at::Tensor>& failed) {
  const c10::DeviceGuard onDevice(sequence.device());
  waitFlag(addressOf(flag), CudaSequence{addressOf(sequence)}, streamOf(sequence),
           {.timeout = timeout, .abort = addressOf(abort), .failed = addressOf(failed)});
}

void addOne(const at::Tensor& sequence) {
  const c10::DeviceGuard onDevice(sequence.device());
  advanceSequence(CudaSequence{addressOf(sequence)}, streamOf(sequence));
}

at::Tensor mapPinned(const at::Tensor& pinned, at::Device device) {
  const c10::DeviceGuard onDevice(device);
  return at::for_blob(deviceView(pinned.data_ptr()), pinned.sizes())
      .strides(pinned.strides())
      .deleter([keepAlive = pinned.storage()](void*) {})
      .options(pinned.options().device(device))
      .target_device(device)
      .make_tensor();
}

}  // namespace

void bindFlags(pybind11::module_& module) {
  // A launch can block behind a wait, which another Python thread may have to release.
  const pybind11::call_guard<pybind11::gil_scoped_release> releasingGil;
  module.def("write_flag", &writeFlagFrom, releasingGil);
  module.def("wait_flag", &waitFlagFor, releasingGil);
  module.def("seq_add_one", &addOne, releasingGil);
  module.def("map_pinned_tensor", &mapPinned, releasingGil);
}

}  // namespace wigwag::python::cuda
