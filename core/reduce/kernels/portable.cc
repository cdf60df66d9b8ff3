#include "core/reduce/kernels/fold.h"

namespace wigwag::detail::kernels {

constinit const KernelTable kPortableKernels = kernelTable();

}  // namespace wigwag::detail::kernels
