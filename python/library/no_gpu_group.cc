#include <wigwag/error.h>

#include "python/library/gpu_group.h"

namespace wigwag::python {

// NOLINTBEGIN(performance-unnecessary-value-param)
std::shared_ptr<GpuGroup> makeGpuGroup(Communicator& /*world*/, int /*device*/,
                                       std::function<void()> /*interruptCheck*/) {
  throw Error("this Wigwag was built without CUDA. Install it again where nvcc is on the path");
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace wigwag::python
