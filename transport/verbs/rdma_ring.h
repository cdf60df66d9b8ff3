#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/clock.h"
#include "core/os/file_descriptor.h"
#include "transport/verbs/device.h"
#include "transport/verbs/ring_pool.h"

namespace wigwag::detail::verbs {

// A connection through one pair of ports.
struct Rail {
  // Throws Error.
  Rail(RdmaDevice& device, const PortPair& ports);

  // What the device's events have shown to be wrong with it, or null.
  const char* fault() const noexcept;

  RdmaDevice* device;  // kept alive by `completions`
  PortPair ports;
  std::shared_ptr<CompletionQueue> completions;
  std::shared_ptr<QueuePair> queue;
  RemoteMemory peersBlock;
  std::size_t writesInFlight = 0;
  std::size_t writesToFlush = 0;  // the oldest of those in flight
  std::uint64_t arrivals = 0;
  Clock::duration silentFor{};  // counted in heartbeats
  std::string name;             // of its ports, and not of their addresses, which may change
};

// How other threads wake a link: the mesh's when the peer is lost, and one that has connected its
// queue pairs. The descriptor stays readable until `clear`.
class LinkEvent {
 public:
  LinkEvent();

  void raise() noexcept;
  void clear() noexcept;
  int descriptor() const noexcept { return event_.get(); }

  void notePeerLost() noexcept;
  bool isPeerLost() const noexcept { return isPeerLost_.load(); }

 private:
  os::FileDescriptor event_;
  std::atomic<bool> isPeerLost_{false};
};

// Carries two kinds of thing to and from one peer: records, which are read in order, and signals,
// which take effect as soon as they arrive.
//
// A record is an RDMA write into the peer's ring, from the same place in a mirror of that ring, and
// its immediate value gives its kind and length. Record n goes on rail n modulo the number of
// rails. Every write also returns credit for the records that its sender has finished with, so a
// ring is never overrun and a receive is always waiting.
class RdmaRing {
 public:
  enum class Kind : std::uint8_t {
    // Records. Those after kOffer have no bytes, and need no credit. Nor does the empty kData that
    // ends a direct write.
    kData,
    kOffer,
    kWithdrawal,
    kEnd,
    // Signals, which keep their order only among themselves.
    kCredit,
    kAcceptance,
    kRefusal,
    kRevocation,
  };

  // Records begin at multiples of this, so one that is no longer is never cut in two.
  static constexpr std::size_t kCell = 128;
  static constexpr std::uint32_t kValueMask = (1U << 19) - 1;

  struct Record {
    Kind kind = Kind::kData;
    transport::Bytes bytes;  // those that are not yet consumed
  };

  // The latest kAcceptance or kRefusal.
  struct Answer {
    bool accepts = false;
    std::uint32_t offer = 0;
    transport::Bytes details;
  };

  // Counts the completions of other queue pairs on the rails.
  struct CompletionCounter {
    std::uint64_t tag = 0;
    std::size_t count = 0;
  };

  // Both sides use the front `sharedBytes` of their blocks.
  RdmaRing(std::vector<Rail> rails, std::unique_ptr<RingBlock> block, std::size_t sharedBytes,
           std::shared_ptr<LinkEvent> event);

  std::span<Rail> rails() noexcept { return rails_; }
  DeviceSet devices() const noexcept;
  const std::shared_ptr<LinkEvent>& event() const noexcept { return event_; }

  // Takes in what has completed or arrived.
  void poll() noexcept;

  // Call it with each heartbeat. It returns a rail that has completed none of its writes for
  // timing::kPathTimeout, though the device itself would go on trying. Direct writes do not pass
  // through here, so while there may be some, it `probes` each rail with a write of its own.
  const Rail* findSilentRail(bool probes) noexcept;

  // Nothing more will arrive. Once this is so, `failure` says why.
  bool isBroken() const noexcept { return !failure_.empty(); }
  const std::string& failure() const noexcept { return failure_; }
  // Nothing more can be sent.
  bool isOver() const noexcept { return isBroken() || hasPeerEnded_; }
  // Also ends every write that is under way.
  void fail(const char* why) noexcept;
  // Polls until `isDrained`, which must need only the peer's device. Fails if that takes too long.
  void drain(const std::function<bool()>& isDrained) noexcept;

