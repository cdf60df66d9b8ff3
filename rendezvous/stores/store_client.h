#pragma once

#include <wigwag/options.h>
#include <wigwag/store.h>

#include <optional>
#include <string>

#include "core/mutex.h"
#include "rendezvous/stores/store_connection.h"
#include "rendezvous/stores/store_protocol.h"

namespace wigwag::detail::stores {

// The built-in store, as seen by the processes that do not serve it.
class StoreClient final : public Store {
 public:
  // Waits until the server of `job` is up, also while another job's is at its address. If the rank
  // that serves is known, errors name it.
  StoreClient(StoreAddress server, Options options, const launch::JobIdentity& job = {},
              std::optional<int> serverRank = std::nullopt);

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

  // Has the server set `key` if this client's connection ends before `cancelOnDisconnect`. Does
  // nothing if the client already has kMaxOnDisconnectKeys of them.
  void setOnDisconnect(const std::string& key, const std::string& value);
  void cancelOnDisconnect(const std::string& key) noexcept;

 private:
  StoreConnection connect() WIGWAG_REQUIRES(mutex_);
  StoreOwner authenticate(StoreConnection& connection, const StoreGreeting& greeting,
                          Waiter& waiter) const;
  std::optional<std::string> request(const std::string& message);
  [[noreturn]] void fail(std::string_view what) const WIGWAG_REQUIRES(mutex_);

  const StoreAddress server_;
  const Options options_;
  const launch::JobIdentity job_;
  const std::optional<int> serverRank_;
  Mutex mutex_;                                  // held for a whole request
  std::string owner_ WIGWAG_GUARDED_BY(mutex_);  // the server's host and pid, if they are known
  // Empty after a call that did not finish.
  std::optional<StoreConnection> connection_ WIGWAG_GUARDED_BY(mutex_);
};

// The job whose store is at `address`. Nothing if no store answers within `timeout`.
std::optional<launch::JobIdentity> jobServedAt(const StoreAddress& address,
                                               std::chrono::milliseconds timeout);

}  // namespace wigwag::detail::stores
