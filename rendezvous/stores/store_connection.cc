#include "rendezvous/stores/store_connection.h"

#include <fmt/core.h>
#include <strings.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <map>
#include <memory>
#include <system_error>

#include "core/os/system.h"
#include "core/timing.h"
#include "rendezvous/stores/stall_warning.h"

namespace wigwag::detail::stores {
namespace {

[[noreturn]] void throwReason(int error) {
  throw StoreUnreachable(error == 0 ? "the connection was closed"
                                    : std::generic_category().message(error));
}

// The resolver can be neither interrupted nor given a deadline, so nobody waits for its thread.
class AsyncResolver {
 public:
  AsyncResolver(std::string host, std::uint16_t port, Clock::duration delay)
      : host_(std::move(host)), port_(port), due_(Clock::now() + delay) {}

  // Adds what has been found since the last call. Starts the next look-up when it is due.
  void update(std::vector<os::SocketAddress>& addresses) {
    // Acquire: pairs with the release on the resolver's thread, which wrote the addresses.
    if (answer_ && answer_->ready.load(std::memory_order_acquire)) {
      for (const os::SocketAddress& address : answer_->addresses) {
        if (std::find(addresses.begin(), addresses.end(), address) == addresses.end()) {
          addresses.push_back(address);
        }
      }
      answer_.reset();
      answered_ = true;
      due_ = Clock::now() + timing::kStoreResolveInterval;
    }
    if (answer_ || host_.empty() || Clock::now() < due_) return;
    answer_ = std::make_shared<Answer>();
    os::startThread("wigwag-resolve", [answer = answer_, host = host_, port = port_] {
      answer->addresses = os::resolve(host, port);
      answer->ready.store(true, std::memory_order_release);
    }).detach();
  }

  const char* whyNoAddress() const {
    return answered_ ? "the name does not resolve" : "no answer from DNS";
  }

 private:
  struct Answer {
    std::atomic<bool> ready{false};
    std::vector<os::SocketAddress> addresses;
  };

  std::string host_;
  std::uint16_t port_;
  Clock::time_point due_;
  std::shared_ptr<Answer> answer_;
  bool answered_ = false;
};

StoreConnection connectTo(const os::SocketAddress& address, Waiter& waiter) {
  os::FileDescriptor socket = os::startConnect(address);
  if (!socket) throwReason(errno);
  StoreConnection connection(std::move(socket));
  connection.await(POLLOUT, waiter);
  if (const int error = os::connectError(connection.socket())) throwReason(error);
  if (address.family() == AF_UNIX && !os::isSameUser(connection.socket())) {
    throw StoreUnreachable("the socket belongs to another user");
  }
  return connection;
}

}  // namespace

bool isBetweenHosts(const os::FileDescriptor& socket) {
  const os::SocketAddress local = os::localAddress(socket);
  if (local.family() == AF_UNSPEC) return false;
  const os::SocketAddress remote = os::remoteAddress(socket);
  return !(local.isLoopback() && remote.isLoopback()) && local.withPort(0) != remote.withPort(0);
}

void StoreConnection::await(short events, Waiter& waiter) {
  while (!os::pollUntil(socket_, events, waiter.nextWake())) {
    if (waiter.expired()) throw StoreUnreachable("it did not answer");
    waiter.checkInterrupt();
  }
}

void StoreConnection::send(std::string_view bytes, Waiter& waiter) {
  while (!bytes.empty()) {
    const std::optional<std::size_t> sent = os::sendSome(socket_, bytes.data(), bytes.size());
    if (!sent) return;
    if (*sent == 0) await(POLLOUT, waiter);
    bytes.remove_prefix(*sent);
  }
}

std::string StoreConnection::receiveUpTo(std::size_t bytes, Waiter& waiter) {
  char block[16384];
  for (;;) {
    const std::optional<std::size_t> got =
        os::receiveSome(socket_, block, std::min(bytes, sizeof block));
    if (!got) throwReason(errno);
    if (*got > 0) return {block, *got};
    await(POLLIN, waiter);
  }
}

std::string StoreConnection::receive(std::size_t bytes, Waiter& waiter) {
  std::string received;
  while (received.size() < bytes) received += receiveUpTo(bytes - received.size(), waiter);
  return received;
}

StoreAddress::StoreAddress(std::string host, std::uint16_t port,
                           std::optional<os::SocketAddress> localSocket)
    : port_(port), localSocket_(localSocket) {
  if (host.empty() || port == 0) throw ArgumentError("a store's client needs a host and a port");
  const std::optional<os::SocketAddress> number = os::SocketAddress::parse(host, port);
  name_ = number ? number->toString() : fmt::format("{}:{}", host, port);
  if (number || os::isLocalhost(host)) {
    known_ = os::resolve(host, port);
    return;
  }
  // This host's own name is often missing from DNS, so loopback is tried first.
  if (strcasecmp(host.c_str(), os::hostName().c_str()) == 0)
    known_ = os::resolve("localhost", port);
  host_ = std::move(host);
}

StoreAddress::StoreAddress(const os::SocketAddress& address)
    : name_(address.toString()), known_{address} {}

StoreConnection StoreAddress::dial(
    Waiter waiter, Clock::duration stallWarning,
    const std::function<void(StoreConnection&, Waiter&)>& handshake) const {
  std::vector<os::SocketAddress> addresses = known_;
  if (localSocket_) addresses.insert(addresses.begin(), *localSocket_);
  AsyncResolver resolver(host_, port_,
                         known_.empty() ? Clock::duration() : timing::kStoreResolveInterval);
  std::map<std::string, std::string> reasons;
  const auto describeReasons = [&] {
    std::string summary;
    for (const auto& [address, reason] : reasons) {
      if (!summary.empty()) summary += "; ";
      summary += address == name_ ? reason : fmt::format("{}: {}", address, reason);
    }
    return summary.empty() ? resolver.whyNoAddress() : summary;
  };

  StallWarning warning(stallWarning);
  do {
    resolver.update(addresses);
    for (const os::SocketAddress& address : addresses) {
      // A silent address must not hold up the next for long, yet a slow server must get through.
      Waiter attempt = waiter.limitedTo(std::clamp<Clock::duration>(
          waiter.waited(), timing::kStoreAnswerTime, timing::kStoreLongestDial));
      try {
        StoreConnection connection = connectTo(address, attempt);
        handshake(connection, attempt);
        warning.end(waiter.waited());
        return connection;
      } catch (const StoreUnreachable& error) {
        if (address == localSocket_) continue;
        // An attempt that the timeout cut short says less than the one before it.
        std::string& reason = reasons[address.toString()];
        if (reason.empty() || !waiter.expired()) reason = error.what();
      }
    }
    if (warning.isDue(waiter.waited())) {
      warning.log(fmt::format("this rank has waited {:.0f} s to reach the store at {} ({})",
                              secondsOf(waiter.waited()), name_, describeReasons()));
    }
    waiter.pause();
  } while (!waiter.expired());
  throw StoreUnreachable(describeReasons());
}

}  // namespace wigwag::detail::stores
