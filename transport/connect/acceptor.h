#pragma once

#include <wigwag/options.h>

#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "transport/connect/endpoint.h"
#include "transport/connect/framed_socket.h"
#include "transport/connect/handshake.h"
#include "transport/connect/poller.h"
#include "transport/connect/tls.h"

namespace wigwag::detail::connect {

// A mesh's listeners, and the connections that are still in their handshake. It serves requests for
// files itself, and passes the others on.
class Acceptor {
 public:
  // Takes an authenticated connection for the control channel or for a link.
  using OnRequest = std::function<void(const ConnectRequest&, std::unique_ptr<FramedSocket>)>;

  // Listens on the Unix address of `self`. TCP callers must speak `tls`, if it is given.
  Acceptor(Poller& poller, const Endpoint& self, const Options& options, const Tls* tls,
           OnRequest onRequest);
  Acceptor(const Acceptor&) = delete;
  Acceptor& operator=(const Acceptor&) = delete;

  // Each does its work once. They throw SetupError.
  void listenOutside();
  void listenOnLoopback();
  // What peers should dial.
  const std::vector<os::SocketAddress>& addresses() const { return addresses_; }

  void offerFile(std::uint64_t key, os::FileDescriptor file);
  void withdrawFile(std::uint64_t key) noexcept { files_.erase(key); }

  // Drops silent callers, and tries again to accept after a shortage.
  void tick(Clock::time_point now);
  bool needsTicks() const { return !pending_.empty() || isPaused_; }

  // The limit that was hit, if callers could not be accepted for so long that it has closed.
  const std::optional<std::string>& shortage() const { return shortage_; }

  void close() noexcept;

 private:
  struct Listener {
    os::FileDescriptor socket;
    bool isTcp = false;
    std::optional<Poller::Watch> watch;
  };

  struct PendingConnection {
    std::unique_ptr<FramedSocket> connection;
    Clock::time_point since;
    std::string hello;
    std::string challenge;
    std::optional<std::uint64_t> awaitedFile;  // set only once it has authenticated itself
  };
  using PendingConnections = std::list<PendingConnection>;

  void addListener(os::FileDescriptor socket, bool isTcp);
  void watch(Listener& listener);
  void acceptFrom(Listener& listener);
  void pause(const std::string& why);
  void limitUnauthenticated();
  void read(PendingConnections::iterator pending);
  // Whether the connection is still pending.
  bool handle(PendingConnection& pending, const Frame& frame);
  bool serveFile(PendingConnection& pending);

  Poller& poller_;
  const Endpoint& self_;
  std::string interfaces_;
  std::string advertise_;
  PortRange ports_;
  const Tls* tls_;
  OnRequest onRequest_;

  std::list<Listener> listeners_;
  std::vector<os::SocketAddress> addresses_;
  bool listensOutside_ = false;
  bool listensOnLoopback_ = false;
  PendingConnections pending_;  // oldest first
  std::unordered_map<std::uint64_t, os::FileDescriptor> files_;

  bool isPaused_ = false;
  int failuresInARow_ = 0;
  std::optional<std::string> shortage_;
};

}  // namespace wigwag::detail::connect
