#pragma once

// rendezvous/stores/ implements the key-value stores of <wigwag/store.h>, through which ranks find
// each other. The built-in one, behind TcpStore and Communicator::fromEnvironment, is a
// `StoreServer` in one process and a `StoreClient` in each of the others. A server runs the thread
// "wigwag-store". A client blocks its caller, and starts a short-lived "wigwag-resolve" to look up
// a host name.

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>

#include "core/crypto/hmac.h"
#include "core/mutex.h"
#include "rendezvous/launch/job_identity.h"

namespace wigwag::detail::stores {

// The built-in store's protocol, free of I/O. The server speaks first, so a client says nothing to
// a program that is no store, or to the store of another job:
//
//   server: StoreGreeting    client: StoreCredentials    server: StoreAuthResult
//
// Then the client sends one request at a time: a header, its key and its value. Each gets a reply
// of the same form.
//
// An end that has no WIGWAG_SECRET proves the secret of the user's secret file if either end finds
// that the connection leaves its host, and otherwise the empty secret. The two may differ on that,
// behind a proxy, so each says what it finds.

inline constexpr std::uint64_t kStoreMagic = 0x3465'726f'7473'7777;  // "wwstore4"

enum class StoreMessageType : std::uint32_t {
  kSet = 1,
  kGet,
  kDone,
  kAbsent,
  kFull,
  kWrongSecret,
  kClosing,          // this server is closing; dial again, for the next one at its address
  kSetOnDisconnect,  // to be set when this connection ends; an empty value cancels that
};

struct StoreGreeting {
  std::uint64_t magic = kStoreMagic;
  crypto::Challenge challenge{};
  launch::JobIdentity job{};
  std::uint64_t isBetweenHosts = 0;
};

struct StoreCredentials {
  std::uint64_t magic = kStoreMagic;
  crypto::Challenge challenge{};
  crypto::Proof proof{};
  std::uint64_t isBetweenHosts = 0;
};

// The process that serves, for messages.
struct StoreOwner {
  std::int32_t pid = 0;
  std::array<char, 64> host{};  // padded with zeros
};

struct StoreAuthResult {
  StoreMessageType type = StoreMessageType::kWrongSecret;
  crypto::Proof proof{};
  StoreOwner owner{};
};

struct StoreHeader {
  StoreMessageType type = StoreMessageType::kDone;
  std::uint32_t keyBytes = 0;
  std::uint32_t valueBytes = 0;
};

inline constexpr std::string_view kClientRole = "store client";
inline constexpr std::string_view kServerRole = "store server";

// What both proofs are made over.
std::string transcriptOf(const StoreGreeting& greeting, const StoreCredentials& credentials);

std::string encodeStoreMessage(StoreMessageType type, std::string_view key = {},
                               std::string_view value = {});

// The server's values. Thread-safe.
class StoreTable {
 public:
  struct Value {
    std::string bytes;
    std::uint64_t clientsBefore = 0;  // how many clients had authenticated when it was set
  };

  explicit StoreTable(std::size_t capacity = std::size_t{1} << 30) : capacity_(capacity) {}

  // Returns the value's `clientsBefore`, or nothing if the table has no room for it.
  std::optional<std::uint64_t> set(std::string_view key, std::string_view value);
  std::optional<Value> get(std::string_view key) const;

  // Numbers a new client, from 1.
  std::uint64_t addClient();

 private:
  const std::size_t capacity_;
  mutable Mutex mutex_;
  std::unordered_map<std::string, Value> values_ WIGWAG_GUARDED_BY(mutex_);
  std::size_t used_ WIGWAG_GUARDED_BY(mutex_) = 0;
  std::uint64_t clients_ WIGWAG_GUARDED_BY(mutex_) = 0;
};

// The server's side of one connection.
class StoreSession {
 public:
  // Gives the secret that a client must prove, or nothing to refuse it.
  using SecretSource = std::function<std::optional<std::string>(bool isBetweenHosts)>;

  // `table` must outlive it.
  StoreSession(StoreTable& table, SecretSource secret, bool isBetweenHosts = false,
               const StoreOwner& owner = {}, const launch::JobIdentity& job = {});

  // Takes the client's bytes, cut anywhere. False if the client is to be dropped. It holds no more
  // than has arrived, and at most one request within the limits.
  bool receive(std::string_view bytes);

  // What is still to be sent, starting with the greeting.
  std::string_view output() const { return std::string_view(output_).substr(sent_); }
  void markSent(std::size_t bytes);

  // The connection has ended: sets the keys that the client asked to be set then.
  void applyOnDisconnectKeys();

  // 0 until the client has proved the secret.
  std::uint64_t clientNumber() const { return clientNumber_; }
  // Whether the client has tried to prove it, and failed.
  bool isRefused() const { return isRefused_; }

 private:
  bool authenticate();
  bool serve();
  bool keepOnDisconnectKey(std::string_view key, std::string_view value);

  StoreTable& table_;
  SecretSource secret_;
  StoreOwner owner_;
  StoreGreeting greeting_;
  std::map<std::string, std::string> onDisconnect_;
  std::uint64_t clientNumber_ = 0;
  bool isRefused_ = false;
  std::string input_;
  std::string output_;
  std::size_t sent_ = 0;
};

}  // namespace wigwag::detail::stores
