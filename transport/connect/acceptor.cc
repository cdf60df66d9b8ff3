#include "transport/connect/acceptor.h"

#include <fmt/core.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "core/os/socket.h"
#include "core/timing.h"
#include "transport/connect/addresses.h"

namespace wigwag::detail::connect {
namespace {

// Beyond this the oldest is dropped. A real rank dials again.
constexpr int kMaxUnauthenticated = 128;
// A tick apart. A shortage that passes sooner costs nothing.
constexpr int kFailuresBeforeClosing = 10;

// The port that the system picks for the first address may be taken on another.
constexpr int kTriesWithAnyPort = 32;

// Nothing, with the reason in `error`, if the port cannot be had.
std::optional<std::vector<os::FileDescriptor>> listenOn(std::span<const os::SocketAddress> hosts,
                                                        std::uint16_t port, int& error) {
  std::vector<os::FileDescriptor> listeners;
  for (const os::SocketAddress& host : hosts) {
    if (os::FileDescriptor listener = os::tryListen(host.withPort(port))) {
      port = os::localAddress(listener).port();
      listeners.push_back(std::move(listener));
    } else if (errno == EADDRINUSE || errno == EACCES) {
      error = errno;
      return std::nullopt;
    }
  }
  return listeners;
}

// Listens on those of `hosts` that this host can use, all on one port: the first of `ports` that is
// free on every one of them. Throws SetupError if there is no such port.
std::vector<os::FileDescriptor> listenOnOnePort(std::span<const os::SocketAddress> hosts,
                                                PortRange ports) {
  const bool isAny = ports.first == 0;
  const int tries = isAny ? kTriesWithAnyPort : ports.last - ports.first + 1;
  int error = 0;
  for (int index = 0; index < tries; ++index) {
    const auto port = static_cast<std::uint16_t>(isAny ? 0 : ports.first + index);
    if (auto listeners = listenOn(hosts, port, error)) return std::move(*listeners);
  }
  const std::string reason = std::generic_category().message(error);
  if (isAny)
    throw SetupError(fmt::format("cannot listen on any port of {}: {}", os::hostName(), reason));
  throw SetupError(fmt::format(
      "cannot listen on any port from {} to {} on {}: {}. Each rank of a host needs one "
      "port of WIGWAG_PORTS.",
      ports.first, ports.last, os::hostName(), reason));
}

}  // namespace

Acceptor::Acceptor(Poller& poller, const Endpoint& self, const Options& options, const Tls* tls,
                   OnRequest onRequest)
    : poller_(poller),
      self_(self),
      interfaces_(options.networkInterface),
      advertise_(options.advertise),
      ports_(options.ports),
      tls_(tls),
      onRequest_(std::move(onRequest)) {
  os::FileDescriptor socket = os::tryListen(self.unixAddress());
  if (!socket) os::throwSystemError("cannot listen on a Unix socket");
  addListener(std::move(socket), false);
}

void Acceptor::listenOutside() {
  if (listensOutside_) return;
  const std::vector<os::SocketAddress> advertised = advertisedAddresses(advertise_);
  const std::uint16_t forwarded = advertised.empty() ? std::uint16_t{0} : advertised[0].port();
  // A port can be forwarded only to one that is known in advance.
  if (ports_.first == 0) ports_ = {forwarded, forwarded};
  std::vector<os::FileDescriptor> sockets =
      listenOnOnePort(interfaceAddresses(interfaces_), ports_);
  listensOutside_ = true;

  const std::uint16_t port =
      forwarded != 0 || sockets.empty() ? forwarded : os::localAddress(sockets[0]).port();
  for (const os::SocketAddress& address : advertised) addresses_.push_back(address.withPort(port));
  for (os::FileDescriptor& socket : sockets) addListener(std::move(socket), true);
}

void Acceptor::listenOnLoopback() {
  if (listensOnLoopback_) return;
  for (const int family : {AF_INET, AF_INET6}) {
    const os::SocketAddress loopback = os::SocketAddress::loopback(family, 0);
    for (os::FileDescriptor& socket : listenOnOnePort({&loopback, 1}, ports_)) {
      addListener(std::move(socket), true);
      listensOnLoopback_ = true;
      return;
    }
  }
  throw SetupError("ranks of this host must talk over TCP, but its loopback interface is down");
}

void Acceptor::addListener(os::FileDescriptor socket, bool isTcp) {
  if (isTcp) {
    const os::SocketAddress address = os::localAddress(socket);
    if (std::ranges::find(addresses_, address) == addresses_.end()) addresses_.push_back(address);
  }
  Listener& listener = listeners_.emplace_back();
  listener.socket = std::move(socket);
  listener.isTcp = isTcp;
  watch(listener);
}

void Acceptor::watch(Listener& listener) {
  listener.watch.emplace(poller_, listener.socket.get(),
                         [this, &listener] { acceptFrom(listener); });
}

// One connection a turn: accept fails for lack of descriptors even when nobody is waiting.
void Acceptor::acceptFrom(Listener& listener) {
  try {
    os::FileDescriptor socket = os::tryAccept(listener.socket);
    failuresInARow_ = 0;
    if (!socket || (!listener.isTcp && !os::isSameUser(socket))) return;
    limitUnauthenticated();
    auto connection = std::make_unique<FramedSocket>(
        poller_,
        makeStream(std::move(socket), listener.isTcp ? tls_ : nullptr, Tls::Side::kAcceptor),
        listener.isTcp);
    const auto pending = pending_.emplace(pending_.end());
    pending->connection = std::move(connection);
    pending->since = Clock::now();
    pending->connection->onReadable([this, pending] { read(pending); });
    read(pending);
  } catch (const ResourceError& error) {
    pause(error.what());
  }
}

void Acceptor::pause(const std::string& why) {
  // One that has sent its hello is kept, or two would take the last descriptor from each other.
  const auto silent = std::ranges::find(pending_, std::string(), &PendingConnection::challenge);
  if (silent != pending_.end() && Clock::now() - silent->since > timing::kDialTick) {
    pending_.erase(silent);
  } else if (++failuresInARow_ < kFailuresBeforeClosing) {
    isPaused_ = true;
    for (Listener& listener : listeners_) listener.watch.reset();
  } else {
    shortage_ = why;
    close();  // so that callers are refused, and do not wait for ever
  }
}

void Acceptor::limitUnauthenticated() {
  const auto isUnauthenticated = [](const PendingConnection& pending) {
    return !pending.awaitedFile;
  };
  if (std::ranges::count_if(pending_, isUnauthenticated) < kMaxUnauthenticated) return;
  auto oldest = std::ranges::find(pending_, std::string(), &PendingConnection::challenge);
  if (oldest == pending_.end()) oldest = std::ranges::find_if(pending_, isUnauthenticated);
  pending_.erase(oldest);
}

void Acceptor::read(PendingConnections::iterator pending) {
  try {
    const auto frame = pending->connection->receive(kMaxHandshakeBytes);
    if (!frame || handle(*pending, *frame)) return;
  } catch (const Error&) {
    // Only a caller that has come to the wrong rank can make use of this; it says nothing of us.
    if (pending->connection && pending->challenge.empty())
      pending->connection->send(FrameType::kRefused);
  } catch (const std::bad_alloc&) {  // a rank will dial again
  }
  pending_.erase(pending);
}

bool Acceptor::handle(PendingConnection& pending, const Frame& frame) {
  if (pending.challenge.empty() && frame.type == FrameType::kHello) {
    pending.challenge = answerHello(self_, frame.payload, pending.connection->binding());
    pending.hello = frame.payload;
    pending.connection->send(FrameType::kChallenge, pending.challenge);
    return true;
  }
  if (pending.challenge.empty() || pending.awaitedFile || frame.type != FrameType::kRequest) {
    return false;
  }
  const ConnectRequest request = checkRequest(self_, pending.hello, pending.challenge,
                                              frame.payload, pending.connection->binding());
  if (request.purpose != Purpose::kFile) {
    onRequest_(request, std::move(pending.connection));
    return false;
  }
  pending.awaitedFile = request.key;
  return !pending.connection->isTcp() && !serveFile(pending);
}

bool Acceptor::serveFile(PendingConnection& pending) {
  const auto file = pending.awaitedFile ? files_.find(*pending.awaitedFile) : files_.end();
  if (file == files_.end()) return false;
  try {
    pending.connection->sendFile(FrameType::kAccepted, file->second);
  } catch (const Error& error) {
    pending.connection->send(FrameType::kRefused, error.what());
  }
  return true;
}

void Acceptor::offerFile(std::uint64_t key, os::FileDescriptor file) {
  if (shortage_) throw ResourceError(*shortage_);
  files_[key] = std::move(file);
  pending_.remove_if([this](PendingConnection& pending) { return serveFile(pending); });
}

void Acceptor::tick(Clock::time_point now) {
  pending_.remove_if([&](const PendingConnection& pending) {
    return !pending.awaitedFile && now - pending.since > timing::kHandshakeTimeout;
  });
  if (!isPaused_) return;
  try {
    for (Listener& listener : listeners_) watch(listener);
    isPaused_ = false;
  } catch (const ResourceError& error) {
    pause(error.what());
  }
}

void Acceptor::close() noexcept {
  isPaused_ = false;
  listeners_.clear();
  pending_.clear();
}

}  // namespace wigwag::detail::connect
