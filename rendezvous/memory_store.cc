#include <wigwag/store.h>

#include <mutex>
#include <unordered_map>

namespace wigwag {

struct MemoryStore::State {
  std::mutex mutex;
  std::unordered_map<std::string, std::string> values;
};

MemoryStore::MemoryStore() : state_(std::make_unique<State>()) {}

MemoryStore::~MemoryStore() = default;

void MemoryStore::set(const std::string& key, const std::string& value) {
  const std::lock_guard lock(state_->mutex);
  state_->values[key] = value;
}

std::optional<std::string> MemoryStore::get(const std::string& key) {
  const std::lock_guard lock(state_->mutex);
  const auto found = state_->values.find(key);
  if (found == state_->values.end()) return std::nullopt;
  return found->second;
}

}  // namespace wigwag
