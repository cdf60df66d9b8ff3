#pragma once

#include <wigwag/export.h>
#include <wigwag/options.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

namespace wigwag::detail::stores {
class OnDisconnectKey;
}

namespace wigwag {
/// A table of byte strings that all ranks can reach, used only while they find each other.
/// Derive from it to use a service that you already run. It must be thread-safe.
///
/// A store can serve one communicator after another, and what they leave in it does no harm.
/// Communicators that are set up at the same time each need a `PrefixStore` of their own.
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

/// A view of another store, in which every key gets `prefix` and a slash in front.
class WIGWAG_API PrefixStore final : public Store {
 public:
  PrefixStore(std::string prefix, std::shared_ptr<Store> store);

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  friend class detail::stores::OnDisconnectKey;

  std::string prefix_;
  std::shared_ptr<Store> store_;
};

// The stores below take keys of up to 1 KiB and values of up to 8 MiB.

/// A directory that all ranks see, with a file for each key. Only their owner may read the files.
class WIGWAG_API FileStore final : public Store {
 public:
  /// Makes `directory` if it is not there. Removing it is up to the caller.
  explicit FileStore(const std::string& directory);

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  std::string directory_;
};

/// A table that one process, usually rank 0, serves to the others from a thread.
///
/// Of the options it uses `timeout`, `secret`, `log` and `interruptCheck`. With no `secret`, a
/// client of another host must have the same ~/.config/wigwag/secret, which is made at first use.
/// Destroying the server waits for clients that are still reading, at most 10 seconds and another
/// 50 ms for each client.
class WIGWAG_API TcpStore final : public Store {
 public:
  enum class Role : std::uint8_t { kClient, kServer };

  /// `host` is the server's name, or its IPv4 or IPv6 address. A client waits until the server is
  /// up. The server listens on `host` alone if that is "localhost" or an address of its own, and
  /// otherwise on all interfaces; its port may be 0, to let the system choose. Throws `SetupError`.
  TcpStore(const std::string& host, std::uint16_t port, Role role,
           const Options& options = Options::fromEnvironment());

  /// The port that the server listens on.
  std::uint16_t port() const { return port_; }

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  friend class detail::stores::OnDisconnectKey;

  std::unique_ptr<Store> end_;
  std::uint16_t port_;
};

/// A Redis server. Jobs that share one each need a `PrefixStore` over it.
class WIGWAG_API RedisStore final : public Store {
 public:
  /// Waits until the server is up, and logs in if there is a `password`. Of the options it uses
  /// `timeout` and `interruptCheck`. Throws `SetupError`, also if hiredis is not installed.
  RedisStore(const std::string& host, std::uint16_t port, const std::string& password = {},
             const Options& options = Options::fromEnvironment());
  ~RedisStore() override;

  void set(const std::string& key, const std::string& value) override;
  std::optional<std::string> get(const std::string& key) override;

 private:
  class Client;
  std::unique_ptr<Client> client_;
};

}  // namespace wigwag
