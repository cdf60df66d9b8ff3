#include "core/kernels/fold.h"

namespace wigwag::detail {

constinit const KernelTable kAvx2Kernels = kernelTable();

}  // namespace wigwag::detail
