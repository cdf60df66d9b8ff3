#include "rendezvous/stores/store_client.h"

#include <fmt/core.h>

#include <utility>

#include "core/log.h"
#include "core/names.h"
#include "core/timing.h"
#include "core/wire.h"
#include "rendezvous/stores/secret_file.h"
#include "rendezvous/stores/store_limits.h"

namespace wigwag::detail::stores {
namespace {

StoreGreeting receiveGreeting(StoreConnection& connection, Waiter& waiter) {
  if (connection.receive<std::uint64_t>(waiter) != kStoreMagic) {
    throw StoreUnreachable("another program listens there");
  }
  return {kStoreMagic, connection.receive<crypto::Challenge>(waiter),
          connection.receive<launch::JobIdentity>(waiter),
          connection.receive<std::uint64_t>(waiter)};
}

}  // namespace

std::optional<launch::JobIdentity> jobServedAt(const StoreAddress& address,
                                               std::chrono::milliseconds timeout) {
  launch::JobIdentity job;
  try {
    address.dial(Waiter(deadlineAfter(timeout), {}, timing::kStorePoll), {},
                 [&](StoreConnection& connection, Waiter& waiter) {
                   job = receiveGreeting(connection, waiter).job;
                 });
  } catch (const StoreUnreachable&) {
    return std::nullopt;
  }
  return job;
}

StoreClient::StoreClient(StoreAddress server, Options options, const launch::JobIdentity& job,
                         std::optional<int> serverRank)
    : server_(std::move(server)),
      options_(std::move(options)),
      job_(job),
      serverRank_(serverRank),
      connection_(connect()) {}

void StoreClient::set(const std::string& key, const std::string& value) {
  checkStoreLimits(key, value);
  request(encodeStoreMessage(StoreMessageType::kSet, key, value));
}

std::optional<std::string> StoreClient::get(const std::string& key) {
  checkStoreLimits(key);
  return request(encodeStoreMessage(StoreMessageType::kGet, key));
}

void StoreClient::setOnDisconnect(const std::string& key, const std::string& value) {
  checkStoreLimits(key, value);
  try {
    request(encodeStoreMessage(StoreMessageType::kSetOnDisconnect, key, value));
  } catch (const ResourceError&) {
    // The client has too many such keys. Other ranks then learn of its death in other ways.
  }
}

// The key is forgotten with its connection, so this never dials. Nor need it wait long: the server
// reads the request before it sees the connection end.
void StoreClient::cancelOnDisconnect(const std::string& key) noexcept {
  const MutexLock lock(mutex_);
  if (!connection_) return;
  Waiter waiter(Clock::now() + timing::kStoreCancelTimeout);
  try {
    connection_->send(encodeStoreMessage(StoreMessageType::kSetOnDisconnect, key), waiter);
    if (connection_->receive<StoreHeader>(waiter).type == StoreMessageType::kDone) return;
  } catch (const std::exception&) {
    // The next call dials again.
  }
  connection_.reset();
}

StoreConnection StoreClient::connect() {
  owner_.clear();
  std::string otherJob;  // its store may be long gone by the timeout
  try {
    StoreOwner owner;
    const auto handshake = [&](StoreConnection& connection, Waiter& waiter) {
      const StoreGreeting greeting = receiveGreeting(connection, waiter);
      if (greeting.job.differsFrom(job_)) {
        otherJob = fmt::format(
            ". The store of another job ({}) was there, and this job is ({}). Give each job a port "
            "of its own or, if the two are one job, all its ranks the same WIGWAG_JOB_ID.",
            greeting.job.describe(), job_.describe());
        throw StoreUnreachable("another job listens there");
      }
      owner = authenticate(connection, greeting, waiter);
    };
    StoreConnection connection =
        server_.dial(storeWaiter(options_), stallWarningOf(options_), handshake);
    const std::string_view host(owner.host.data(), owner.host.size());
    owner_ = fmt::format(" ({}, pid {})", host.substr(0, host.find('\0')), owner.pid);
    return connection;
  } catch (const StoreUnreachable& error) {
    fail(fmt::format("could not be reached within {} ({}){}", describeSeconds(options_.timeout),
                     error.what(), otherJob));
  }
}

StoreOwner StoreClient::authenticate(StoreConnection& connection, const StoreGreeting& greeting,
                                     Waiter& waiter) const {
  StoreCredentials credentials{
      kStoreMagic, crypto::makeChallenge(), {}, isBetweenHosts(connection.socket())};
  const bool usesFile =
      options_.secret.empty() && (greeting.isBetweenHosts != 0 || credentials.isBetweenHosts != 0);
  std::string secret = options_.secret;
  try {
    if (usesFile) secret = readSecretFile();
  } catch (const SetupError& error) {
    throw SetupError(fmt::format("the store at {} asks other hosts for a secret, but {}. {}",
                                 server_.name(), error.what(), kSecretRemedy));
  }
  const std::string transcript = transcriptOf(greeting, credentials);
  credentials.proof = crypto::prove(secret, kClientRole, transcript);
  connection.send(WireWriter().put(credentials).bytes(), waiter);

  const auto authResult = connection.receive<StoreAuthResult>(waiter);
  if (authResult.type != StoreMessageType::kDone ||
      !crypto::verify(authResult.proof, secret, kServerRole, transcript)) {
    throw SetupError(fmt::format(
        "the store at {} {}. {}", server_.name(),
        secret.empty() ? "asks for a secret" : "does not share this rank's secret",
        usesFile ? kSecretRemedy
                 : "Give all ranks the same WIGWAG_SECRET, and each job a port of its own."));
  }
  return authResult.owner;
}

std::optional<std::string> StoreClient::request(const std::string& message) {
  const MutexLock lock(mutex_);
  Waiter waiter = storeWaiter(options_);
  try {
    do {
      StoreConnection connection = connection_ ? std::move(*connection_) : connect();
      connection_.reset();
      connection.send(message, waiter);
      const auto header = connection.receive<StoreHeader>(waiter);
      if (header.type == StoreMessageType::kClosing) continue;
      if (header.type < StoreMessageType::kDone || header.type > StoreMessageType::kFull ||
          header.keyBytes != 0 || header.valueBytes > kMaxValueBytes) {
        fail("sent a malformed reply");
      }
      std::string value = connection.receive(header.valueBytes, waiter);
      connection_ = std::move(connection);

      if (header.type == StoreMessageType::kFull) throw ResourceError(kStoreIsFull);
      if (header.type == StoreMessageType::kAbsent) return std::nullopt;
      return value;
    } while (!waiter.expired());
  } catch (const StoreUnreachable& error) {
    if (!waiter.expired()) {
      fail(fmt::format(
          "is gone ({}): its process has ended, or has finished set-up without this one",
          error.what()));
    }
  }
  fail(fmt::format("did not answer for {}", describeSeconds(options_.timeout)));
}

void StoreClient::fail(std::string_view what) const {
  if (!serverRank_)
    throw SetupError(fmt::format("the store at {}{} {}", server_.name(), owner_, what));
  throw SetupError(fmt::format("set-up: the store of rank {}{} at {} {}", *serverRank_, owner_,
                               server_.name(), what),
                   {*serverRank_});
}

}  // namespace wigwag::detail::stores
