#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "transport/channel.h"
#include "transport/endpoint.h"
#include "transport/handshake.h"
#include "transport/poller.h"
#include "transport/tcp/tls.h"

namespace wigwag::detail {

// What all the dials of one mesh have in common.
struct DialContext {
  Poller& poller;
  const Endpoint& self;
  std::chrono::milliseconds patience;
  LogLevel log;
  const Tls* tls = nullptr;  // for every TCP connection
};

// Races the addresses of one mesh until one of them has proved to be it and has accepted the call.
// Each address gets a head start of at least one tick over the next, and one that fails is tried
// again.
//
// Time is counted in ticks, so a process that was stopped does not wake up to find its patience
// spent. It stands still while a connection is open: a kernel answers, so the peer is merely slow.
class Dial {
 public:
  static constexpr std::chrono::milliseconds kTick{100};

  struct Answer {
    std::unique_ptr<Channel> channel;
    SocketAddress address;
    FileDescriptor file;
  };

  Dial(const DialContext& context, Endpoint target, const std::vector<SocketAddress>& addresses,
       Purpose purpose, std::uint64_t key = 0);
  Dial(const Dial&) = delete;
  Dial& operator=(const Dial&) = delete;

  // Call it at once, and after each dispatch of the poller. Throws if this rank is out of
  // resources.
  std::optional<Answer> advance(bool isTick);

  // The request is out, so the other side may already count the connection as made.
  bool hasAsked() const { return asking_ != nullptr; }
  void loseHope();
  bool isAnyConnected() const;
  // The mesh was in this network namespace, and its listener has closed.
  bool isGone() const { return isGone_; }
  bool isHopeless() const { return isRefused_ || ticksLeft_ <= 0; }
  // Each address, and why it failed.
  std::string report() const;

  // For a control connection that is given up when its request is out.
  void sayGoodbye() noexcept;

 private:
  struct Attempt {
    SocketAddress address;
    std::unique_ptr<Channel> channel;
    std::string hello;
    std::string failure = "not tried";
    int failures = 0;
    int ticksToWait = 0;
    bool isBacklogged = false;
  };

  void start(Attempt& attempt);
  void read(Attempt& attempt) noexcept;
  void handle(Attempt& attempt, Frame frame);
  void fail(Attempt& attempt, std::string why, int error = 0);
  std::string familyMismatch() const;

  const DialContext& context_;
  Endpoint target_;
  Purpose purpose_;
  std::uint64_t key_;
  std::vector<Attempt> attempts_;
  Attempt* asking_ = nullptr;
  std::optional<Answer> answer_;
  std::exception_ptr shortage_;
  long ticksLeft_;
  bool isGone_ = false;
  bool isRefused_ = false;
  bool hasTlsFailed_ = false;
};

}  // namespace wigwag::detail
