#pragma once

#include <wigwag/options.h>

#include <cstdint>
#include <memory>

#include "transport/connect/socket_stream.h"

struct ssl_ctx_st;

namespace wigwag::detail::connect {

// A rank's certificate and key, and the authority that it trusts.
class Tls {
 public:
  enum class Side : std::uint8_t { kCaller, kAcceptor };

  // Null if `options` name no TLS file. Throws SetupError, naming the variable at fault.
  static std::unique_ptr<Tls> load(const Options& options);

  // Speaks TLS 1.3 on `socket`. No byte passes until both ends have verified each other's
  // certificate. The result may outlive this object.
  std::unique_ptr<SocketStream> secure(os::FileDescriptor socket, Side side) const;

 private:
  explicit Tls(const Options& options);

  std::unique_ptr<ssl_ctx_st, void (*)(ssl_ctx_st*)> context_;
};

// With no `tls`, the stream is plain.
inline std::unique_ptr<SocketStream> makeStream(os::FileDescriptor socket, const Tls* tls,
                                                Tls::Side side) {
  if (tls != nullptr) return tls->secure(std::move(socket), side);
  return std::make_unique<SocketStream>(std::move(socket));
}

}  // namespace wigwag::detail::connect
