#include "python/backend/cuda/cuda_backend.h"
#include "python/backend/cuda/cuda_failures.h"

namespace wigwag::python::cuda {

std::unique_ptr<CudaBackend> makeCudaBackend(host::HostBackend& /*host*/) { return nullptr; }
bool isCapturingGraph() { return false; }

void throwCudaFailure() {}
void awaitCudaCalls() {}
void awaitCudaCallsIfUpdating() {}
std::exception_ptr unseenCudaFailure() { return nullptr; }
void noteRaisedForCuda(const std::string& /*cause*/) {}
void noteEscapedForCuda(const std::string& /*message*/) {}
void ignoreCudaFailures() {}
void forgetSeenCudaFailures() {}
void gateOperators() {}

void bindFlags(pybind11::module_& /*module*/) {}

}  // namespace wigwag::python::cuda
