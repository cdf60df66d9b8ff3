// The MPI names that XLA does not use. MPItrampoline ends the process unless it finds them all.

#include <cstdint>
#include <cstdio>
#include <string>

#include "python/jax/status.h"

namespace wigwag::jax {
namespace {

// It prints too, since XLA ignores the status of some calls.
int refuse(const char* function) {
  lastError() = std::string("MPI_") + function +
                " is not supported: Wigwag has only the MPI functions that XLA is known to call";
  std::fprintf(stderr, "wigwag: %s\n", lastError().c_str());
  return kFailure;
}

}  // namespace

// The arguments are the caller's to remove, so one signature serves all.
#define WIGWAG_UNUSED_FUNCTION(name) \
  WIGWAG_JAX_EXPORT int MPIABI_##name() { return refuse(#name); }
// It is as wide as the widest constant.
#define WIGWAG_UNUSED_CONSTANT(name) WIGWAG_JAX_EXPORT const std::uint64_t MPIABI_##name = 0;

#include "unused_names.inc"

// They answer whether buffers may be on a GPU.
WIGWAG_JAX_EXPORT int MPIXABI_Query_cuda_support() { return 0; }
WIGWAG_JAX_EXPORT int MPIXABI_Query_hip_support() { return 0; }
WIGWAG_JAX_EXPORT int MPIXABI_Query_ze_support() { return 0; }

}  // namespace wigwag::jax
