#include <wigwag/store.h>

#include <utility>

#include "core/options_check.h"
#include "rendezvous/store_client.h"
#include "rendezvous/store_server.h"

namespace wigwag {

TcpStore::TcpStore(const std::string& host, std::uint16_t port, Role role, const Options& options)
    : port_(port) {
  detail::checkOptions(options);
  if (role == Role::kClient) {
    end_ = std::make_unique<detail::StoreClient>(detail::StoreAddress(host, port), options);
    return;
  }
  std::vector<detail::FileDescriptor> listeners = detail::listenAs(host, port);
  port_ = detail::localAddress(listeners.front()).port();
  end_ = std::make_unique<detail::StoreServer>(std::move(listeners), options);
}

void TcpStore::set(const std::string& key, const std::string& value) { end_->set(key, value); }

std::optional<std::string> TcpStore::get(const std::string& key) { return end_->get(key); }

}  // namespace wigwag
