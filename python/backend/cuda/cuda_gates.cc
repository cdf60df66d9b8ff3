// A gate makes an operator of torch's raise the error of a failed CUDA call.
//
// The gates are kernels for the dispatch key BackendSelect. Every call of an operator passes that
// key, in any mode and on any thread, just before its device's kernel, and these operators have no
// use for it.

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/copy_ops.h>
#include <torch/csrc/utils/pybind.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <string>
#include <string_view>

#include "python/backend/cuda/cuda_domain.h"
#include "python/backend/cuda/cuda_failures.h"
#include "python/backend/cuda/cuda_work.h"

namespace wigwag::python::cuda {
namespace {

constexpr c10::DispatchKey kGateKey = c10::DispatchKey::BackendSelect;
constexpr c10::DispatchKeySet kAfterGate(c10::DispatchKeySet::FULL_AFTER, kGateKey);

// Each updates `running_mean` in place, if it is given one and is not told that it is not training.
constexpr std::array<std::string_view, 7> kStatisticsUpdates = {
    "aten::native_batch_norm",
    "aten::cudnn_batch_norm",
    "aten::_native_batch_norm_legit",
    "aten::_batch_norm_with_update",
    "aten::batch_norm_update_stats",
    "aten::batch_norm_gather_stats",
    "aten::batch_norm_gather_stats_with_counts"};

// A copy that blocks waits first, so that its destination stays as it was.
at::Tensor& gatedCopy(c10::DispatchKeySet keys, at::Tensor& to, const at::Tensor& from,
                      bool nonBlocking) {
  const bool leavesGpu = from.is_cuda() && to.is_cpu();
  if (leavesGpu && !nonBlocking) awaitCudaCalls();
  at::_ops::copy_::redispatch(keys & kAfterGate, to, from, nonBlocking);
  if (leavesGpu) throwCudaFailure();
  return to;
}

// Pinned memory counts as the GPU's, since a stream may have written it.
void gatedRead(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  const c10::IValue& first = torch::jit::peek(*stack, 0, op.schema().arguments().size());
  if (keys.has_backend(c10::BackendComponent::CUDABit)) {
    op.redispatchBoxed(keys & kAfterGate, stack);
    return throwCudaFailure();
  }
  const at::Tensor onHost = first.isTensor() ? first.toTensor() : at::Tensor();
  op.redispatchBoxed(keys & kAfterGate, stack);
  if (isCudaFailureDue() && onHost.defined() && onHost.is_pinned()) throwCudaFailure();
}

void gatedStatisticsUpdate(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                           torch::jit::Stack* stack) {
  const auto argument = [&](const char* name) {
    const std::optional<int> index = op.schema().argumentIndexWithName(name);
    return index ? torch::jit::peek(*stack, *index, op.schema().arguments().size()) : c10::IValue();
  };
  const c10::IValue mean = argument("running_mean");
  const c10::IValue training = argument("training");
  const auto run = [&] { op.redispatchBoxed(keys & kAfterGate, stack); };
  const bool updates = mean.isTensor() && mean.toTensor().defined() && mean.toTensor().is_cuda() &&
                       (training.isNone() || training.toBool());
  if (!updates) return run();
  awaitCudaCalls();
  if (!hasUsedCuda() || !isCapturing(currentStream(mean.toTensor().device()))) return run();
  const pybind11::gil_scoped_acquire holdingGil;
  const pybind11::object restore =
      pybind11::module_::import("wigwag._captures")
          .attr("save")(pybind11::make_tuple(mean.toTensor(),
                                             argument("running_var").toOptional<at::Tensor>()));
  {
    const pybind11::gil_scoped_release releasingGil;
    run();
  }
  restore();
}

// torch tags the operators whose result, or the shape of it, the host learns from the data. Those
// that are made of others are gated through those.
bool readsValues(const c10::OperatorHandle& op) {
  return (op.hasTag(at::Tag::data_dependent_output) || op.hasTag(at::Tag::dynamic_output_shape)) &&
         !op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd);
}

void registerGates() {
  auto* const library =  // never destroyed
      new torch::Library(torch::Library::IMPL, "aten", kGateKey, __FILE__, __LINE__);
  library->impl("copy_", TORCH_FN(gatedCopy));
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(kGateKey)) continue;
    const std::string whole = c10::toString(name);
    if (readsValues(*op)) {
      library->impl(whole.c_str(), torch::CppFunction::makeFromBoxedFunction<&gatedRead>());
    } else if (std::ranges::find(kStatisticsUpdates, name.name) != kStatisticsUpdates.end()) {
      library->impl(whole.c_str(),
                    torch::CppFunction::makeFromBoxedFunction<&gatedStatisticsUpdate>());
    }
  }
}

// Enqueues the test whether the epoch that is current now has failed, and returns its result.
at::Tensor enqueueFailureTest(at::Device device) {
  return isRaised(cudaDomain().failureFlag(cudaDomain().epoch()), device);
}

void bindCaptures() {
  const pybind11::call_guard<pybind11::gil_scoped_release> releasingGil;
  const auto prepare = [] { return hasUsedCuda() && cudaDomain().failureFlag(0) != nullptr; };
  pybind11::module_::import("wigwag._C")
      .def("prepare_for_capture", prepare, releasingGil)
      .def("captured_calls", &capturedCalls)
      .def("note_replay", &noteReplay, releasingGil)
      .def("enqueue_failure_test", &enqueueFailureTest, releasingGil);
}

}  // namespace

void prepareForUpdate(at::Device device) {
  if (isCapturing(currentStream(device))) {
    const pybind11::gil_scoped_acquire holdingGil;
    pybind11::module_::import("wigwag._steps").attr("before_call_in_step")();
    return;
  }
  // CUDA cannot load a kernel while a stream waits.
  static std::atomic<std::uint64_t> loaded = 0;  // a bit for each device
  const std::uint64_t bit = std::uint64_t{1} << device.index();
  if ((loaded & bit) != 0) return;
  enqueueFailureTest(device);
  Staging::loadKernels(device);
  loaded |= bit;
}

void gateOperators() {
  static std::once_flag once;
  std::call_once(once, [] {
    bindCaptures();
    registerGates();
  });
}

}  // namespace wigwag::python::cuda
