#include <wigwag/store.h>

#include <utility>

#include "core/options_check.h"
#include "rendezvous/stores/store_client.h"
#include "rendezvous/stores/store_server.h"

namespace wigwag {

TcpStore::TcpStore(const std::string& host, std::uint16_t port, Role role, const Options& options)
    : port_(port) {
  detail::checkOptions(options);
  if (role == Role::kClient) {
    end_ = std::make_unique<detail::stores::StoreClient>(detail::stores::StoreAddress(host, port),
                                                         options);
    return;
  }
  std::vector<detail::os::FileDescriptor> listeners = detail::stores::listenAs(host, port);
  port_ = detail::os::localAddress(listeners.front()).port();
  end_ = std::make_unique<detail::stores::StoreServer>(std::move(listeners), options);
}

void TcpStore::set(const std::string& key, const std::string& value) { end_->set(key, value); }

std::optional<std::string> TcpStore::get(const std::string& key) { return end_->get(key); }

}  // namespace wigwag
