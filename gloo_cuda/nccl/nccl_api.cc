#include "gloo_cuda/nccl/nccl_api.h"

#include <wigwag/error.h>

#include <cstdlib>
#include <string>

#include "core/os/dynamic_library.h"

namespace wigwag::detail::gpu::nccl {
namespace {

struct Loaded {
  Loaded() {
    // Otherwise a graph's kernels write straight into their peers' buffers, with their own counts.
    // Ranks that replay different graphs would then write outside them.
    setenv("NCCL_GRAPH_REGISTER", "0", /*replace=*/0);
    take(api.getUniqueId, "ncclGetUniqueId");
    take(api.commInitRankConfig, "ncclCommInitRankConfig");
    take(api.commGetAsyncError, "ncclCommGetAsyncError");
    take(api.commSplit, "ncclCommSplit");
    take(api.commAbort, "ncclCommAbort");
    take(api.commDestroy, "ncclCommDestroy");
    take(api.getErrorString, "ncclGetErrorString");
    take(api.getLastError, "ncclGetLastError");
    take(api.groupStart, "ncclGroupStart");
    take(api.groupEnd, "ncclGroupEnd");
    take(api.redOpCreatePreMulSum, "ncclRedOpCreatePreMulSum");
    take(api.redOpDestroy, "ncclRedOpDestroy");
    take(api.allReduce, "ncclAllReduce");
    take(api.reduce, "ncclReduce");
    take(api.reduceScatter, "ncclReduceScatter");
    take(api.broadcast, "ncclBroadcast");
    take(api.allGather, "ncclAllGather");
    take(api.send, "ncclSend");
    take(api.recv, "ncclRecv");
  }

  template <class Function>
  void take(Function*& function, const char* name) {
    function = library.require<Function>(name);
  }

  os::DynamicLibrary library{{"libnccl.so.2"}};
  NcclApi api{};
};

}  // namespace

const NcclApi& NcclApi::load() {
  static const auto* const loaded = new Loaded;
  if (const std::string& error = loaded->library.error(); !error.empty())
    throw SetupError("it needs NCCL 2.18 or later: " + error);
  const char* const shares = std::getenv("NCCL_COMM_SPLIT_SHARE_RESOURCES");
  if (shares != nullptr && std::string_view(shares) == "0")
    throw SetupError("NCCL_COMM_SPLIT_SHARE_RESOURCES=0 would leave no way to abort it");
  return loaded->api;
}

}  // namespace wigwag::detail::gpu::nccl
