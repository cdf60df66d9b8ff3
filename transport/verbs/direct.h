#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "transport/verbs/connect_threads.h"
#include "transport/verbs/memory_registry.h"
#include "transport/verbs/rdma_ring.h"

// Large transfers with no copy.
//
// The sender pins its bytes and sends an offer, which takes their place among the records. If the
// receiver has pinned memory for them, it accepts, and the sender writes straight into that memory,
// an equal amount on each rail. If not, as when it reduces them, it refuses, and the sender writes
// from its bytes into the ring.
//
// Either side may need its memory back at any time, with no help from the other. A sender withdraws
// an offer, or waits for its writes, which need only the peer's device. A receiver can stop a write
// only by destroying the queue pair, so direct writes have queue pairs of their own, which are made
// again for the next offer. Each side connects its own in the background when it first needs them,
// and the offer waits for that. If either side fails to, the ring serves for the rest of the link.
namespace wigwag::detail::verbs {

// Below this, the round trip of an offer costs more than a copy.
inline constexpr std::size_t kLeastDirectBytes = std::size_t{128} << 10;

using Queues = std::vector<std::shared_ptr<QueuePair>>;

// Where the receiver wants the bytes of an offer, or the front of them.
struct Acceptance {
  std::uint64_t bytes = 0;
  std::uint64_t address = 0;
  std::array<QueueAddress, kMaxRails> queues{};
  std::array<std::uint32_t, kMaxRails> keys{};
};

class DirectSender {
 public:
  DirectSender(RdmaRing& ring, std::shared_ptr<MemoryRegistry> registry, ConnectThreads& threads)
      : ring_(ring), registry_(std::move(registry)), threads_(threads) {}

  // Offers the front of `bytes`, unless they cannot be pinned. The ring must have room.
  bool offer(transport::Bytes bytes) noexcept;

  // Whether the bytes are in use.
  bool isBusy() const noexcept { return state_ != State::kIdle; }
  // Acts on what the ring has taken in.
  void advance() noexcept;
  // Returns once the bytes are no longer in use. Those not sent by then never will be.
  void release() noexcept;

  // The bytes that were sent and that `takeSent` has not yet returned.
  bool hasSent() const noexcept { return sent_ > 0; }
  std::size_t takeSent(std::size_t limit) noexcept;

 private:
  enum class State : std::uint8_t { kIdle, kOffered, kAccepted, kWriting, kFillingRing };

  void takeAnswer(const RdmaRing::Answer& answer) noexcept;
  void write() noexcept;
  void useRingInstead() noexcept;
  void finish(bool isSent) noexcept;

  RdmaRing& ring_;
  std::shared_ptr<MemoryRegistry> registry_;
  ConnectThreads& threads_;
  State state_ = State::kIdle;
  Acceptance acceptance_;
  transport::Bytes bytes_;
  std::size_t posted_ = 0;
  std::size_t sent_ = 0;
  std::uint32_t offers_ = 0;
  std::uint32_t generation_ = 0;  // of the queue pairs: the revocations before they were made
  std::shared_ptr<const Pin> pin_;
  Queues queues_;                            // after the memory that they read
  std::unique_ptr<PendingConnect> connect_;  // of those, once it has begun
  bool canConnect_ = true;
  RdmaRing::CompletionCounter* writes_ = nullptr;
};

class DirectReceiver {
 public:
  DirectReceiver(RdmaRing& ring, std::shared_ptr<MemoryRegistry> registry, ConnectThreads& threads)
      : ring_(ring), registry_(std::move(registry)), threads_(threads) {}

  // Passes the offers and withdrawals at the front of the ring, as far as that needs no answer.
  void advance() noexcept;

  // Whether the front record is an offer that waits for `answer`.
  bool isAsked() const noexcept;
  // Accepts it into `target` if that can be done, and otherwise refuses. If it has to connect
  // first, it is asked again after that.
  void answer(std::span<std::byte> target) noexcept;

  // Bytes that come before the ring's records: in the target, or zeros if that was released.
  transport::Bytes arrived() const noexcept;
  void consume(std::size_t bytes) noexcept;

  // The target is not touched again.
  void release() noexcept;

 private:
  enum class State : std::uint8_t { kIdle, kAccepted, kRevoked };

  void connect(std::span<const QueueAddress> peers);
  bool accept(transport::Bytes bytes);
  void passOffer() noexcept;

  RdmaRing& ring_;
  std::shared_ptr<MemoryRegistry> registry_;
  ConnectThreads& threads_;
  State state_ = State::kIdle;
  transport::Bytes target_;
  transport::Bytes placed_;
  std::size_t zeros_ = 0;
  std::uint32_t offers_ = 0;
  std::uint32_t generation_ = 0;
  std::shared_ptr<const Pin> pin_;
  Queues queues_;                            // after the memory that they write
  std::unique_ptr<PendingConnect> connect_;  // of those, once it has begun
  RdmaRing::CompletionCounter* writes_ = nullptr;
};

}  // namespace wigwag::detail::verbs
