#include "rendezvous/bootstrap/rendezvous_keys.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <functional>
#include <type_traits>

#include "core/wire.h"

namespace wigwag::detail::bootstrap {
namespace {

constexpr std::uint64_t kMagic = 0x3330'7465'656d'7777;  // "wwmeet03"
constexpr std::size_t kMaxInlineBytes = 4096;
constexpr const char* kEpochKey = "wigwag/epoch";
constexpr const char* kAbortKey = "wigwag/abort";
constexpr const char* kDeathKey = "wigwag/death";

std::string joinKey(int rank) { return fmt::format("wigwag/join/{}", rank); }
std::string addressKey(int rank) { return fmt::format("wigwag/address/{}", rank); }
std::string duplicateKey(int rank) { return fmt::format("wigwag/duplicate/{}", rank); }

// A slow rank may still want the last result when rank 0 has gone on to epochs that do not wait
// for that rank. So each size has keys of its own, and uses them in rotation.
std::string resultKey(const EpochRecord& epoch) {
  return fmt::format("wigwag/result/{}/{}", epoch.size, epoch.serial % 8);
}

std::string sliceKey(const EpochRecord& epoch, std::uint32_t slice) {
  return fmt::format("{}-{}", resultKey(epoch), slice);
}

WireWriter record() { return WireWriter().put(kMagic); }

// With an `epoch`, the record must begin with its nonce.
template <class Parse>
auto read(Store& store, const std::string& key, Parse parse, const EpochRecord* epoch = nullptr)
    -> std::optional<std::invoke_result_t<Parse, WireReader&>> {
  const std::optional<std::string> value = store.get(key);
  if (!value) return std::nullopt;
  try {
    WireReader reader(*value);
    if (reader.get<std::uint64_t>() != kMagic) return std::nullopt;
    if (epoch != nullptr && reader.get<std::uint64_t>() != epoch->nonce) return std::nullopt;
    return parse(reader);
  } catch (const Error&) {
    return std::nullopt;
  }
}

template <class T>
std::optional<T> readPlain(Store& store, const std::string& key) {
  return read(store, key, [](WireReader& reader) { return reader.get<T>(); });
}

}  // namespace

EpochRecord RendezvousKeys::readEpoch() {
  return readPlain<EpochRecord>(*store_, kEpochKey).value_or(EpochRecord{});
}

void RendezvousKeys::publishEpoch(const EpochRecord& epoch) {
  store_->set(kEpochKey, record().put(epoch).bytes());
}

std::optional<JoinRecord> RendezvousKeys::readJoin(int rank) {
  return read(*store_, joinKey(rank), [](WireReader& reader) {
    return JoinRecord{reader.get<std::uint64_t>(), reader.get<std::uint64_t>(),
                      reader.get<std::int32_t>(),  reader.get<std::int32_t>(),
                      reader.get<PublicKey>(),     reader.getString()};
  });
}

void RendezvousKeys::publishJoin(int rank, const JoinRecord& join) {
  WireWriter writer = record();
  writer.put(join.epoch).put(join.nonce).put(join.size).put(join.round).put(join.publicKey);
  store_->set(joinKey(rank), writer.putString(join.part).bytes());
}

std::optional<RoundResult> RendezvousKeys::readResult(const EpochRecord& epoch) {
  if (epoch.nonce == 0) return std::nullopt;
  const auto parse = [](WireReader& reader) {
    RoundResult result{.round = reader.get<std::int32_t>(),
                       .failure = reader.getString(),
                       .ranksPerPage = std::max(reader.get<std::uint32_t>(), 1U),
                       .slices = reader.get<std::uint32_t>(),
                       .onlyPage = reader.getString()};
    while (!reader.atEnd()) result.blamed.push_back(reader.get<int>());
    return result;
  };
  return read(*store_, resultKey(epoch), parse, &epoch);
}

void RendezvousKeys::publishResult(const EpochRecord& epoch, const RoundResult& result) {
  WireWriter writer = record();
  writer.put(epoch.nonce).put(result.round).putString(result.failure);
  writer.put(result.ranksPerPage).put(result.slices).putString(result.onlyPage);
  for (const int rank : result.blamed) writer.put(rank);
  store_->set(resultKey(epoch), writer.bytes());
}

void RendezvousKeys::publishPages(const EpochRecord& epoch, int round,
                                  const std::vector<RoundPage>& pages) {
  std::vector<std::string> written;
  std::size_t longest = 0;
  for (const RoundPage& page : pages) {
    WireWriter writer;
    writer.putString(page.parts);
    for (const auto& [nonce, groupKey] : page.members) writer.put(nonce).putString(groupKey);
    longest = std::max(longest, written.emplace_back(writer.bytes()).size());
  }
  RoundResult result{.round = round,
                     .ranksPerPage = static_cast<std::uint32_t>(pages.front().members.size())};
  if (pages.size() == 1 && longest <= kMaxInlineBytes) {
    result.onlyPage = written.front();
    return publishResult(epoch, result);
  }

  result.slices = static_cast<std::uint32_t>((longest + kMaxPartBytes - 1) / kMaxPartBytes);
  for (std::uint32_t key = 0; std::string_view rest : written) {
    for (std::uint32_t slice = 0; slice < result.slices; ++slice) {
      const std::string_view bytes = rest.substr(0, kMaxPartBytes);
      rest.remove_prefix(bytes.size());
      store_->set(sliceKey(epoch, key++), record().put(epoch.nonce).putString(bytes).bytes());
    }
  }
  publishResult(epoch, result);
}

RoundPage RendezvousKeys::readPage(const EpochRecord& epoch, const RoundResult& result, int rank) {
  std::string bytes = result.onlyPage;
  const std::uint32_t first =
      static_cast<std::uint32_t>(rank) / result.ranksPerPage * result.slices;
  for (std::uint32_t index = 0; index < result.slices; ++index) {
    const auto slice =
        read(*store_, sliceKey(epoch, first + index), std::mem_fn(&WireReader::getString), &epoch);
    if (!slice) throw SetupError("set-up: the store has lost what rank 0 published");
    bytes += *slice;
  }
  WireReader reader(bytes);
  RoundPage page{{}, reader.getString()};
  while (!reader.atEnd()) page.members.push_back({reader.get<std::uint64_t>(), reader.getString()});
  return page;
}

std::optional<AbortRequest> RendezvousKeys::readAbortRequest(const EpochRecord& epoch) {
  auto found = readPlain<AbortRequest>(*store_, kAbortKey);
  if (found && found->epoch != epoch.nonce) found.reset();
  return found;
}

void RendezvousKeys::requestAbort(const AbortRequest& request) {
  if (request.cause == AbortRequest::Cause::kDuplicate) {
    store_->set(duplicateKey(request.rank), record().put(request.epoch).bytes());
  }
  store_->set(kAbortKey, record().put(request).bytes());
}

bool RendezvousKeys::isDuplicated(const EpochRecord& epoch, int rank) {
  return readPlain<std::uint64_t>(*store_, duplicateKey(rank)) == epoch.nonce;
}

std::optional<AddressRecord> RendezvousKeys::readAddress(int rank) {
  return read(*store_, addressKey(rank), [](WireReader& reader) {
    return AddressRecord{reader.get<std::uint64_t>(), reader.get<std::int32_t>(),
                         reader.get<std::uint32_t>(), reader.getString()};
  });
}

void RendezvousKeys::publishAddress(int rank, const AddressRecord& address) {
  WireWriter writer = record();
  writer.put(address.nonce).put(address.size).put(address.version);
  store_->set(addressKey(rank), writer.putString(address.endpoint).bytes());
}

std::optional<DeathRecord> RendezvousKeys::readDeath() {
  return read(*store_, kDeathKey, [](WireReader& reader) {
    return DeathRecord{reader.get<std::uint64_t>(), reader.get<std::int32_t>(),
                       reader.get<std::int32_t>(), reader.getString()};
  });
}

void RendezvousKeys::publishDeath(const DeathRecord& death) {
  const auto [key, value] = recordOf(death);
  store_->set(key, value);
}

std::pair<std::string, std::string> RendezvousKeys::recordOf(const DeathRecord& death) {
  WireWriter writer = record();
  writer.put(death.nonce).put(death.size).put(death.rank);
  return {kDeathKey, writer.putString(death.cause).bytes()};
}

}  // namespace wigwag::detail::bootstrap
