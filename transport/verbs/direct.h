#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "transport/verbs/pins.h"
#include "transport/verbs/wire.h"

// Large transfers with no copy.
//
// The sender pins its bytes and sends an offer, which takes their place among the records. If the
// receiver has pinned memory for them, it accepts, and the sender writes straight into that memory,
// a share on each rail. If not, as when it reduces them, it refuses, and the sender writes from its
// bytes into the ring.
//
// Either side may need its memory back at any time, with no help from the other. A sender withdraws
// an offer, or waits for its writes, which need only the peer's device. A receiver can stop a write
// only by destroying the queue pair, so direct writes have queue pairs of their own, which are made
// again for the next offer.
namespace wigwag::detail::verbs {

// Below this, the round trip of an offer costs more than a copy.
inline constexpr std::size_t kLeastDirectBytes = std::size_t{128} << 10;

using Queues = std::vector<std::unique_ptr<QueuePair>>;

class DirectSender {
 public:
  DirectSender(Wire& wire, std::shared_ptr<Pins> pins) : wire_(wire), pins_(std::move(pins)) {}

  // Offers the front of `bytes`, unless they cannot be pinned. The wire must have room.
  bool offer(Bytes bytes) noexcept;

  // Whether the bytes are in use.
  bool isBusy() const noexcept { return state_ != State::kIdle; }
  // Acts on what the wire has taken in.
  void advance() noexcept;
  // Returns once the bytes are no longer in use. Those not sent by then never will be.
  void release() noexcept;

  // The bytes that were sent and that `takeSent` has not yet returned.
  bool hasSent() const noexcept { return sent_ > 0; }
  std::size_t takeSent(std::size_t limit) noexcept;

 private:
  enum class State : std::uint8_t { kIdle, kOffered, kWriting, kFillingRing };

  void takeAnswer(const Wire::Answer& answer) noexcept;
  void finish(bool isSent) noexcept;

  Wire& wire_;
  std::shared_ptr<Pins> pins_;
  State state_ = State::kIdle;
  Bytes bytes_;
  std::size_t posted_ = 0;
  std::size_t sent_ = 0;
  std::uint32_t offers_ = 0;
  std::uint32_t generation_ = 0;  // of the queue pairs: the revocations before they were made
  std::shared_ptr<const Pin> pin_;
  Queues queues_;  // after the memory that they read
  bool isConnected_ = false;
  Wire::Tally* writes_ = nullptr;
};

class DirectReceiver {
 public:
  DirectReceiver(Wire& wire, std::shared_ptr<Pins> pins) : wire_(wire), pins_(std::move(pins)) {}

  // Passes the offers and withdrawals at the front of the wire, as far as that needs no answer.
  void advance() noexcept;

  // Whether the front record is an offer that waits for `answer`.
  bool isAsked() const noexcept;
  // Accepts it into `target` if that can be done, and otherwise refuses.
  void answer(std::span<std::byte> target) noexcept;

  // Bytes that come before the wire's records: in the target, or zeros if that was released.
  Bytes arrived() const noexcept;
  void consume(std::size_t bytes) noexcept;

  // The target is not touched again.
  void release() noexcept;

 private:
  enum class State : std::uint8_t { kIdle, kAccepted, kRevoked };

  bool accept(std::span<std::byte> target);
  void passOffer() noexcept;

  Wire& wire_;
  std::shared_ptr<Pins> pins_;
  State state_ = State::kIdle;
  Bytes target_;
  Bytes placed_;
  std::size_t zeros_ = 0;
  std::uint32_t offers_ = 0;
  std::uint32_t generation_ = 0;
  std::shared_ptr<const Pin> pin_;
  Queues queues_;  // after the memory that they write
  Wire::Tally* writes_ = nullptr;
};

}  // namespace wigwag::detail::verbs
