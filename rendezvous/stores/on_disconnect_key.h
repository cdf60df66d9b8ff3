#pragma once

#include <wigwag/store.h>

#include <memory>
#include <string>

namespace wigwag::detail::stores {

class StoreClient;

// Has the built-in store set a value if this process dies while the object lives. On any other
// store, and in the process that serves it, this does nothing.
class OnDisconnectKey {
 public:
  OnDisconnectKey(std::shared_ptr<Store> store, std::string key, const std::string& value);
  OnDisconnectKey(const OnDisconnectKey&) = delete;
  OnDisconnectKey& operator=(const OnDisconnectKey&) = delete;
  ~OnDisconnectKey();

 private:
  std::shared_ptr<Store> store_;
  std::string key_;
  StoreClient* client_ = nullptr;  // the built-in client under `store_`, if there is one
};

}  // namespace wigwag::detail::stores
