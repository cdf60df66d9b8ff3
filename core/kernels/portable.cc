#include "core/kernels/fold.h"

namespace wigwag::detail {

constinit const KernelTable kPortableKernels = kernelTable();

}  // namespace wigwag::detail
