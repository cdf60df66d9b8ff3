#include <wigwag/error.h>

#include "gloo_cuda/nccl/nccl_group.h"

namespace wigwag::detail::gpu::nccl {

std::string NcclGroup::whyUnavailable() { return "this Wigwag was built without nccl.h"; }

std::unique_ptr<NcclGroup> NcclGroup::form(Communicator& /*ranks*/,
                                           std::span<std::byte> /*scratch*/) {
  throw SetupError(whyUnavailable());
}

}  // namespace wigwag::detail::gpu::nccl
