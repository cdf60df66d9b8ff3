// Feeds arbitrary bytes to what parses the built-in store's requests and the bootstrap's records.

#include <wigwag/error.h>

#include <cstdlib>
#include <memory>

#include "core/wire.h"
#include "rendezvous/bootstrap/rendezvous_keys.h"
#include "rendezvous/stores/store_protocol.h"

namespace wigwag::detail::rendezvous {
namespace {

void require(bool holds) {
  if (!holds) std::abort();
}

std::optional<std::string> secretFor(bool /*isBetweenHosts*/) { return "secret"; }

// Hands over `bytes` `step` at a time, reading each reply. Stops when the client is dropped.
void feed(stores::StoreSession& session, std::string_view bytes, std::size_t step) {
  for (std::size_t at = 0; at < bytes.size(); at += step) {
    session.markSent(session.output().size());
    if (!session.receive(bytes.substr(at, step))) return;
  }
}

void fuzzUnauthenticated(std::string_view bytes, std::size_t step) {
  stores::StoreTable table;
  stores::StoreSession session(table, secretFor);
  feed(session, bytes, step);
  require(session.clientNumber() == 0);
}

// A client takes these bytes from a server that has proved nothing.
void fuzzIdentity(std::string_view bytes) {
  std::string padded(bytes);
  padded.resize(sizeof(launch::JobIdentity));
  const auto identity = WireReader(padded).get<launch::JobIdentity>();
  require(!identity.differsFrom(identity) && !identity.describe().empty());
}

void fuzzClient(std::string_view bytes, std::size_t step) {
  stores::StoreTable table(1024);
  stores::StoreSession session(table, secretFor);
  stores::StoreCredentials credentials;
  const auto greeting = WireReader(session.output()).get<stores::StoreGreeting>();
  credentials.proof =
      crypto::prove("secret", stores::kClientRole, stores::transcriptOf(greeting, credentials));
  feed(session, WireWriter().put(credentials).bytes(), step);
  require(session.clientNumber() == 1);
  feed(session, bytes, step);
  session.applyOnDisconnectKeys();
}

// Every key has the same value.
class ConstantStore final : public Store {
 public:
  explicit ConstantStore(std::string_view value) : value_(value) {}
  void set(const std::string& /*key*/, const std::string& /*value*/) override {}
  std::optional<std::string> get(const std::string& /*key*/) override { return value_; }

 private:
  std::string value_;
};

void fuzzRecords(std::string_view bytes) {
  bootstrap::RendezvousKeys keys(std::make_shared<ConstantStore>(bytes));
  keys.readQuery();
  keys.readHeartbeat();
  if (const auto failure = keys.readFailure())
    require(failure->diagnosis.text.size() < bytes.size());
  if (const auto record = keys.readRecord(1)) require(record->error.size() < bytes.size());
}

}  // namespace
}  // namespace wigwag::detail::rendezvous

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace wigwag::detail::rendezvous;
  if (size == 0) return 0;
  const std::string_view bytes(reinterpret_cast<const char*>(data + 1), size - 1);
  const std::size_t step = 1 + data[0] / 4;
  if (data[0] % 4 == 0) {
    fuzzUnauthenticated(bytes, step);
  } else if (data[0] % 4 == 1) {
    fuzzRecords(bytes);
    fuzzIdentity(bytes);
  } else {
    fuzzClient(bytes, step);
  }
  return 0;
}
