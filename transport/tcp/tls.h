#pragma once

#include <wigwag/options.h>

#include <cstdint>
#include <memory>

#include "transport/conduit.h"

namespace wigwag::detail {

// A rank's certificate and key, and the authority that it trusts.
class Tls {
 public:
  enum class Side : std::uint8_t { kCaller, kAcceptor };

  // Null if `options` name no TLS file. Throws SetupError, naming the variable at fault.
  static std::unique_ptr<Tls> load(const Options& options);

  virtual ~Tls() = default;

  // Speaks TLS 1.3 on `socket`. No byte passes until both ends have verified each other's
  // certificate. The result may outlive this object.
  virtual std::unique_ptr<Conduit> secure(FileDescriptor socket, Side side) const = 0;
};

inline bool asksForTls(const Options& options) {
  return !options.tlsCertificate.empty() || !options.tlsKey.empty() ||
         !options.tlsAuthority.empty();
}

// With no `tls`, the conduit is plain.
inline std::unique_ptr<Conduit> makeConduit(FileDescriptor socket, const Tls* tls, Tls::Side side) {
  if (tls != nullptr) return tls->secure(std::move(socket), side);
  return std::make_unique<Conduit>(std::move(socket));
}

}  // namespace wigwag::detail
