#include "communicator/control/bootstrap.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "communicator/control/gossip.h"

namespace wigwag::detail::control {
namespace {

using Address = Bootstrap::Address;

// A batch takes about as long as a scan of the neighbours.
constexpr int kRecordsPerBatch = 16;

WireWriter& writeAddress(WireWriter& writer, const Address& address) {
  writer.put(address.rank).put(address.nonce).put(address.version);
  return writer.putString(address.name).put(address.networkKey).putString(address.endpoint);
}

Address readAddress(WireReader& reader) {
  return {reader.get<int>(),  reader.get<std::uint64_t>(), reader.get<std::uint32_t>(),
          reader.getString(), reader.get<std::uint64_t>(), reader.getString()};
}

template <class Map>
auto* findIn(Map& map, const typename Map::key_type& key) {
  const auto found = map.find(key);
  return found == map.end() ? nullptr : &found->second;
}

}  // namespace

Bootstrap::Bootstrap(int rank, Record own, bool isStoreFresh, std::chrono::milliseconds linkTimeout,
                     Environment environment)
    : rank_(rank),
      isStoreFresh_(isStoreFresh),
      linkTimeout_(linkTimeout),
      environment_(std::move(environment)),
      own_(std::move(own)),
      address_{rank, own_.nonce, 0, own_.name, own_.networkKey},
      allgather_(rank, own_.size),
      ranksToAsk_(own_.size) {
  for (const int other : neighboursOf(rank, own_.size)) neighbours_[other].wasRead = isStoreFresh;
  for (int distance = 1; 2 * distance < own_.size; distance *= 2) {
    for (const int offset : {distance, -distance})
      neighbours_.at(rankAt(offset)).opposite = &neighbours_.at(rankAt(-offset));
  }
}

void Bootstrap::startAllgather(std::string part, std::chrono::milliseconds timeout,
                               Clock::time_point now) {
  part_ = std::move(part);
  timeout_ = timeout;
  start_ = lastNews_ = now;
  deadline_ = deadlineAfter(timeout, now);
  wantsAbsent_ = false;
  if (query_.timeout.count() != 0) earlierQuery_ = query_.id;  // that wait is over
}

std::vector<std::string> Bootstrap::takeParts() {
  isGathering_ = false;
  // All ranks have come. A built-in store that this process serves stays open only for the clients
  // that it had at this process's last write.
  if (++allgathersEnded_ == 1) hasRecordChanged_ = true;
  deadline_ = Deadline::max();
  pass_.reset();
  return allgather_.takeParts();
}

bool Bootstrap::needsStore(Clock::time_point now) const {
  return allgathersEnded_ == 0 || own_.problem != Problem::kNone || hasTimedOut(now);
}

std::vector<Address> Bootstrap::takeNewAddresses() {
  std::vector<Address> addresses;
  for (auto& [rank, neighbour] : neighbours_) {
    if (std::exchange(neighbour.isAddressNew, false) && neighbour.address && !failure_)
      addresses.push_back(*neighbour.address);
  }
  return addresses;
}

void Bootstrap::setEndpoint(std::string endpoint) {
  if (endpoint == address_.endpoint) return;
  address_.endpoint = std::move(endpoint);
  ++address_.version;
}

void Bootstrap::learn(Address address) {
  Neighbour* const neighbour = findIn(neighbours_, address.rank);
  if (neighbour == nullptr) return;
  const std::optional<Address>& known = neighbour->address;
  if (known && (known->nonce != address.nonce || known->version >= address.version)) return;
  own_.acknowledged.try_emplace(address.nonce);
  neighbour->address = std::move(address);
  neighbour->isAddressNew = !neighbour->isDialled;
}

// A neighbour sends its own address first. If two processes have its rank, only one is heard.
void Bootstrap::receive(std::string_view message) {
  WireReader reader(message);
  const auto sender = reader.get<int>();
  const auto nonce = reader.get<std::uint64_t>();
  const auto kind = reader.get<Kind>();
  const Neighbour* const neighbour = findIn(neighbours_, sender);
  if (kind == Kind::kFailure) {
    if (!failure_) failure_ = bootstrap::SetupFailure::read(reader);
  } else if (kind == Kind::kAddresses) {
    while (!reader.atEnd()) learn(readAddress(reader));
    hasGotAddresses_ = true;
  } else if (neighbour != nullptr && neighbour->address && neighbour->address->nonce == nonce) {
    allgather_.receive(sender, reader.getString());
  }
}

void Bootstrap::noteEnd(int rank, bool isDeath) {
  End& end = neighbours_.at(rank).end;
  if (end == End::kNone) end = isDeath ? End::kDeath : End::kGone;
}

void Bootstrap::noteProblem(Problem problem, std::string error) {
  if (problem <= own_.problem) return;
  own_.problem = problem;
  own_.error = std::move(error);
  hasRecordChanged_ = true;
}

void Bootstrap::giveUp(bootstrap::SetupDiagnosis diagnosis,
                       const std::optional<bootstrap::SetupFailure>& stored) {
  if (!adopt(stored)) publish({own_.nonce, own_.size, std::move(diagnosis)});
}

// One of another size may be that of a smaller group, which some of the ranks form first.
bool Bootstrap::adopt(const std::optional<bootstrap::SetupFailure>& stored) {
  if (stored) latestGeneration_ = std::max(latestGeneration_, stored->generation);
  if (stored && (!earlierFailure_ || stored->generation > earlierFailure_->generation) &&
      (stored->size == own_.size || stored->id == own_.answered))
    failure_ = stored;
  return failure_.has_value();
}

bool Bootstrap::agreesWith(const Record& other) const {
  return other.size == own_.size && other.settings == own_.settings;
}

bool Bootstrap::awaitsNextRanks() const {
  return own_.size > 1 &&
         !(neighbours_.at(rankAt(1)).isDialled && neighbours_.at(rankAt(-1)).isDialled);
}

// A neighbour may leave once it has finished an allgather, which may be before this rank has. So
// from then on its end matters only to a rank that lacks its parts.
void Bootstrap::suspectEnded(Clock::time_point now) {
  for (const auto& [rank, neighbour] : neighbours_) {
    const bool isDeath = neighbour.end == End::kDeath;
    if (suspicion_ || (!isDeath && neighbour.end != End::kGone)) continue;
    if (allgather_.awaited() != rank && (allgathersEnded_ > 0 || (isGathering_ && !isDeath)))
      continue;
    const auto& [nonce, name] =
        neighbour.address
            ? std::pair(neighbour.address->nonce, neighbour.address->name)
            : std::pair(neighbour.record.value().nonce, neighbour.record.value().name);
    const bootstrap::SetupFailure failure{
        nonce, own_.size, {name + (isDeath ? " died" : " died, or gave up"), {rank}}};
    suspicion_ = isDeath ? Suspicion{failure}
                         : Suspicion{failure, now + timing::kBootstrapSuspicionDelay, rank};
  }
}

Deadline Bootstrap::nextReads() const {
  if (pass_) return readAt_;
  const Duration pause = std::max(own_.size * timing::kBootstrapPausePerRank,
                                  timing::kStorePoll.after(readAt_ - lastNews_));
  return std::min({awaitsNextRanks() ? readAt_ + pause : Deadline::max(), nextScan_,
                   suspicion_ ? suspicion_->due : Deadline::max()});
}

std::optional<Bootstrap::Reads> Bootstrap::takeReads(Clock::time_point now) {
  suspectEnded(now);
  if (failure_ || now < nextReads()) return std::nullopt;
  readAt_ = now;
  const bool isScanDue = now >= nextScan_ || (suspicion_ && now >= suspicion_->due);
  if (isScanDue) {
    nextScan_ = now + std::max(own_.size * timing::kBootstrapScanPerRank,
                               timing::kBootstrapScan.after(now - start_));
    if (!pass_ && areAnswersDue()) pass_ = {now};
  }
  reads_ = {{}, isScanDue || pass_};
  reads_.wantsHeartbeat = reads_.isScan && isQueryAboutTimeout();
  // The store is spared while the connections bring addresses.
  const bool readsAll = isScanDue && hasRead_ && !std::exchange(hasGotAddresses_, false);
  for (const auto& [rank, neighbour] : neighbours_) {
    const bool isNext = rank == rankAt(1) || rank == rankAt(-1);
    if ((!neighbour.isDialled && (isNext || readsAll)) ||
        (suspicion_ && suspicion_->suspect == rank))
      reads_.ranks.push_back(rank);
  }
  if (reads_.isScan && hasRead_ && allgathersEnded_ == 0) reads_.ranks.push_back(rank_);
  for (int left = kRecordsPerBatch; pass_ && pass_->nextRank < ranksToAsk_ && left > 0; --left) {
    const int rank = pass_->nextRank++;
    if (std::ranges::count(reads_.ranks, rank) == 0) reads_.ranks.push_back(rank);
  }
  return reads_;
}

void Bootstrap::noteStoreError(bootstrap::SetupDiagnosis error, Clock::time_point now) {
  storeError_ = {std::move(error), !needsStore(now)};
  nextScan_ = now;
}

void Bootstrap::failWithoutStore(const StoreError& error) {
  const std::optional<int> awaited = allgather_.awaited();
  if (!error.mayHaveFinished || !awaited || own_.problem != Problem::kNone) {
    isFailureOfStore_ = true;
    return publish({own_.nonce, own_.size, error.diagnosis});
  }
  std::string text =
      fmt::format("rank {} has waited {:g} s for rank {}, which has stopped or waits for another",
                  rank_, secondsOf(timeout_), *awaited);
  publish({own_.nonce, own_.size, {std::move(text), {*awaited}}});
}

void Bootstrap::onValues(Values values) {
  if (storeError_ && needsStore(readAt_)) return failWithoutStore(*storeError_);
  const bool isFirst = !std::exchange(hasRead_, true);
  hasRecordChanged_ = hasRecordChanged_ || isFirst;
  if (isFirst && !isStoreFresh_) {
    earlierQuery_ = values.query.id;
    earlierFailure_ = values.failure;
  }
  if (adopt(values.failure)) return;
  if (suspicion_ && readAt_ >= suspicion_->due) {
    const std::optional<int> suspect = suspicion_->suspect;
    const Record* const record = suspect ? findIn(values.records, *suspect) : nullptr;
    if (record == nullptr || record->nonce != suspicion_->failure.id ||
        record->problem < Problem::kFailed)
      return publish(suspicion_->failure);
    neighbours_.at(suspect.value()).end = End::kExplained;
    suspicion_.reset();
  }
  for (const int rank : reads_.ranks) {
    Neighbour* const neighbour = findIn(neighbours_, rank);
    if (neighbour != nullptr && !neighbour->isDialled)
      readNeighbour(rank, *neighbour, findIn(values.records, rank));
  }
  if (!reads_.isScan) return;
  // Later, the key may belong to the next set-up.
  if (!isFirst && allgathersEnded_ == 0) checkOwnRecord(findIn(values.records, rank_));
  if (values.heartbeat && std::exchange(heartbeat_, *values.heartbeat) != *values.heartbeat)
    heartbeatSeenAt_ = readAt_;
  noteQuery(values.query);
  readAnswers(std::move(values.records));
  if (failure_) return;
  ask();
  answer();
}

void Bootstrap::readNeighbour(int rank, Neighbour& neighbour, const Record* record) {
  const bool wasRead = std::exchange(neighbour.wasRead, true);
  if (record == nullptr || (neighbour.address && neighbour.address->nonce != record->nonce)) return;
  if (!neighbour.record || neighbour.record->nonce != record->nonce) {
    if (neighbour.record) own_.acknowledged.erase(neighbour.record->nonce);
    own_.acknowledged.try_emplace(record->nonce);
    neighbour.isOfThisRun = wasRead;
    neighbour.isRunning = false;
    neighbour.encryptedVersion = 0;
    hasRecordChanged_ = true;
    lastNews_ = readAt_;
  }
  neighbour.record = *record;

  if (const std::string* const encrypted = findIn(record->acknowledged, own_.nonce)) {
    neighbour.isOfThisRun = neighbour.isRunning = true;
    if (!agreesWith(*record)) {
      noteProblem(Problem::kOtherSettings);
    } else if (!encrypted->empty()) {
      const std::string text = environment_.decrypt(rank, *record, *encrypted);
      if (WireReader reader(text); !text.empty()) {
        // Otherwise it may be this rank's own, copied by someone who has no key. And it is the
        // record's network that decides whether the key takes the job's secret.
        Address address = readAddress(reader);
        if (address.rank == rank && address.networkKey == record->networkKey)
          learn(std::move(address));
      }
    }
  }
  if (reads_.isScan && neighbour.isOfThisRun && record->size == own_.size &&
      environment_.isGone(*record))
    noteEnd(rank, /*isDeath=*/false);
}

// It is also missing from a store that has been replaced since.
void Bootstrap::checkOwnRecord(const Record* stored) {
  if (stored != nullptr && stored->nonce == own_.nonce) return;
  if (stored != nullptr) noteProblem(Problem::kDuplicate);
  if (stored == nullptr || stored->problem != Problem::kDuplicate) hasRecordChanged_ = true;
}

void Bootstrap::publish(bootstrap::SetupFailure failure) {
  failure.generation = nextGeneration();
  failure_ = output_.failure = std::move(failure);
}

WireWriter Bootstrap::startMessage(Kind kind) const {
  return WireWriter().put(rank_).put(own_.nonce).put(kind);
}

void Bootstrap::sendAddresses() {
  for (auto& [rank, neighbour] : neighbours_) {
    std::optional<WireWriter> message;
    const auto add = [&](const Address& address, std::uint32_t& sent) {
      if (std::exchange(sent, address.version) == address.version) return;
      writeAddress(message ? *message : message.emplace(startMessage(Kind::kAddresses)), address);
    };
    if (neighbour.isDialled) add(address_, neighbour.sentVersion);
    if (neighbour.isDialled && neighbour.opposite != nullptr && neighbour.opposite->address)
      add(*neighbour.opposite->address, neighbour.passedVersion);
    if (message) output_.messages.push_back({rank, message->bytes()});

    if (!neighbour.isRunning || !neighbour.record || !agreesWith(*neighbour.record) ||
        std::exchange(neighbour.encryptedVersion, address_.version) == address_.version)
      continue;
    WireWriter text;
    own_.acknowledged[neighbour.record->nonce] =
        environment_.encrypt(*neighbour.record, writeAddress(text, address_).bytes());
    hasRecordChanged_ = true;
    lastNews_ = readAt_;
  }
}

// A rank with a problem holds its part back, so that no rank finishes without hearing of it.
void Bootstrap::advanceAllgather() {
  if (part_ && own_.problem == Problem::kNone &&
      std::ranges::all_of(neighbours_, [](const auto& entry) { return entry.second.isDialled; })) {
    allgather_.start(std::move(*part_));
    part_.reset();
    isGathering_ = true;
  }
  for (const auto& [to, bytes] : allgather_.advance())
    output_.messages.push_back({to, startMessage(Kind::kParts).putString(bytes).bytes()});
}

Bootstrap::Output Bootstrap::takeOutput() {
  if (!failure_) sendAddresses();
  if (!failure_ || isGathering_) advanceAllgather();  // its parts may have come before the failure
  if (!failure_ && hasRead_ && std::exchange(hasRecordChanged_, false)) output_.record = own_;
  if (failure_ && !std::exchange(hasSentFailure_, true)) {
    WireWriter message = startMessage(Kind::kFailure);
    failure_->write(message);
    for (const auto& [rank, neighbour] : neighbours_) {
      if (neighbour.isDialled) output_.messages.push_back({rank, message.bytes()});
    }
  }
  return std::exchange(output_, {});
}

}  // namespace wigwag::detail::control
