#pragma once

#include <wigwag/error.h>

#include <cstddef>
#include <span>
#include <string>
#include <utility>

#include "core/os/file_descriptor.h"
#include "transport/link.h"

namespace wigwag::detail::connect {

class StreamEnded : public Error {
 public:
  explicit StreamEnded(int error);
  StreamEnded(int error, const std::string& message) : Error(message), error_(error) {}

  // An errno, EPROTO for a failure of TLS, or 0 for the end of the stream.
  int error() const noexcept { return error_; }

 private:
  int error_;
};

// Bytes through a stream socket that is connected or connecting. This class passes them as they
// are; Tls makes one that encrypts them. Nothing blocks.
class SocketStream {
 public:
  explicit SocketStream(os::FileDescriptor socket) : socket_(std::move(socket)) {}
  SocketStream(const SocketStream&) = delete;
  SocketStream& operator=(const SocketStream&) = delete;
  virtual ~SocketStream() = default;

  const os::FileDescriptor& socket() const noexcept { return socket_; }
  // Nothing else may be called afterwards.
  os::FileDescriptor release() noexcept { return std::move(socket_); }

  // Both return the bytes moved, which may be 0, and throw StreamEnded. `write` is bound by the
  // rules of Link::send.
  virtual std::size_t write(std::span<const transport::Bytes> buffers);
  virtual std::size_t read(std::span<std::byte> target);

  // Whether `read` has bytes that polling the socket would not tell of. They are the rest of what
  // the other side gave to one `write`.
  virtual bool hasUnread() const noexcept { return false; }
  // Whether to poll for room, for a caller that does or does not have something to write.
  virtual bool wantsRoom(bool hasOutput) const noexcept { return hasOutput; }

  // Once bytes have arrived: a value that the two ends share only if nobody sits between them.
  // Empty if there is no telling.
  virtual std::string binding() const { return {}; }

 private:
  os::FileDescriptor socket_;
};

}  // namespace wigwag::detail::connect
