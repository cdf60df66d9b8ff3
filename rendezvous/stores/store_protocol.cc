#include "rendezvous/stores/store_protocol.h"

#include <utility>

#include "core/wire.h"
#include "rendezvous/stores/store_limits.h"

namespace wigwag::detail::stores {

std::string transcriptOf(const StoreGreeting& greeting, const StoreCredentials& credentials) {
  return WireWriter().put(greeting.challenge).put(credentials.challenge).bytes();
}

std::string encodeStoreMessage(StoreMessageType type, std::string_view key,
                               std::string_view value) {
  const StoreHeader header{type, static_cast<std::uint32_t>(key.size()),
                           static_cast<std::uint32_t>(value.size())};
  std::string message = WireWriter().put(header).bytes();
  message.append(key).append(value);
  return message;
}

std::optional<std::uint64_t> StoreTable::set(std::string_view key, std::string_view value) {
  constexpr std::size_t kOverhead = 128;  // so that empty values cannot pile up for free
  std::string name(key);
  const MutexLock lock(mutex_);
  const auto found = values_.find(name);
  const std::size_t used = found == values_.end()
                               ? used_ + kOverhead + key.size() + value.size()
                               : used_ - found->second.bytes.size() + value.size();
  if (used > capacity_) return std::nullopt;
  // Swapping frees a long old value; assigning a short one would keep its memory.
  std::string bytes(value);
  Value& stored = values_[std::move(name)];
  stored.bytes.swap(bytes);
  stored.clientsBefore = clients_;
  used_ = used;
  return clients_;
}

std::optional<StoreTable::Value> StoreTable::get(std::string_view key) const {
  const MutexLock lock(mutex_);
  const auto found = values_.find(std::string(key));
  if (found == values_.end()) return std::nullopt;
  return found->second;
}

std::uint64_t StoreTable::addClient() {
  const MutexLock lock(mutex_);
  return ++clients_;
}

StoreSession::StoreSession(StoreTable& table, SecretSource secret, bool isBetweenHosts,
                           const StoreOwner& owner, const launch::JobIdentity& job)
    : table_(table),
      secret_(std::move(secret)),
      owner_(owner),
      greeting_{kStoreMagic, crypto::makeChallenge(), job, isBetweenHosts},
      output_(WireWriter().put(greeting_).bytes()) {}

void StoreSession::markSent(std::size_t bytes) {
  sent_ += bytes;
  if (sent_ < output_.size()) return;
  std::string().swap(output_);
  sent_ = 0;
}

// A client that sends before it has its reply is dropped, so replies never pile up.
bool StoreSession::receive(std::string_view bytes) {
  if (!output_.empty()) return false;
  input_.append(bytes);
  return clientNumber_ == 0 ? authenticate() : serve();
}

bool StoreSession::authenticate() {
  if (input_.size() >= sizeof kStoreMagic &&
      WireReader(input_).get<std::uint64_t>() != kStoreMagic) {
    return false;
  }
  if (input_.size() != sizeof(StoreCredentials)) return input_.size() < sizeof(StoreCredentials);

  const auto credentials = WireReader(input_).get<StoreCredentials>();
  input_.clear();
  const std::string transcript = transcriptOf(greeting_, credentials);
  StoreAuthResult authResult;
  const std::optional<std::string> secret =
      secret_(greeting_.isBetweenHosts != 0 || credentials.isBetweenHosts != 0);
  isRefused_ = !secret || !crypto::verify(credentials.proof, *secret, kClientRole, transcript);
  if (!isRefused_) {
    authResult = {StoreMessageType::kDone, crypto::prove(*secret, kServerRole, transcript), owner_};
    clientNumber_ = table_.addClient();
  }
  output_ = WireWriter().put(authResult).bytes();
  return !isRefused_;
}

bool StoreSession::serve() {
  if (input_.size() < sizeof(StoreHeader)) return true;
  const auto header = WireReader(input_).get<StoreHeader>();
  const bool sets = header.type == StoreMessageType::kSet;
  const bool setsOnDisconnect = header.type == StoreMessageType::kSetOnDisconnect;
  if (!sets && !setsOnDisconnect && header.type != StoreMessageType::kGet) return false;
  std::size_t mostBytes = sets ? kMaxValueBytes : 0;
  if (setsOnDisconnect) mostBytes = kMaxOnDisconnectValueBytes;
  if (header.keyBytes > kMaxKeyBytes || header.valueBytes > mostBytes) return false;
  const std::size_t length = sizeof header + header.keyBytes + header.valueBytes;
  if (input_.size() != length) return input_.size() < length;

  const std::string request = std::exchange(input_, {});
  const std::string_view body = std::string_view(request).substr(sizeof header);
  const std::string_view key = body.substr(0, header.keyBytes);
  if (sets || setsOnDisconnect) {
    const std::string_view value = body.substr(header.keyBytes);
    const bool stored = sets ? table_.set(key, value).has_value() : keepOnDisconnectKey(key, value);
    output_ = encodeStoreMessage(stored ? StoreMessageType::kDone : StoreMessageType::kFull);
  } else if (const auto value = table_.get(key)) {
    output_ = encodeStoreMessage(StoreMessageType::kDone, {}, value->bytes);
  } else {
    output_ = encodeStoreMessage(StoreMessageType::kAbsent);
  }
  return true;
}

bool StoreSession::keepOnDisconnectKey(std::string_view key, std::string_view value) {
  std::string name(key);
  onDisconnect_.erase(name);
  if (onDisconnect_.size() == kMaxOnDisconnectKeys) return value.empty();
  if (!value.empty()) onDisconnect_.emplace(std::move(name), value);
  return true;
}

void StoreSession::applyOnDisconnectKeys() {
  for (const auto& [key, value] : std::exchange(onDisconnect_, {})) table_.set(key, value);
}

}  // namespace wigwag::detail::stores
