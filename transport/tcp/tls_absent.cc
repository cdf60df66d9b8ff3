// Takes the place of tls.cc where OpenSSL was not found.

#include "transport/tcp/tls.h"

namespace wigwag::detail {

std::unique_ptr<Tls> Tls::load(const Options& options) {
  if (!asksForTls(options)) return nullptr;
  throw SetupError(
      "a WIGWAG_TLS_* variable is set, but this Wigwag was built without OpenSSL. Install its "
      "headers (libssl-dev) and build again.");
}

}  // namespace wigwag::detail
