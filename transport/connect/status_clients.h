#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "transport/connect/framed_socket.h"

namespace wigwag::detail::connect {

// The connections on which programs of this user and host ask a mesh for its job's status. Each
// begins with kStatusPing. Pings are answered here, and show the client that this process runs.
class StatusClients {
 public:
  using OnRequest = std::function<void(std::uint64_t client, std::string request)>;

  explicit StatusClients(OnRequest onRequest) : onRequest_(std::move(onRequest)) {}

  void add(std::unique_ptr<FramedSocket> connection);
  // Does nothing if the client has gone.
  void answer(std::uint64_t client, std::string_view answer);
  void clear() noexcept { clients_.clear(); }

 private:
  void read(std::uint64_t client);

  const OnRequest onRequest_;
  std::map<std::uint64_t, std::unique_ptr<FramedSocket>> clients_;  // numbered as they came
  std::uint64_t count_ = 0;
};

}  // namespace wigwag::detail::connect
