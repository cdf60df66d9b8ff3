#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/file_descriptor.h"
#include "transport/verbs/device.h"
#include "transport/verbs/ring_pool.h"

namespace wigwag::detail::verbs {

// A connection through one pair of ports.
struct Rail {
  // Throws Error.
  Rail(Device& device, const Route& route);

  Route route;
  std::unique_ptr<CompletionQueue> completions;
  std::unique_ptr<QueuePair> queue;
  RemoteMemory peersBlock;
  std::size_t writesInFlight = 0;
  std::uint64_t arrivals = 0;
};

// How the mesh tells a link, from another thread, that the peer is lost.
class Alarm {
 public:
  Alarm();

  void raise() noexcept;
  bool isRaised() const noexcept { return isRaised_.load(); }
  int descriptor() const noexcept { return event_.get(); }

 private:
  FileDescriptor event_;
  std::atomic<bool> isRaised_{false};
};

// Records in order, and notes at once, to and from one peer.
//
// A record is an RDMA write into the peer's ring, from the same place in a mirror of that ring, and
// its immediate value gives its kind and length. Record n goes on rail n modulo the number of
// rails. Every write also returns credit for the records that its sender has finished with, so a
// ring is never overrun and a receive is always waiting.
class Wire {
 public:
  enum class Kind : std::uint8_t {
    // Records. Those after kOffer have no bytes, and need no credit.
    kData,
    kOffer,
    kWithdrawal,
    kEnd,
    // Notes, which keep their order only among themselves.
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
    Bytes bytes;  // those that are not yet consumed
  };

  // The latest kAcceptance or kRefusal.
  struct Answer {
    bool accepts = false;
    std::uint32_t offer = 0;
    Bytes details;
  };

  // Counts the completions of other queue pairs on the rails.
  struct Tally {
    std::uint64_t tag = 0;
    std::size_t count = 0;
  };

  // Both sides use the front `sharedBytes` of their blocks.
  Wire(std::vector<Rail> rails, std::shared_ptr<RingPool> pool, std::span<std::byte> block,
       std::size_t sharedBytes, std::shared_ptr<const Alarm> alarm);

  std::span<Rail> rails() noexcept { return rails_; }
  const Alarm& alarm() const noexcept { return *alarm_; }

  // Takes in what has completed or arrived.
  void poll() noexcept;

  // Nothing more will arrive. Once this is so, `failure` says why.
  bool isBroken() const noexcept { return !failure_.empty(); }
  const std::string& failure() const noexcept { return failure_; }
  // Nothing more can be sent.
  bool isOver() const noexcept { return isBroken() || hasPeerEnded_; }
  // Also ends every write that is under way.
  void fail(const char* why) noexcept;

  // Sending.

  bool hasRoom() const noexcept { return room() > 0; }
  // Copies as much as there is room for, and returns how much. `flush` must follow.
  std::size_t append(Bytes bytes) noexcept;
  void flush() noexcept;
  // Sends as much as there is room for from where it lies, and returns how much.
  std::size_t sendInPlace(Bytes bytes, const Pin& pin) noexcept;
  bool isReadingInPlace() const noexcept { return inPlaceInFlight_ > 0; }
  // A record of at most kCell bytes. If it has any, there must be room.
  void sendRecord(Kind kind, Bytes bytes = {}) noexcept;
  void sendNote(Kind kind, std::uint32_t value = 0, Bytes details = {}) noexcept;

  // Whether the peer's device has all that was sent, and whether the peer has read it all.
  bool isDelivered() const noexcept;
  bool isAllRead() const noexcept { return credited_ == sent_; }

  // Receiving.

  // The record `ahead` places from the front, if it and all before it have arrived.
  const Record* record(std::size_t ahead = 0) const noexcept;
  // Drops bytes from the front record, and the record when none are left.
  void consume(std::size_t bytes) noexcept;

  const std::optional<Answer>& answer() const noexcept { return answer_; }
  std::uint32_t revocations() const noexcept { return revocations_; }

  // Starts a tally from zero, under a new tag. Completions with its earlier tags are ignored.
  Tally& restartTally(bool isOutgoing) noexcept;

 private:
  // Room for the records of a full window, and the few that need no credit.
  static constexpr std::size_t kSlots = 512;

  std::size_t room() const noexcept;
  Rail& nextRail() noexcept { return rails_[sent_ % rails_.size()]; }
  void postRecord(Kind kind, Bytes source, const Pin& pin, std::uint64_t tag) noexcept;
  void post(Rail& rail, Kind kind, std::uint32_t value, Bytes source, const Pin& pin,
            std::size_t offset, std::uint64_t tag) noexcept;
  void pollRail(Rail& rail) noexcept;
  void takeArrival(Rail& rail, std::uint32_t immediate) noexcept;
  void putInOrder() noexcept;
  void noteFailure(const char* why) noexcept;

  std::shared_ptr<RingPool> pool_;
  std::vector<Rail> rails_;  // after the memory that they write to
  std::shared_ptr<const Alarm> alarm_;
  // Each is a ring and then one cell for the details of an answer.
  std::span<std::byte> inbox_;
  std::span<std::byte> outbox_;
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
  std::array<Tally, 2> tallies_{};
  std::uint64_t lastTag_;
};

}  // namespace wigwag::detail::verbs
