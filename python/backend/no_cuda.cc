#include "python/backend/cuda_channel.h"
#include "python/backend/flags.h"

namespace wigwag::python {

std::unique_ptr<CudaChannel> makeCudaChannel(HostChannel& /*host*/) { return nullptr; }

void bindFlags(pybind11::module_& /*module*/) {}

}  // namespace wigwag::python
