#include <fmt/core.h>
#include <wigwag/error.h>
#include <wigwag/store.h>

#include <mutex>
#include <utility>

#include "core/options_check.h"
#include "rendezvous/connection.h"
#include "rendezvous/resp.h"
#include "rendezvous/store_limits.h"

namespace wigwag {

using detail::Patience;
using detail::RedisReply;
using detail::StoreConnection;
using detail::StoreUnreachable;

class RedisStore::Client {
 public:
  Client(detail::StoreAddress server, std::string password, Options options)
      : server_(std::move(server)),
        password_(std::move(password)),
        options_(std::move(options)),
        connection_(connect()) {}

  std::optional<std::string> ask(std::initializer_list<std::string_view> command) {
    const std::lock_guard lock(mutex_);
    // Redis may close an idle connection, and both our commands can safely be sent again.
    for (;;) {
      const bool fresh = !connection_;
      StoreConnection connection = fresh ? connect() : std::move(*connection_);
      connection_.reset();
      Patience patience(options_);
      try {
        std::optional<std::string> value = converse(connection, command, patience);
        connection_ = std::move(connection);
        return value;
      } catch (const StoreUnreachable& error) {
        if (fresh || patience.expired()) fail(fmt::format("failed: {}", error.what()));
      }
    }
  }

 private:
  StoreConnection connect() const {
    try {
      return server_.dial(options_, [this](StoreConnection& connection, Patience& patience) {
        if (!password_.empty()) converse(connection, {"AUTH", password_}, patience);
        converse(connection, {"PING"}, patience);
      });
    } catch (const StoreUnreachable& error) {
      fail(fmt::format("could not be reached within {} ({})",
                       detail::describeSeconds(options_.timeout), error.what()));
    }
  }

  std::optional<std::string> converse(StoreConnection& connection,
                                      std::initializer_list<std::string_view> command,
                                      Patience& patience) const {
    connection.send(detail::formatRedisCommand(command), patience);
    RedisReply reply = detail::readRedisReply(
        [&] { return connection.receiveUpTo(detail::kMaxValueBytes, patience); });
    if (reply.kind == RedisReply::Kind::kNothing) return std::nullopt;
    if (reply.kind == RedisReply::Kind::kText) return std::move(reply.text);
    if (reply.text.starts_with("LOADING")) throw StoreUnreachable(reply.text);
    fail(fmt::format("refused {}: {}", *command.begin(), reply.text));
  }

  [[noreturn]] void fail(std::string_view what) const {
    throw SetupError(fmt::format("the Redis server at {} {}", server_.name(), what));
  }

  const detail::StoreAddress server_;
  const std::string password_;
  const Options options_;
  std::mutex mutex_;
  std::optional<StoreConnection> connection_;  // empty after a call that did not finish
};

RedisStore::RedisStore(const std::string& host, std::uint16_t port, const std::string& password,
                       const Options& options) {
  detail::checkOptions(options);
  detail::requireHiredis();
  client_ = std::make_unique<Client>(detail::StoreAddress(host, port), password, options);
}

RedisStore::~RedisStore() = default;

void RedisStore::set(const std::string& key, const std::string& value) {
  detail::checkStoreLimits(key, value);
  client_->ask({"SET", key, value});
}

std::optional<std::string> RedisStore::get(const std::string& key) {
  detail::checkStoreLimits(key);
  return client_->ask({"GET", key});
}

}  // namespace wigwag
