#include <wigwag/store.h>

#include <unordered_map>

#include "core/mutex.h"

namespace wigwag {

struct MemoryStore::State {
  detail::Mutex mutex;
  std::unordered_map<std::string, std::string> values WIGWAG_GUARDED_BY(mutex);
};

MemoryStore::MemoryStore() : state_(std::make_unique<State>()) {}

MemoryStore::~MemoryStore() = default;

void MemoryStore::set(const std::string& key, const std::string& value) {
  const detail::MutexLock lock(state_->mutex);
  state_->values[key] = value;
}

std::optional<std::string> MemoryStore::get(const std::string& key) {
  const detail::MutexLock lock(state_->mutex);
  const auto found = state_->values.find(key);
  if (found == state_->values.end()) return std::nullopt;
  return found->second;
}

}  // namespace wigwag
