#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "transport/gather_cursor.h"
#include "transport/link.h"
#include "transport/tcp/stripe_balancer.h"
#include "transport/tcp/tcp_link.h"

namespace wigwag::detail::tcp {

// A link that begins with one TCP connection, its first stripe, and can gain more while in use.
//
// The bytes go in numbered frames, on the stripes in turn, and a slower stripe gets shorter ones. A
// frame's header names the stripes that the next may come on. While the traffic is small that is
// the first alone, and a message costs the same system calls as on a plain TcpLink.
class StripedLink final : public transport::Link {
 public:
  static constexpr unsigned kMaxStripes = StripeBalancer::kCount;

  using Set = unsigned;  // a bit for each stripe

  struct Header {
    std::uint32_t number = 0;
    std::uint32_t bytes = 0;
    Set next = 0;
    std::uint32_t checksum = 0;
  };

  // `onBulk` is called once, from the first `send` that more stripes would help.
  StripedLink(std::unique_ptr<TcpLink> first, std::function<void()> onBulk);

  // For one thread at a time, which need not be the link's user. Bytes go on a stripe once it has
  // been attached here, and `enable` has told that it is attached at the other end too. Both throw
  // Error for an index that is out of range; `attach` also for one that is taken.
  void attach(std::uint64_t index, std::unique_ptr<TcpLink> link);
  void enable(std::uint64_t index);

  std::size_t send(std::span<const transport::Bytes> buffers) override;
  void beginFlush() noexcept override;
  bool isFlushed() noexcept override;
  std::size_t maxFrameBytes() const noexcept override;
  transport::Bytes peek(std::size_t wanted) override;
  void consume(std::size_t bytes) override;
  std::size_t receive(std::span<std::byte> target) override;
  std::optional<pollfd> armForSleep(bool forRoom) override;
  void disarm() noexcept override {}
  void close(Deadline deadline) noexcept override;
  // Receiving goes on while any stripe is open, since the next frame may be on its way from a
  // process that has ended. So only this tells that one of them has broken.
  void checkPaths() override;
  std::vector<std::string> paths() const override;

 private:
  struct Stripe {
    std::unique_ptr<TcpLink> link;
    std::size_t route = 0;  // the index of the earliest stripe that has the same two addresses
    Header header;          // of the frame at its front
    std::size_t headerBytes = 0;
    std::string whyEnded;
    short watched = 0;

    bool awaitsHeader() const { return whyEnded.empty() && headerBytes < sizeof header; }
    bool holds(std::uint32_t number) const {
      return headerBytes == sizeof header && header.number == number;
    }
    void readHeader();
  };

  // How far one direction has got.
  struct Flow {
    std::uint32_t nextNumber = 0;
    Set next = 1;
    unsigned stripe = 0;
    std::size_t left = 0;  // of the frame on that stripe
  };

  bool beginSending(std::size_t offered);
  std::optional<unsigned> stripeWithRoom() const;
  void updateWeights();
  bool beginReceiving();
  // The stripes on which bytes would help. Empty if it is not worth waiting for any.
  Set awaited() const;
  bool watch(Stripe& stripe, short events) const;

  std::array<Stripe, kMaxStripes> stripes_;
  std::atomic<Set> attached_{1};
  std::atomic<Set> enabled_{1};
  os::FileDescriptor epoll_;  // with the second stripe, since a sleeper takes one descriptor
  std::function<void()> onBulk_;

  Flow in_;
  Flow out_;
  Header outHeader_;
  transport::Bytes unsentHeader_;
  unsigned wideFramesLeft_ = 0;
  StripeBalancer balancer_;
  std::vector<transport::Bytes> batch_;
};

}  // namespace wigwag::detail::tcp
