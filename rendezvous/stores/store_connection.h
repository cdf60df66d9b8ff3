#pragma once

#include <wigwag/error.h>
#include <wigwag/options.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/os/socket.h"
#include "core/wait.h"

namespace wigwag::detail::stores {

// A wait on a store that begins now, and ends at Options::timeout.
inline Waiter storeWaiter(const Options& options) {
  return Waiter(deadlineAfter(options.timeout), options.interruptCheck, timing::kStorePoll);
}

// A connection has failed, or its other end is not what was wanted. The message is only the reason.
class StoreUnreachable : public Error {
 public:
  using Error::Error;
};

// False for a Unix socket, and for TCP between two loopback addresses or from an address to itself.
bool isBetweenHosts(const os::FileDescriptor& socket);

// A client's connection to a store. Its calls block until the waiter's deadline, and throw
// StoreUnreachable.
class StoreConnection {
 public:
  explicit StoreConnection(os::FileDescriptor socket) : socket_(std::move(socket)) {}

  // Does not throw if the other end has closed, since its last reply may still be there to receive.
  void send(std::string_view bytes, Waiter& waiter);

  // The result grows only as bytes arrive, so a false length allocates nothing.
  std::string receive(std::size_t bytes, Waiter& waiter);
  std::string receiveUpTo(std::size_t bytes, Waiter& waiter);

  template <class T>
  T receive(Waiter& waiter) {
    T value;
    receive(sizeof value, waiter).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  void await(short events, Waiter& waiter);

  const os::FileDescriptor& socket() const { return socket_; }

 private:
  os::FileDescriptor socket_;
};

// Where a store is: a host and port, or one address.
class StoreAddress {
 public:
  // Throws ArgumentError if `host` is empty or `port` is 0.
  // A `localSocket` is tried first, and errors do not mention it.
  StoreAddress(std::string host, std::uint16_t port,
               std::optional<os::SocketAddress> localSocket = {});
  explicit StoreAddress(const os::SocketAddress& address);

  const std::string& name() const { return name_; }

  // Tries the addresses in turn, until one connects and `handshake` returns. `handshake` throws
  // StoreUnreachable to go on with the next. At the waiter's deadline this throws it too, with the
  // last reason for each address. A host name is resolved meanwhile, on another thread. Unless
  // `stallWarning` is zero, the reasons are logged after that long.
  StoreConnection dial(Waiter waiter, Clock::duration stallWarning,
                       const std::function<void(StoreConnection&, Waiter&)>& handshake) const;

 private:
  std::string name_;
  std::string host_;  // empty if there is nothing to look up
  std::uint16_t port_ = 0;
  std::vector<os::SocketAddress> known_;
  std::optional<os::SocketAddress> localSocket_;
};

}  // namespace wigwag::detail::stores
