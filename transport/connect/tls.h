#pragma once

#include <wigwag/options.h>

#include <cstdint>
#include <memory>

#include "transport/connect/socket_stream.h"

namespace wigwag::detail::connect {

// A rank's certificate and key, and the authority that it trusts. Thread-safe.
//
// The files are read again once a handshake has failed, so that a later try has a certificate that
// was renewed. A thread of its own does that: they may be on a file server, which an outage that is
// being mended has cut off too.
class Tls {
 public:
  // A key of AES-GCM may encrypt 2^24.5 records (RFC 8446, section 5.5), and OpenSSL does not
  // count.
  static constexpr std::uint64_t kRecordsPerKey = std::uint64_t{1} << 23;

  enum class Side : std::uint8_t { kCaller, kAcceptor };

  // Null if `options` name no TLS file. Throws SetupError, naming the variable at fault.
  static std::unique_ptr<Tls> load(const Options& options);

  // Speaks TLS 1.3 on `socket`. No byte passes until both ends have verified each other's
  // certificate. The result may outlive this object.
  std::unique_ptr<SocketStream> secure(os::FileDescriptor socket, Side side,
                                       std::uint64_t recordsPerKey = kRecordsPerKey) const;

 private:
  class Credentials;

  explicit Tls(const Options& options);

  const std::shared_ptr<Credentials> credentials_;
};

// With no `tls`, the stream is plain.
inline std::unique_ptr<SocketStream> makeStream(os::FileDescriptor socket, const Tls* tls,
                                                Tls::Side side) {
  if (tls != nullptr) return tls->secure(std::move(socket), side);
  return std::make_unique<SocketStream>(std::move(socket));
}

}  // namespace wigwag::detail::connect
