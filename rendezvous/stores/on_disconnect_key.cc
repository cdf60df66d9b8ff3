#include "rendezvous/stores/on_disconnect_key.h"

#include <utility>

#include "rendezvous/stores/store_client.h"

namespace wigwag::detail::stores {

OnDisconnectKey::OnDisconnectKey(std::shared_ptr<Store> store, std::string key,
                                 const std::string& value)
    : store_(std::move(store)), key_(std::move(key)) {
  Store* inner = store_.get();
  while (const auto* prefixed = dynamic_cast<PrefixStore*>(inner)) {
    key_.insert(0, prefixed->prefix_);
    inner = prefixed->store_.get();
  }
  if (const auto* tcp = dynamic_cast<TcpStore*>(inner)) inner = tcp->end_.get();
  client_ = dynamic_cast<StoreClient*>(inner);
  if (client_ != nullptr) client_->setOnDisconnect(key_, value);
}

OnDisconnectKey::~OnDisconnectKey() {
  if (client_ != nullptr) client_->cancelOnDisconnect(key_);
}

}  // namespace wigwag::detail::stores
