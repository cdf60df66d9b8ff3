#pragma once

#include <wigwag/export.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace wigwag {

/// A table of byte strings that all ranks can reach, used only while they find each other.
/// Derive from it to meet through a service that you already run. It must be thread-safe.
class WIGWAG_API Store {
 public:
  virtual ~Store() = default;

  /// Sets `key`, replacing any earlier value.
  virtual void set(const std::string& key, const std::string& value) = 0;

  /// The value of `key` now, if it has one. Does not wait for it to appear.
  virtual std::optional<std::string> get(const std::string& key) = 0;
};

/// For ranks that are threads of one process.
class WIGWAG_API MemoryStore final : public Store {
 public:
  MemoryStore();
  ~MemoryStore() override;

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace wigwag
