#include "rendezvous/bootstrap/rendezvous_keys.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <functional>
#include <type_traits>

namespace wigwag::detail::bootstrap {
namespace {

constexpr std::uint64_t kMagic = 0x3430'7465'656d'7777;  // "wwmeet04"
constexpr const char* kQueryKey = "wigwag/query";
constexpr const char* kHeartbeatKey = "wigwag/heartbeat";
constexpr const char* kFailureKey = "wigwag/failure";

std::string keyOf(int rank) { return fmt::format("wigwag/rank/{}", rank); }

WireWriter startValue() { return WireWriter().put(kMagic); }

template <class Parse>
auto read(Store& store, const std::string& key, Parse parse)
    -> std::optional<std::invoke_result_t<Parse, WireReader&>> {
  const std::optional<std::string> value = store.get(key);
  if (!value) return std::nullopt;
  try {
    WireReader reader(*value);
    if (reader.get<std::uint64_t>() != kMagic) return std::nullopt;
    return parse(reader);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

void SetupFailure::write(WireWriter& writer) const {
  writer.put(id).put(size).putString(diagnosis.text).putList(diagnosis.blamed).put(generation);
}

SetupFailure SetupFailure::read(WireReader& reader) {
  return {reader.get<std::uint64_t>(),
          reader.get<std::int32_t>(),
          {reader.getString(), reader.getList<int>()},
          reader.get<std::uint64_t>()};
}

std::optional<RankRecord> RendezvousKeys::readRecord(int rank) {
  return read(*store_, keyOf(rank), [](WireReader& reader) {
    RankRecord record{.nonce = reader.get<std::uint64_t>(),
                      .size = reader.get<std::int32_t>(),
                      .name = reader.getString(),
                      .meshId = reader.get<std::uint64_t>(),
                      .networkKey = reader.get<std::uint64_t>(),
                      .expectsOneHost = reader.get<std::uint8_t>() != 0,
                      .publicKey = reader.get<crypto::PublicKey>(),
                      .answered = reader.get<std::uint64_t>(),
                      .awaited = reader.get<std::int32_t>(),
                      .problem = reader.get<Problem>(),
                      .error = reader.getString()};
    record.settings.resize(reader.get<std::uint8_t>());
    for (std::string& setting : record.settings) setting = reader.getString();
    while (!reader.atEnd()) {
      const auto nonce = reader.get<std::uint64_t>();
      record.acknowledged[nonce] = reader.getString();
    }
    return record;
  });
}

void RendezvousKeys::publishRecord(int rank, const RankRecord& record) {
  WireWriter writer = startValue();
  writer.put(record.nonce).put(record.size).putString(record.name).put(record.meshId);
  writer.put(record.networkKey).put<std::uint8_t>(record.expectsOneHost).put(record.publicKey);
  writer.put(record.answered).put(record.awaited).put(record.problem).putString(record.error);
  writer.put(static_cast<std::uint8_t>(record.settings.size()));
  for (const std::string& setting : record.settings) writer.putString(setting);
  for (const auto& [nonce, encrypted] : record.acknowledged) writer.put(nonce).putString(encrypted);
  store_->set(keyOf(rank), writer.bytes());
}

Query RendezvousKeys::readQuery() {
  return read(*store_, kQueryKey, std::mem_fn(&WireReader::get<Query>)).value_or(Query{});
}

void RendezvousKeys::publishQuery(const Query& query) {
  store_->set(kQueryKey, startValue().put(query).bytes());
}

std::uint64_t RendezvousKeys::readHeartbeat() {
  return read(*store_, kHeartbeatKey, std::mem_fn(&WireReader::get<std::uint64_t>)).value_or(0);
}

void RendezvousKeys::publishHeartbeat(std::uint64_t heartbeat) {
  store_->set(kHeartbeatKey, startValue().put(heartbeat).bytes());
}

std::optional<SetupFailure> RendezvousKeys::readFailure() {
  return read(*store_, kFailureKey, SetupFailure::read);
}

void RendezvousKeys::publishFailure(const SetupFailure& failure) {
  const auto [key, value] = entryOf(failure);
  store_->set(key, value);
}

std::pair<std::string, std::string> RendezvousKeys::entryOf(const SetupFailure& failure) {
  WireWriter writer = startValue();
  failure.write(writer);
  return {kFailureKey, writer.bytes()};
}

}  // namespace wigwag::detail::bootstrap
