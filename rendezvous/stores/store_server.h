#pragma once

#include <wigwag/error.h>
#include <wigwag/options.h>
#include <wigwag/store.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/os/file_descriptor.h"
#include "core/os/socket_address.h"
#include "rendezvous/launch/job_identity.h"

namespace wigwag::detail::stores {

class AddressInUse : public SetupError {
 public:
  AddressInUse(const std::string& message, const os::SocketAddress& address)
      : SetupError(message), address_(address) {}

  const os::SocketAddress& address() const { return address_; }

 private:
  os::SocketAddress address_;
};

// Opens the listeners of a store that its clients know as `host`, all on one port: see TcpStore.
// The name is not resolved, since on its own host it often means loopback. These functions throw
// SetupError or AddressInUse.
std::vector<os::FileDescriptor> listenAs(const std::string& host, std::uint16_t port);
std::vector<os::FileDescriptor> listenAt(const os::SocketAddress& address);
std::vector<os::FileDescriptor> listenEverywhere(std::uint16_t port);

// Listeners that are opened only if fewer than `clients` have connected to the first ones, and no
// client has for kStoreLateListenDelay. If `open` returns none, it is called again after the same
// delay. It runs on the server's thread, and what it throws is thrown by the next `set` or `get`.
struct LateListeners {
  std::size_t clients = 0;
  std::function<std::vector<os::FileDescriptor>()> open;
};

// The built-in store, as seen by the process that serves it.
class StoreServer final : public Store {
 public:
  StoreServer(std::vector<os::FileDescriptor> listeners, const Options& options,
              const launch::JobIdentity& job = {},
              std::optional<LateListeners> late = std::nullopt);

  // Waits, at most kStoreLinger, for the clients that may still want a value: those that had
  // connected when this side last set a value, or when the value that it last read was written. A
  // later client is already setting up the next communicator, so it is told to dial again.
  ~StoreServer() override;

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  class Loop;
  std::unique_ptr<Loop> loop_;
};

}  // namespace wigwag::detail::stores
