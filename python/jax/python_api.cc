// What wigwag/_jax/library.py calls, through ctypes.

#include <wigwag/error.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "python/jax/job.h"
#include "python/jax/status.h"

namespace wigwag::jax {

using Parts = std::vector<std::string>;

// An allgather of bytes. It passes each rank's to `wigwag_jax_add_part`, and returns a status.
using PythonExchange = int (*)(const char* own, std::size_t size, std::int64_t timeoutMs,
                               Parts* parts);

WIGWAG_JAX_EXPORT int wigwag_jax_add_part(Parts* parts, const char* data, std::size_t size) {
  return statusOf([&] { parts->emplace_back(data, size); });
}

WIGWAG_JAX_EXPORT int wigwag_jax_connect(int rank, int size, PythonExchange exchange) {
  return statusOf([&] {
    Options options = Options::fromEnvironment();
    options.exactReceives = true;
    const auto allgather = [exchange, timeout = options.timeout](const std::string& own) {
      Parts parts;
      if (exchange(own.data(), own.size(), timeout.count(), &parts) != kSuccess)
        throw SetupError("JAX's coordinator did not give the other ranks' addresses");
      return parts;
    };
    Job::makeCurrent(
        std::make_shared<Job>(Communicator::fromExchange(allgather, rank, size, options)));
  });
}

WIGWAG_JAX_EXPORT int wigwag_jax_announce_group(const int* ranks, std::size_t size) {
  return statusOf([&] { Job::current()->announceGroup({ranks, ranks + size}); });
}

WIGWAG_JAX_EXPORT int wigwag_jax_abort(const char* reason) {
  return statusOf([&] { Job::current()->abort(reason); });
}

WIGWAG_JAX_EXPORT const char* wigwag_jax_last_error() { return lastError().c_str(); }

}  // namespace wigwag::jax
