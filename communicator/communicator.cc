#include <fmt/core.h>
#include <wigwag/communicator.h>
#include <wigwag/error.h>

#include <algorithm>
#include <array>
#include <utility>

#include "communicator/call/call.h"
#include "communicator/group.h"
#include "communicator/p2p/tag_matcher.h"
#include "communicator/setup/setup.h"
#include "communicator/setup/store_setup.h"
#include "rendezvous/launch/job.h"
#include "rendezvous/launch/launcher.h"

namespace wigwag {

using detail::communicator::Group;

namespace {

detail::setup::GroupLabel labelOf(const Options& options, int size) {
  std::vector<int> sorted = options.globalRanks;
  std::ranges::sort(sorted);
  if (!sorted.empty() && (std::ssize(sorted) != size || sorted.front() < 0 ||
                          std::ranges::adjacent_find(sorted) != sorted.end())) {
    throw ArgumentError(
        fmt::format("Options::globalRanks must be empty, or hold {} different ranks", size));
  }
  return detail::setup::GroupLabel(options.globalRanks);
}

Communicator formAt(std::shared_ptr<Store> store, int rank, int size, const Options& options) {
  const detail::launch::GroupOrigin origin = detail::launch::originOfGroup(rank, size);
  return Group::formAt({.store = std::move(store),
                        .rank = rank,
                        .size = size,
                        .waiting = options,
                        .job = std::string(origin.identity.text()),
                        .expectsOneHost = origin.expectsOneHost,
                        .label = labelOf(options, size)},
                       options);
}

}  // namespace

Communicator::Communicator(std::shared_ptr<Store> store, int rank, int size, const Options& options)
    : Communicator(formAt(std::move(store), rank, size, options)) {}

Communicator Communicator::fromEnvironment(const Options& options) {
  detail::launch::Launch launch = detail::launch::launchFromEnvironment(options);
  return {std::move(launch.store), launch.rank, launch.size, options};
}

Communicator Communicator::fromExchange(const Exchange& exchange, int rank, int size,
                                        const Options& options) {
  if (!exchange) throw ArgumentError("a communicator needs an exchange, but got an empty function");
  return Group::form(
      {.exchange = exchange, .rank = rank, .size = size, .label = labelOf(options, size)}, options);
}

Communicator::Communicator(std::unique_ptr<Group> group) noexcept : group_(std::move(group)) {}

Communicator::Communicator(Communicator&&) noexcept = default;

Communicator& Communicator::operator=(Communicator&& other) noexcept {
  Communicator taken(std::move(other));
  std::swap(group_, taken.group_);
  return *this;
}

Communicator::~Communicator() {
  if (!group_) return;
  // In a forked child, its threads and mappings are the parent's: there is nothing to take down.
  if (group_->isInherited()) {
    [[maybe_unused]] const Group* abandoned = group_.release();
    return;
  }
  group_->drain();  // while callbacks can still use this object
}

int Communicator::rank() const { return group_ ? group_->rank() : Group::of(*this).rank(); }

int Communicator::size() const { return group_ ? group_->size() : Group::of(*this).size(); }

int Communicator::globalRank() const { return Group::of(*this).roster().globalRank(); }

void Communicator::setName(std::string name) {
  constexpr std::size_t kLongestName = 200;
  if (name.size() > kLongestName) {
    throw ArgumentError(
        fmt::format("setName on rank {}: the name has {} bytes, but may have {} at most",
                    globalRank(), name.size(), kLongestName));
  }
  Group::of(*this).roster().label.setName(std::move(name));
}

void Communicator::send(ConstBuffer data, int destination, std::int64_t tag) {
  Request(Group::of(*this).tagMatcher().send(data, destination, {tag})).wait();
}

Request Communicator::sendAsync(ConstBuffer data, int destination, std::int64_t tag) {
  detail::p2p::TagMatcher& tagMatcher = Group::of(*this).tagMatcher();
  return tagMatcher.start(tagMatcher.send(data, destination, {tag}));
}

Received Communicator::receive(Buffer data, int source, std::int64_t tag) {
  return receive(data, std::array{source}, tag);
}

Received Communicator::receive(Buffer data, std::span<const int> sources, std::int64_t tag) {
  return Request(Group::of(*this).tagMatcher().receive(data, sources, {tag})).received();
}

Request Communicator::receiveAsync(Buffer data, int source, std::int64_t tag) {
  return receiveAsync(data, std::array{source}, tag);
}

Request Communicator::receiveAsync(Buffer data, std::span<const int> sources, std::int64_t tag) {
  detail::p2p::TagMatcher& tagMatcher = Group::of(*this).tagMatcher();
  return tagMatcher.start(tagMatcher.receive(data, sources, {tag}));
}

std::optional<Communicator> Communicator::split(int colour, int key) {
  return Group::of(*this).split(colour, key);
}

Communicator Communicator::subgroup(std::span<const int> ranks) {
  return Group::of(*this).subgroup(ranks);
}

Registration Communicator::registerBuffer(ConstBuffer data) {
  using detail::transport::MemoryHandles;
  const Group& group = Group::of(*this);
  detail::call::checkBuffer("registerBuffer", globalRank(), "buffer", data);
  // A forked child has the devices' descriptors too, and would deregister its parent's memory.
  const std::shared_ptr<MemoryHandles> handles(
      new MemoryHandles, [generation = detail::os::forkGeneration()](MemoryHandles* owned) {
        if (generation == detail::os::forkGeneration()) delete owned;
      });
  const detail::transport::Bytes bytes(static_cast<const std::byte*>(data.data()), data.bytes());
  for (const auto& provider : group.context().mesh().providers())
    handles->push_back(provider->registerMemory(bytes));
  Registration registration;
  registration.ticket_ = handles;
  return registration;
}

Communicator Communicator::shrink() { return Group::of(*this).shrink(); }

Communicator Communicator::grow(std::shared_ptr<Store> store, int count) {
  return Group::of(*this).grow(std::move(store), count);
}

Communicator Communicator::join(std::shared_ptr<Store> store, const Options& options) {
  return Group::join(std::move(store), options);
}

std::uint64_t Communicator::finishedCalls() const {
  const detail::call::CallHistory& history = Group::of(*this).health().history();
  return history.numberOf(history.finished());
}

std::uint64_t Communicator::finishedBeforeShrink() const {
  return Group::of(*this).finishedBeforeShrink();
}

void Communicator::abort(std::string_view reason) noexcept {
  if (group_ && !group_->isInherited()) group_->health().abort(reason);
}

void Communicator::check() const { Group::of(*this).health().check("check"); }

void Communicator::setTimeout(std::chrono::milliseconds timeout) {
  if (timeout.count() <= 0) {
    throw ArgumentError(
        fmt::format("setTimeout on rank {}: the timeout is {} ms, but must be above 0",
                    globalRank(), timeout.count()));
  }
  Group::of(*this).health().setTimeout(timeout);
}

std::chrono::milliseconds Communicator::beginExitTimeout(std::chrono::milliseconds limit) {
  if (limit.count() <= 0) {
    throw ArgumentError(
        fmt::format("beginExitTimeout on rank {}: the limit is {} ms, but must be above 0",
                    globalRank(), limit.count()));
  }
  detail::fault::GroupHealth& health = Group::of(*this).health();
  if (health.timeout() <= limit) return health.timeout();
  health.noteExitTimeout(limit);
  return limit;
}

void Communicator::failWithMismatch(std::string_view call, std::string_view what) {
  detail::fault::GroupHealth& health = Group::of(*this).health();
  health.fail({detail::fault::Failure::Kind::kMismatch,
               {rank()},
               fmt::format("{} {}", health.roster().identify({rank()}), what)});
  health.check(call);
}

std::string Communicator::recentCalls() const {
  return Group::of(*this).health().history().describe();
}

}  // namespace wigwag
