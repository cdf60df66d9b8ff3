#pragma once

#include "gloo_cuda/protocol/alltoallv.h"
#include "gloo_cuda/protocol/local.h"
#include "gloo_cuda/protocol/message.h"
#include "gloo_cuda/protocol/nccl_boundary.h"
#include "gloo_cuda/protocol/one_shot.h"
#include "gloo_cuda/protocol/proxy.h"
#include "gloo_cuda/protocol/swap.h"
#include "gloo_cuda/protocol/two_shot.h"
#include "gloo_cuda/protocol/zero_copy.h"

namespace wigwag::detail::gpu::protocol {

// Calls `visit` with the struct of `algorithm`.
template <class Visit>
WIGWAG_PROTOCOL void withAlgorithm(KernelAlgorithm algorithm, Visit visit) {
  switch (algorithm) {
    case KernelAlgorithm::kOneShot:
      return visit(OneShotAlgorithm{});
    case KernelAlgorithm::kSwap:
      return visit(SwapAlgorithm{});
    case KernelAlgorithm::kTwoShot:
      return visit(TwoShotAlgorithm{});
    case KernelAlgorithm::kZeroCopy:
      return visit(ZeroCopyAlgorithm{});
    case KernelAlgorithm::kAlltoallv:
      return visit(AlltoallvAlgorithm{});
    case KernelAlgorithm::kMessage:
      return visit(MessageAlgorithm{});
    case KernelAlgorithm::kProxyCollective:
      return visit(ProxyAlgorithm</*kIsMessage=*/false>{});
    case KernelAlgorithm::kProxyMessage:
      return visit(ProxyAlgorithm</*kIsMessage=*/true>{});
    case KernelAlgorithm::kLocal:
      return visit(LocalAlgorithm{});
    case KernelAlgorithm::kNcclBegin:
    case KernelAlgorithm::kNcclEnd:
      return visit(NcclBoundary{});
  }
}

}  // namespace wigwag::detail::gpu::protocol
