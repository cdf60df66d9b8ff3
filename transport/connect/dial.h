#pragma once

// connect/ makes authenticated sockets between ranks. An `Endpoint` says who a rank is and where it
// listens. A `Dial` connects to one and an `Acceptor` takes the connection, with the handshake of
// handshake.h. Both sides then hold a `FramedSocket`, over a plain or TLS `SocketStream`.
//
// Nothing here blocks. The owner of the `Poller` runs the callbacks: the mesh's thread, or a thread
// that is setting a group up. Only TLS starts a thread, briefly, to read its files again.

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/timing.h"
#include "transport/connect/endpoint.h"
#include "transport/connect/framed_socket.h"
#include "transport/connect/handshake.h"
#include "transport/connect/poller.h"
#include "transport/connect/tls.h"

namespace wigwag::detail::connect {

// What all the dials of one mesh have in common.
struct DialContext {
  Poller& poller;
  const Endpoint& self;
  Clock::duration timeout;
  LogLevel log;
  const Tls* tls = nullptr;  // for every TCP connection
  // For a dial in the middle of a job, while the network may be out.
  Clock::duration outageTimeout = timeout;
};

// Races the addresses of one mesh until one of them has proved to be it and has accepted the
// request. Each address gets a head start of at least one tick over the next. One that fails or
// is silent is tried again at least once a second, whatever TCP's own back-off.
//
// The timeout is counted in ticks, so it does not run out while this process is stopped. Nor does
// it run while a connection is open: a kernel answers, so the peer is merely slow.
class Dial {
 public:
  struct Result {
    std::unique_ptr<FramedSocket> connection;
    os::SocketAddress address;
    os::FileDescriptor file;
  };

  Dial(const DialContext& context, Endpoint target, const std::vector<os::SocketAddress>& addresses,
       Purpose purpose, std::uint64_t key = 0);
  Dial(const Dial&) = delete;
  Dial& operator=(const Dial&) = delete;

  // Has the context's `outageTimeout` apply, for as long as no address refuses.
  void waitOutOutage();

  // Call it at once, and after each dispatch of the poller. Throws if this rank is out of
  // resources.
  std::optional<Result> advance(bool isTick);

  // The request is out, so the other side may already count the connection as made.
  bool hasSentRequest() const { return requesting_ != nullptr; }
  std::uint64_t key() const { return key_; }
  bool isAnyConnected() const;
  // The mesh was in this network namespace, and its listener has closed.
  bool isGone() const { return isGone_; }
  // Some address has nobody listening, or a firewall that says so.
  bool isPortClosed() const { return isPortClosed_; }
  // The mesh itself has refused the request.
  bool isRefused() const { return isRefused_; }
  // It is still trying, but nothing answers, or what does has the wrong secret or certificate.
  bool isFailing() const { return hasProofFailed_ ? !hasSentRequest() : !isAnyConnected(); }
  bool hasFailed() const { return isRefused_ || ticksLeft_ <= 0; }
  // Each address, and why it failed.
  std::string describeAttempts() const;
  // The same, with the likely remedy for a peer that has never been reached.
  std::string report() const;

  // For a control connection that is given up when its request is out.
  void sayGoodbye() noexcept;

 private:
  struct Attempt {
    os::SocketAddress address;
    std::unique_ptr<FramedSocket> connection;
    std::string hello;
    std::string failure = "not tried";
    int failures = 0;
    int ticksToWait = 0;
    int ticksOpen = 0;
    bool isBacklogged = false;
  };

  void start(Attempt& attempt);
  void dropIfSilent(Attempt& attempt);
  void read(Attempt& attempt) noexcept;
  void handle(Attempt& attempt, Frame frame);
  void fail(Attempt& attempt, std::string why, int error = 0);
  void shortenTimeout();
  std::string familyMismatch() const;

  const DialContext& context_;
  Endpoint target_;
  Purpose purpose_;
  std::uint64_t key_;
  std::vector<Attempt> attempts_;
  Attempt* requesting_ = nullptr;
  std::optional<Result> result_;
  std::exception_ptr shortage_;
  long ticksLeft_;
  bool isGone_ = false;
  bool isPortClosed_ = false;
  bool isRefused_ = false;
  bool hasTlsFailed_ = false;
  bool hasProofFailed_ = false;
};

}  // namespace wigwag::detail::connect
