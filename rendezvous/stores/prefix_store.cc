#include <wigwag/error.h>
#include <wigwag/store.h>

#include <utility>

namespace wigwag {

PrefixStore::PrefixStore(std::string prefix, std::shared_ptr<Store> store)
    : prefix_(std::move(prefix) + '/'), store_(std::move(store)) {
  if (!store_) throw ArgumentError("PrefixStore: the store is null");
}

void PrefixStore::set(const std::string& key, const std::string& value) {
  store_->set(prefix_ + key, value);
}

std::optional<std::string> PrefixStore::get(const std::string& key) {
  return store_->get(prefix_ + key);
}

}  // namespace wigwag
