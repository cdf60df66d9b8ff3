#pragma once

#include <array>
#include <memory>

#include "transport/conduit.h"
#include "transport/link.h"

namespace wigwag::detail {

// A link over one TCP connection.
class TcpLink final : public Link {
 public:
  explicit TcpLink(std::unique_ptr<Conduit> conduit);

  std::size_t send(std::span<const Bytes> pieces) override;
  Bytes peek(std::size_t wanted) override;
  void consume(std::size_t bytes) override { staged_ = staged_.subspan(bytes); }
  std::size_t receive(std::span<std::byte> target) override;
  std::optional<pollfd> armForSleep(bool forRoom) override;
  void disarm() noexcept override {}
  void close(Deadline deadline) noexcept override;

  // Any thread may ask.
  const FileDescriptor& socket() const noexcept { return conduit_->socket(); }
  // Whether there are bytes to receive that polling the socket would not tell of.
  bool hasUnread() const noexcept { return !staged_.empty() || conduit_->hasUnread(); }
  // Whether it has ended with an error, so that bytes may have been lost.
  bool hasBroken() const noexcept { return hasBroken_; }

 private:
  // Small enough to be still in cache when it is reduced. Its pages are touched only as needed.
  static constexpr std::size_t kStagingBytes = std::size_t{128} << 10;

  struct alignas(64) Staging {
    std::array<std::byte, kStagingBytes> bytes;
  };

  std::size_t read(std::span<std::byte> target);
  [[noreturn]] void throwClosed(const ConduitEnded& end);

  std::unique_ptr<Conduit> conduit_;
  std::unique_ptr<Staging> staging_;
  Bytes staged_;
  bool hasBroken_ = false;
};

}  // namespace wigwag::detail
