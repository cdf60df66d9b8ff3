#include "core/reduce/kernels/fold.h"

namespace wigwag::detail::kernels {

constinit const KernelTable kAvx2Kernels = kernelTable();

}  // namespace wigwag::detail::kernels
