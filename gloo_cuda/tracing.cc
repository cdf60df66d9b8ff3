#include "gloo_cuda/tracing.h"

#include <nvtx3/nvToolsExt.h>

namespace wigwag::detail::gpu {
namespace {

nvtxDomainHandle_t domain() {
  static nvtxDomainRegistration_st* const handle = nvtxDomainCreateA("wigwag");
  return handle;
}

}  // namespace

TraceRange::TraceRange(const char* name) noexcept {
  nvtxEventAttributes_t attributes{};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = name;
  nvtxDomainRangePushEx(domain(), &attributes);
}

TraceRange::~TraceRange() { nvtxDomainRangePop(domain()); }

}  // namespace wigwag::detail::gpu
