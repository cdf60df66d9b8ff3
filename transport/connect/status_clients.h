#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "transport/connect/endpoint.h"
#include "transport/connect/framed_socket.h"

namespace wigwag::detail::connect {

// The connections on which programs of this user and host ask a mesh for its job's status. Pings
// are answered here, and show a client that this process runs.
//
// They have a listener of their own, so that nothing that befalls them can cost the job a peer.
class StatusClients {
 public:
  using OnRequest = std::function<void(std::uint64_t client, std::string request)>;

  StatusClients(Poller& poller, const Endpoint& self, OnRequest onRequest);

  // Does nothing if the client has gone.
  void answer(std::uint64_t client, std::string_view answer);

  // After a lack of descriptors, it accepts again at the next tick.
  bool needsTicks() const { return listener_ && !watch_; }
  void tick();
  void close() noexcept;

 private:
  void watch();
  void accept();
  void read(std::uint64_t client);

  Poller& poller_;
  const OnRequest onRequest_;
  os::FileDescriptor listener_;
  std::optional<Poller::Watch> watch_;
  std::map<std::uint64_t, std::unique_ptr<FramedSocket>> clients_;  // numbered as they came
  std::uint64_t count_ = 0;
};

}  // namespace wigwag::detail::connect
