#include <fmt/core.h>
#include <wigwag/error.h>
#include <wigwag/store.h>

#include <utility>

#include "core/log.h"
#include "core/mutex.h"
#include "core/names.h"
#include "core/options_check.h"
#include "rendezvous/stores/resp.h"
#include "rendezvous/stores/store_connection.h"
#include "rendezvous/stores/store_limits.h"

namespace wigwag {

using detail::Waiter;
using detail::stores::RedisReply;
using detail::stores::StoreConnection;
using detail::stores::StoreUnreachable;
using detail::stores::storeWaiter;

class RedisStore::Client {
 public:
  Client(detail::stores::StoreAddress server, std::string password, Options options)
      : server_(std::move(server)),
        password_(std::move(password)),
        options_(std::move(options)),
        connection_(connect()) {}

  std::optional<std::string> request(std::initializer_list<std::string_view> command) {
    const detail::MutexLock lock(mutex_);
    // Redis may close an idle connection, and both our commands can safely be sent again.
    for (;;) {
      const bool fresh = !connection_;
      StoreConnection connection = fresh ? connect() : std::move(*connection_);
      connection_.reset();
      Waiter waiter = storeWaiter(options_);
      try {
        std::optional<std::string> value = execute(connection, command, waiter);
        connection_ = std::move(connection);
        return value;
      } catch (const StoreUnreachable& error) {
        if (fresh || waiter.expired()) fail(fmt::format("failed: {}", error.what()));
      }
    }
  }

 private:
  StoreConnection connect() const {
    try {
      return server_.dial(storeWaiter(options_), detail::stallWarningOf(options_),
                          [this](StoreConnection& connection, Waiter& waiter) {
                            if (!password_.empty())
                              execute(connection, {"AUTH", password_}, waiter);
                            execute(connection, {"PING"}, waiter);
                          });
    } catch (const StoreUnreachable& error) {
      fail(fmt::format("could not be reached within {} ({})",
                       detail::describeSeconds(options_.timeout), error.what()));
    }
  }

  std::optional<std::string> execute(StoreConnection& connection,
                                     std::initializer_list<std::string_view> command,
                                     Waiter& waiter) const {
    connection.send(detail::stores::formatRedisCommand(command), waiter);
    RedisReply reply = detail::stores::readRedisReply(
        [&] { return connection.receiveUpTo(detail::stores::kMaxValueBytes, waiter); });
    if (reply.kind == RedisReply::Kind::kNil) return std::nullopt;
    if (reply.kind == RedisReply::Kind::kText) return std::move(reply.text);
    if (reply.text.starts_with("LOADING")) throw StoreUnreachable(reply.text);
    fail(fmt::format("refused {}: {}", *command.begin(), reply.text));
  }

  [[noreturn]] void fail(std::string_view what) const {
    throw SetupError(fmt::format("the Redis server at {} {}", server_.name(), what));
  }

  const detail::stores::StoreAddress server_;
  const std::string password_;
  const Options options_;
  detail::Mutex mutex_;  // held for a whole request
  // Empty after a call that did not finish.
  std::optional<StoreConnection> connection_ WIGWAG_GUARDED_BY(mutex_);
};

RedisStore::RedisStore(const std::string& host, std::uint16_t port, const std::string& password,
                       const Options& options) {
  detail::checkOptions(options);
  detail::stores::requireHiredis();
  client_ = std::make_unique<Client>(detail::stores::StoreAddress(host, port), password, options);
}

RedisStore::~RedisStore() = default;

void RedisStore::set(const std::string& key, const std::string& value) {
  detail::stores::checkStoreLimits(key, value);
  client_->request({"SET", key, value});
}

std::optional<std::string> RedisStore::get(const std::string& key) {
  detail::stores::checkStoreLimits(key);
  return client_->request({"GET", key});
}

}  // namespace wigwag
