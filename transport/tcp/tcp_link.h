#pragma once

#include <array>
#include <cstdint>
#include <memory>

#include "transport/connect/socket_stream.h"
#include "transport/connect/tcp_socket.h"
#include "transport/link.h"

namespace wigwag::detail::tcp {

// A link over one TCP connection.
class TcpLink final : public transport::Link {
 public:
  explicit TcpLink(std::unique_ptr<connect::SocketStream> stream);

  std::size_t send(std::span<const transport::Bytes> buffers) override;
  void beginFlush() noexcept override { flushTo_ = taken_; }
  bool isFlushed() noexcept override;
  transport::Bytes peek(std::size_t wanted) override;
  void consume(std::size_t bytes) override { staged_ = staged_.subspan(bytes); }
  std::size_t receive(std::span<std::byte> target) override;
  std::optional<pollfd> armForSleep(bool forRoom) override;
  void disarm() noexcept override {}
  void close(Deadline deadline) noexcept override;
  void checkPaths() override;
  std::vector<std::string> paths() const override { return {path_.describe()}; }

  // Any thread may ask.
  const os::FileDescriptor& socket() const noexcept { return stream_->socket(); }
  const connect::Path& path() const noexcept { return path_; }
  // Whether there are bytes to receive that polling the socket would not tell of.
  bool hasUnread() const noexcept { return !staged_.empty() || stream_->hasUnread(); }

 private:
  // Small enough to be still in cache when it is reduced. Its pages are touched only as needed.
  static constexpr std::size_t kStagingBytes = std::size_t{128} << 10;

  struct alignas(64) Staging {
    std::array<std::byte, kStagingBytes> bytes;
  };

  std::size_t read(std::span<std::byte> target);

  std::unique_ptr<connect::SocketStream> stream_;
  const connect::Path path_;
  std::unique_ptr<Staging> staging_;
  transport::Bytes staged_;
  // Positions in the bytes that `send` has taken.
  std::uint64_t taken_ = 0;
  std::uint64_t flushTo_ = 0;
  std::uint64_t transmitted_ = 0;
};

}  // namespace wigwag::detail::tcp
