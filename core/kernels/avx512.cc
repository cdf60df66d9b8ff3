#include "core/kernels/fold.h"

namespace wigwag::detail {

constinit const KernelTable kAvx512Kernels = kernelTable();

}  // namespace wigwag::detail
