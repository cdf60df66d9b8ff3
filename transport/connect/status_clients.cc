#include "transport/connect/status_clients.h"

#include "core/os/socket.h"
#include "transport/connect/handshake.h"

namespace wigwag::detail::connect {

StatusClients::StatusClients(Poller& poller, const Endpoint& self, OnRequest onRequest)
    : poller_(poller),
      onRequest_(std::move(onRequest)),
      listener_(os::tryListen(self.statusAddress())) {
  if (!listener_) os::throwSystemError("cannot listen on a Unix socket");
  watch();
}

void StatusClients::watch() {
  watch_.emplace(poller_, listener_.get(), [this] { accept(); });
}

void StatusClients::tick() try {
  if (needsTicks()) watch();
} catch (const ResourceError&) {  // it still needs ticks, and the next one tries again
}

void StatusClients::close() noexcept {
  clients_.clear();
  watch_.reset();
  listener_.close();
}

void StatusClients::accept() try {
  // So that clients which hang cannot use up the job's descriptors.
  constexpr std::size_t kMostClients = 32;
  os::FileDescriptor socket = os::tryAccept(listener_);
  if (!socket || !os::isSameUser(socket)) return;
  if (clients_.size() == kMostClients) clients_.erase(clients_.begin());
  auto connection = std::make_unique<FramedSocket>(
      poller_, std::make_unique<SocketStream>(std::move(socket)), /*isTcp=*/false);
  connection->onReadable([this, client = ++count_] { read(client); });
  clients_[count_] = std::move(connection);
} catch (const ResourceError&) {
  watch_.reset();
}

void StatusClients::answer(std::uint64_t client, std::string_view answer) {
  if (const auto found = clients_.find(client); found != clients_.end())
    found->second->send(FrameType::kStatus, answer);
}

void StatusClients::read(std::uint64_t client) try {
  FramedSocket& connection = *clients_.at(client);
  std::optional<Frame> frame = connection.receive(kMaxHandshakeBytes);
  if (!frame) return;
  if (frame->type == FrameType::kStatus) return onRequest_(client, std::move(frame->payload));
  if (connection.isFlushed()) connection.send(FrameType::kStatusPing);
} catch (const Error&) {
  clients_.erase(client);
}

}  // namespace wigwag::detail::connect
