#pragma once

#include <wigwag/options.h>
#include <wigwag/store.h>

#include <mutex>
#include <optional>
#include <string>

#include "rendezvous/connection.h"
#include "rendezvous/store_protocol.h"

namespace wigwag::detail {

// The built-in store, as seen by the processes that do not serve it.
class StoreClient final : public Store {
 public:
  // Waits until the server is up. If the rank that serves is known, errors name it.
  StoreClient(StoreAddress server, Options options, std::optional<int> serverRank = std::nullopt);

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  StoreConnection connect() const;
  void greet(StoreConnection& connection, Patience& patience) const;
  std::optional<std::string> ask(const std::string& request);
  [[noreturn]] void fail(std::string_view what) const;

  const StoreAddress server_;
  const Options options_;
  const std::optional<int> serverRank_;
  std::mutex mutex_;
  std::optional<StoreConnection> connection_;  // empty after a call that did not finish
};

}  // namespace wigwag::detail
