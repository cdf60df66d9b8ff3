#include "transport/connect/status_clients.h"

#include "transport/connect/handshake.h"

namespace wigwag::detail::connect {

void StatusClients::add(std::unique_ptr<FramedSocket> connection) {
  // So that clients which hang cannot use up the job's descriptors.
  constexpr std::size_t kMostClients = 32;
  if (clients_.size() == kMostClients) clients_.erase(clients_.begin());
  connection->onReadable([this, client = ++count_] { read(client); });
  connection->send(FrameType::kStatusPing);
  clients_[count_] = std::move(connection);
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