  // Sending.

  bool hasRoom() const noexcept { return room() > 0; }
  // Copies as much as there is room for, and returns how much. `flush` must follow.
  std::size_t append(transport::Bytes bytes) noexcept;
  void flush() noexcept;
  // Sends as much as there is room for from where it lies, and returns how much.
  std::size_t sendInPlace(transport::Bytes bytes, const Pin& pin) noexcept;
  bool isReadingInPlace() const noexcept { return inPlaceInFlight_ > 0; }
  // A record of at most kCell bytes. If it has any, there must be room.
  void sendRecord(Kind kind, transport::Bytes bytes = {}) noexcept;
  void sendSignal(Kind kind, std::uint32_t value = 0, transport::Bytes details = {}) noexcept;

  // Whether the peer's device has all that was sent, and whether the peer has read it all.
  bool isDelivered() const noexcept;
  bool isAllRead() const noexcept { return credited_ == sent_; }

  // The same as isDelivered, for only what was sent before the latest beginFlush.
  void beginFlush() noexcept;
  bool isFlushed() const noexcept;

  // Receiving.

  // The record `ahead` places from the front, if it and all before it have arrived.
  const Record* record(std::size_t ahead = 0) const noexcept;
  // Drops bytes from the front record, and the record when none are left.
  void consume(std::size_t bytes) noexcept;

  const std::optional<Answer>& answer() const noexcept { return answer_; }
  std::uint32_t revocations() const noexcept { return revocations_; }

  // Starts a counter from zero, under a new tag. Completions with its earlier tags are ignored.
  CompletionCounter& restartCounter(bool isOutgoing) noexcept;

 private:
  // Room for the records that credit allows, and the few that need no credit.
  static constexpr std::size_t kSlots = 512;

  std::size_t room() const noexcept;
  Rail& nextRail() noexcept { return rails_[sent_ % rails_.size()]; }
  void postRecord(Kind kind, transport::Bytes source, const Pin& pin, std::uint64_t tag) noexcept;
  void post(Rail& rail, Kind kind, std::uint32_t value, transport::Bytes source, const Pin& pin,
            std::size_t offset, std::uint64_t tag) noexcept;
  void pollRail(Rail& rail) noexcept;
  void takeArrival(Rail& rail, std::uint32_t immediate) noexcept;
  void putInOrder() noexcept;
  void noteFailure(const char* why) noexcept;
  const char* causeOfFailure() noexcept;

  std::unique_ptr<RingBlock> block_;
  std::vector<Rail> rails_;  // after the memory that they write to
  std::shared_ptr<LinkEvent> event_;
  // Each is a ring and then one cell for the details of an answer.
  std::span<std::byte> receiveRing_;
  std::span<std::byte> sendRing_;
  std::size_t ringBytes_;
  std::size_t longestRecord_;
  std::string failure_;
  const char* pendingFailure_ = nullptr;
  bool hasPeerEnded_ = false;

  // Counts of records, and positions in the ring, only grow.
  std::uint64_t sent_ = 0;
  std::uint64_t credited_ = 0;
  std::array<std::uint64_t, kSlots> starts_{};  // where each record begins, and the next will
  std::size_t appended_ = 0;
  std::size_t inPlaceInFlight_ = 0;

  struct Slot {
    bool isFilled = false;
    std::uint32_t length = 0;
    Record record;
  };
  std::array<Slot, kSlots> slots_{};
  std::uint64_t consumed_ = 0;
  std::uint64_t ordered_ = 0;
  std::uint64_t orderedBytes_ = 0;
  std::uint32_t owedRecords_ = 0;
  std::size_t owedBytes_ = 0;

  std::optional<Answer> answer_;
  std::uint32_t revocations_ = 0;
  std::array<CompletionCounter, 2> counters_{};
  std::uint64_t lastTag_;
};

}  // namespace wigwag::detail::verbs
