#pragma once

// This folder carries a group's tagged sends and receives.
//
// `TagMatcher` matches arriving messages with posted receives, and ends each `P2pRequest`. A
// `P2pEndpoint` for each peer runs the eager and rendezvous protocols over that peer's link.
//
// Any thread may post a request. All the rest is done by the thread that drives the matcher: one
// that waits for a request, or the progress thread (see progress/progress.h).

#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "communicator/context.h"
#include "communicator/p2p/match_queues.h"
#include "communicator/p2p/p2p_endpoint.h"
#include "communicator/progress/pollable.h"

namespace wigwag::detail::p2p {

// What a message and its receive are compared by.
struct MessageShape {
  std::size_t count = 0;
  DataType type = DataType::kUInt8;
  std::uint32_t typeLabel = 0;

  friend bool operator==(MessageShape, MessageShape) = default;
};

// The failure for a message that does not fit its receive. `isShort` says that it is too short.
fault::Failure messageMismatch(const setup::Roster& roster, int source, std::int64_t tag,
                               MessageShape sent, MessageShape expected, bool isShort);

class TagMatcher final : public progress::Pollable {
 public:
  TagMatcher(communicator::Context& context, std::shared_ptr<fault::GroupHealth> health,
             const Options& options, os::CacheSizes caches);

  // These throw ArgumentError, or the group's error. The request moves once `start` is called or
  // somebody waits for it. An `array` stands for `data`, and is copied.
  std::shared_ptr<progress::Completion> send(ConstBuffer data, int destination, Tag tag,
                                             const StridedArray* array = nullptr);
  std::shared_ptr<progress::Completion> receive(Buffer data, std::span<const int> sources, Tag tag,
                                                const StridedArray* array = nullptr);
  Request start(std::shared_ptr<progress::Completion> completion);

  // Throws ArgumentError if the group has no such rank.
  void checkPeer(std::string_view where, int peer) const;

  // Only a receive that has met no message can be withdrawn.
  void withdraw(const progress::Completion& call) override;

  // After `drain`, releases the links.
  void close() noexcept;

  bool hasWork() const noexcept override { return open_ > 0; }

 private:
  // What is known of one peer, from the first send or receive that involves it.
  struct PeerEntry {
    std::unique_ptr<P2pEndpoint> endpoint;  // null once it is gone and all that it sent is here
    std::size_t receivers = 0;              // unmatched receives that would take its messages
    bool isGone = false;
    bool isSuspected = false;

    bool isBusy() const { return endpoint && (receivers > 0 || endpoint->hasRequests()); }
  };

  progress::Progress advance() override WIGWAG_REQUIRES(driver_);
  void arm(progress::SleepPlan& plan) override WIGWAG_REQUIRES(driver_);
  void disarm() override WIGWAG_REQUIRES(driver_);
  std::shared_ptr<progress::Completion> nextToDrain() override WIGWAG_REQUIRES(driver_);
  fault::BlockedCallers::Wait describeWait(const progress::Completion& call) const override;

  int rank() const { return health().roster().rank; }
  P2pRequestPtr post(P2pRequestPtr request, const StridedArray* array);

  void admitPosted() WIGWAG_REQUIRES(driver_);
  void admit(const P2pRequestPtr& request) WIGWAG_REQUIRES(driver_);
  void pollPeers() WIGWAG_REQUIRES(driver_);
  void sendToSelf(const P2pRequestPtr& send) WIGWAG_REQUIRES(driver_);
  void match(UnexpectedMessage message) WIGWAG_REQUIRES(driver_);
  void matchDeferred(UnexpectedMessage message) WIGWAG_REQUIRES(driver_);
  void deliver(UnexpectedMessage& message, const P2pRequestPtr& receive) WIGWAG_REQUIRES(driver_);
  // Null if `receive` is not among the posted ones.
  P2pRequestPtr unpost(const P2pRequest& receive) WIGWAG_REQUIRES(driver_);
  void withdrawReceive(const P2pRequest& receive) WIGWAG_REQUIRES(driver_);
  PeerEntry& entryOf(int peer) WIGWAG_REQUIRES(driver_);
  std::vector<P2pRequestPtr> admittedRequests() WIGWAG_REQUIRES(driver_);
  void end(const P2pRequestPtr& request, std::exception_ptr error = {},
           fault::ReportedFlag reported = {}) WIGWAG_REQUIRES(driver_);

  // tag_matcher_failures.cc
  void checkIfGone(int peer, PeerEntry& entry) WIGWAG_REQUIRES(driver_);
  void noteIfUnmatchable(const P2pRequestPtr& receive) WIGWAG_REQUIRES(driver_);
  void failUnmatchableReceives() WIGWAG_REQUIRES(driver_);
  void failAll() WIGWAG_REQUIRES(driver_);
  void checkStalls() WIGWAG_REQUIRES(driver_);
  void endForLackOf(const std::vector<int>& gone, const P2pRequestPtr& request)
      WIGWAG_REQUIRES(driver_);
  void endInGroupsError(const P2pRequestPtr& request) WIGWAG_REQUIRES(driver_);
  void endInOwnError(const P2pRequestPtr& request, const std::exception_ptr& error)
      WIGWAG_REQUIRES(driver_);

  communicator::Context& context_;
  const bool exactReceives_;
  const bool sharesMemory_;  // with the peers on this host
  const MessageReader::Settings readerSettings_;
  std::atomic<std::size_t> open_{0};  // requests that have not ended
  Mutex mutex_;                       // taken under driver_, never around it
  std::vector<P2pRequestPtr> posted_ WIGWAG_GUARDED_BY(mutex_);

  std::vector<P2pRequestPtr> admitting_ WIGWAG_GUARDED_BY(driver_);  // taken from posted_
  std::map<int, PeerEntry> peers_ WIGWAG_GUARDED_BY(driver_);
  PostedReceives receives_ WIGWAG_GUARDED_BY(driver_);
  UnexpectedMessages unexpected_ WIGWAG_GUARDED_BY(driver_);
  // Receives whose other sources are all gone. They fail unless this round still matches them.
  std::vector<P2pRequestPtr> unmatchable_ WIGWAG_GUARDED_BY(driver_);
  std::map<std::uint64_t, P2pRequestPtr> sendsToSelf_ WIGWAG_GUARDED_BY(driver_);  // not eager
  std::uint64_t messagesToSelf_ WIGWAG_GUARDED_BY(driver_) = 0;
  std::size_t creditInUseForSelf_ WIGWAG_GUARDED_BY(driver_) = 0;
  P2pEndpoint::Events events_ WIGWAG_GUARDED_BY(driver_);
  std::chrono::milliseconds checkedTimeout_ WIGWAG_GUARDED_BY(driver_){};  // the group's
  bool isArmed_ WIGWAG_GUARDED_BY(driver_) = false;
};

}  // namespace wigwag::detail::p2p
