#include "communicator/setup/store_exchange.h"

#include <fmt/core.h>
#include <unistd.h>
#include <wigwag/error.h>

#include <algorithm>
#include <utility>

#include "communicator/fault/failure.h"
#include "communicator/setup/host_check.h"
#include "core/crypto/hmac.h"
#include "core/log.h"
#include "core/names.h"
#include "core/os/system.h"
#include "rendezvous/stores/stall_warning.h"

namespace wigwag::detail::setup {

using bootstrap::RankRecord;
using control::Bootstrap;

StoreExchange::StoreExchange(Args args, NeighbourConnections& connections)
    : args_(std::move(args)),
      connections_(connections),
      keys_(args_.store),
      own_{.nonce = os::randomId(),
           .size = args_.size,
           .settings = args_.settings,
           .name = fmt::format("rank {} ({}, pid {})", args_.rank, os::hostName(), getpid()),
           .expectsOneHost = args_.expectsOneHost,
           .publicKey = keyPair_.publicKey()},
      interrupts_(Deadline::max(), args_.options.interruptCheck) {
  if (!args_.store) throw ArgumentError("a communicator needs a store, but got a null pointer");
  if (args_.rank < 0 || args_.rank >= args_.size) {
    throw ArgumentError(
        fmt::format("set-up: there is no rank {} in a size of {}", args_.rank, args_.size));
  }
}

void StoreExchange::open() {
  attempt([&] { connections_.open(own_); });
  const auto encryptFor = [this](const RankRecord& other, std::string_view text) {
    std::string bytes;
    attempt([&] { bytes = crypto::encrypt(keyWith(other), text); });
    return bytes;
  };
  machine_.emplace(
      args_.rank, own_, args_.isStoreFresh, args_.options.linkTimeout,
      Bootstrap::Environment{encryptFor, std::bind_front(&StoreExchange::decryptFrom, this),
                             std::bind_front(&NeighbourConnections::isGone, &connections_)});
  if (!error_) machine_->setEndpoint(connections_.endpoint());
}

void StoreExchange::reportDeathOnDisconnect() {
  const auto [key, value] = bootstrap::RendezvousKeys::entryOf({own_.nonce,
                                                                args_.size,
                                                                {own_.name + " died", {args_.rank}},
                                                                machine_.value().nextGeneration()});
  onDisconnect_.emplace(args_.store, key, value);
}

std::vector<std::string> StoreExchange::allgather(const std::string& part) {
  if (!machine_) open();
  Bootstrap& machine = machine_.value();
  const Clock::time_point start = Clock::now();
  machine.startAllgather(part, args_.options.timeout, start);
  for (stores::StallWarning warning(stallWarningOf(args_.options));;) {
    if (warning.isDue(Clock::now() - start)) machine.findAbsent();
    takeEvents();
    if (!machine.hasParts()) readStore();
    if (machine.hasParts()) {
      warning.end(Clock::now() - start);
      std::vector<std::string> parts = machine.takeParts();
      flush();
      return parts;
    }
    throwIfFailed();
    if (!absent_.empty())
      warning.log(describeStall(Clock::now() - start, std::exchange(absent_, {})));
    try {
      connections_.wait(std::min(machine.nextReads(), Clock::now() + timing::kInterruptInterval));
      interrupts_.checkInterrupt();
    } catch (...) {
      reportInterrupt();
      throw;
    }
  }
}

void StoreExchange::poll() {
  takeEvents();
  readStore();
  throwIfFailed();
}

void StoreExchange::takeEvents() {
  using Kind = NeighbourConnections::Event::Kind;
  Bootstrap& machine = machine_.value();
  for (const auto& event : connections_.takeEvents(machine.hasTimedOut(Clock::now()))) {
    if (event.kind == Kind::kMessage) {
      machine.receive(event.text);
    } else if (event.kind == Kind::kUnreachable) {
      const std::string text =
          fmt::format("connect on rank {}: cannot reach {}", args_.rank, event.text);
      attempt([&] { throw SetupError(text, {event.rank}); }, Problem::kCannotConnect);
    } else {
      machine.noteEnd(event.rank, event.kind == Kind::kDied);
    }
  }
  if (problem_ < Problem::kFailed) attempt([&] { connections_.check(); });
  flush();
}

// After an error, a client of the built-in store would wait for a new server.
void StoreExchange::useStore(const std::function<void()>& requests) {
  try {
    if (!storeError_) requests();
  } catch (const Error& error) {  // it names a rank if that one served the store
    storeError_ = std::current_exception();
    bootstrap::SetupDiagnosis diagnosis{error.what(), error.ranks()};
    if (error.ranks().empty())
      diagnosis = {fmt::format("rank {} failed: {}", args_.rank, error.what()), {args_.rank}};
    machine_.value().noteStoreError(std::move(diagnosis), Clock::now());
  }
}

void StoreExchange::readStore() {
  Bootstrap& machine = machine_.value();
  const std::optional<Bootstrap::Reads> reads = machine.takeReads(Clock::now());
  if (!reads) return;
  Bootstrap::Values values;
  useStore([&] {
    for (const int rank : reads->ranks) {
      if (auto record = keys_.readRecord(rank)) values.records.emplace(rank, std::move(*record));
    }
    if (reads->wantsHeartbeat) values.heartbeat = keys_.readHeartbeat();
    if (reads->isScan) values.query = keys_.readQuery();
    if (reads->isScan || !values.records.empty()) values.failure = keys_.readFailure();
  });
  machine.onValues(storeError_ ? Bootstrap::Values() : std::move(values));
  if (!onDisconnect_ && args_.size > 1) useStore([this] { reportDeathOnDisconnect(); });
  flush();
}

void StoreExchange::flush() {
  Bootstrap& machine = machine_.value();
  for (const Bootstrap::Address& address : machine.takeNewAddresses()) {
    if (problem_ == Problem::kFailed) break;
    attempt([&] {
      if (connections_.connect(address)) machine.noteDialled(address.rank);
      machine.setEndpoint(connections_.endpoint());
    });
  }
  machine.noteProblem(problem_, errorText_);
  Bootstrap::Output output = machine.takeOutput();
  if (!output.absent.empty()) absent_ = std::move(output.absent);
  useStore([&] {
    if (output.query) keys_.publishQuery(*output.query);
    if (output.heartbeat) keys_.publishHeartbeat(*output.heartbeat);
    if (output.record) keys_.publishRecord(args_.rank, *output.record);
    if (output.failure) keys_.publishFailure(*output.failure);
  });
  for (const auto& [to, bytes] : output.messages) connections_.send(to, bytes);
}

// A failure that is in the store already stands.
void StoreExchange::reportInterrupt() noexcept {
  try {
    if (!machine_ || machine_->failure()) return;
    std::optional<bootstrap::SetupFailure> stored;
    useStore([&] { stored = keys_.readFailure(); });
    machine_->giveUp({fmt::format("rank {} was interrupted", args_.rank), {args_.rank}}, stored);
    flush();
  } catch (...) {  // the interrupt matters more
  }
}

void StoreExchange::throwIfFailed() {
  const Bootstrap& machine = machine_.value();
  const std::optional<bootstrap::SetupFailure>& failure = machine.failure();
  if (!failure) return;
  if (machine.isFailureOfStore()) std::rethrow_exception(storeError_);
  // The rank that found the failure may have lost the store. And if this process serves the store,
  // that stays open for the ranks that can read what it has read.
  try {
    if (!storeError_) {
      const std::optional<bootstrap::SetupFailure> stored = keys_.readFailure();
      if (!stored || stored->generation < failure->generation) keys_.publishFailure(*failure);
    }
  } catch (const std::exception&) {  // the failure matters more
  }
  if (error_ && machine.isFailureOfQuery()) std::rethrow_exception(error_);
  failure->diagnosis.raise(args_.rank,
                           fmt::format("set-up on rank {} of {}", args_.rank, args_.size));
}

void StoreExchange::attempt(const std::function<void()>& step, Problem problem) {
  std::exception_ptr error;
  try {
    return step();
  } catch (const Error&) {
    error = std::current_exception();
  } catch (const std::bad_alloc&) {
    error = std::make_exception_ptr(
        ResourceError("set-up: " + fault::textOf(std::current_exception())));
  }
  if (problem <= problem_) return;
  problem_ = problem;
  error_ = error;
  errorText_ = fault::textOf(error);
}

bool StoreExchange::needsSecret(const RankRecord& other) const {
  return (own_.expectsOneHost || other.expectsOneHost) && own_.networkKey != other.networkKey;
}

const crypto::CipherKey& StoreExchange::keyWith(const RankRecord& other) {
  const std::pair index(other.nonce, needsSecret(other));
  if (const auto known = sharedKeys_.find(index); known != sharedKeys_.end()) return known->second;
  std::optional<crypto::CipherKey> key = keyPair_.sharedKey(other.publicKey);
  if (!key) throw SetupError("set-up: the store has changed the record of " + other.name);
  if (needsSecret(other))
    key = crypto::prove(secretForOtherHosts(args_.options), "address",
                        WireWriter().put(*key).bytes());
  return sharedKeys_[index] = *key;
}

std::string StoreExchange::decryptFrom(int rank, const RankRecord& other, std::string_view bytes) {
  std::optional<std::string> text;
  attempt([&] {
    text = crypto::decrypt(keyWith(other), bytes);
    if (text) return;
    if (needsSecret(other)) refuseOtherHost(args_.rank, rank, other.name);
    throw SetupError("set-up: the store has changed the record of " + other.name);
  });
  return text.value_or("");
}

// Ranks that were started together may be only moments behind rank 0, if that is late.
std::string StoreExchange::describeStall(Clock::duration waited, std::vector<int> absent) const {
  if (absent.front() == 0) absent.resize(1);
  if (const std::vector<int>& global = args_.options.globalRanks;
      std::ssize(global) == args_.size) {
    for (int& rank : absent) rank = global.at(static_cast<std::size_t>(rank));
    std::ranges::sort(absent);
  }
  return fmt::format("the set-up of a group of {} has waited {:.0f} s at its store for {}",
                     args_.size, secondsOf(waited), describeRanks(absent));
}

}  // namespace wigwag::detail::setup
