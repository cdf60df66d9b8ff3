#pragma once

#include <wigwag/reduction.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "communicator/call/address.h"
#include "core/data_path.h"
#include "core/reduce/reducer.h"
#include "transport/link.h"

namespace wigwag::detail::mux {

// Precedes every transfer. A receive takes the next one only if it expects exactly this.
struct TransferHeader {
  static constexpr int kSequenceBits = 16;

  std::uint64_t stamp = 0;
  std::uint64_t bytes : 64 - kSequenceBits = 0;
  std::uint64_t sequence : kSequenceBits = 0;  // the low bits of the call's number

  friend bool operator==(const TransferHeader&, const TransferHeader&) = default;
};

// Bytes to send or to receive. It must stay where it is until its lane has finished it.
struct Transfer {
  TransferHeader header;
  call::ConstAddress source;  // what is sent, or what an arrival is reduced with
  call::Address target;
  const reduce::Reducer* reducer = nullptr;  // null for a plain receive
  bool finishes = false;

  std::size_t moved = 0;  // of the header and the bytes
  Transfer* next = nullptr;

  std::size_t total() const { return sizeof header + header.bytes; }
};

// First in, first out, with no allocation.
class TransferQueue {
 public:
  Transfer* front() const { return front_; }
  std::size_t size() const { return size_; }

  void push(Transfer& transfer) {
    transfer.moved = 0;
    transfer.next = nullptr;
    (size_++ == 0 ? front_ : back_->next) = &transfer;
    back_ = &transfer;
  }

  void pop() {
    front_ = front_->next;
    --size_;
  }

 private:
  Transfer* front_ = nullptr;
  Transfer* back_ = nullptr;
  std::size_t size_ = 0;
};

// The sending half of an ordered stream of transfers.
class OutStream {
 public:
  void post(Transfer& transfer);
  std::size_t pending() const { return queue_.size(); }
  std::uint64_t finished() const { return finished_; }
  std::uint64_t moved() const { return sent_; }

  void addCredit(std::size_t bytes) { limit_ += bytes; }
  std::size_t credit() const { return limit_ - sent_; }

  // Appends the next bytes to `buffers`, at most `limit` of them, and returns how many. They
  // stay where they are until they are marked as sent.
  std::size_t gather(std::vector<transport::Bytes>& buffers, std::size_t limit);
  void markSent(std::size_t bytes);

  // Frees the buffers that are not in use.
  void trim() noexcept;

 private:
  transport::Bytes packNext(const Transfer& transfer, std::size_t offset);

  TransferQueue queue_;
  std::vector<std::byte> packed_;  // bytes of the front transfer, if that is strided,
  std::size_t packedEnd_ = 0;      // that end here in its payload
  std::uint64_t sent_ = 0;
  std::uint64_t finished_ = 0;  // transfers
  std::uint64_t limit_ = kLaneCreditBytes;
};

// The receiving half. It places, or reduces, bytes as they come, and keeps those that come early.
class InStream {
 public:
  void post(Transfer& transfer);
  std::size_t pending() const { return queue_.size(); }
  std::uint64_t moved() const { return delivered_; }
  // Whether a pending receive has a reducer.
  bool isReducing() const;

  // The credit that the peer has not been told of.
  std::uint64_t owed() const { return owed_; }
  void markAnnounced(std::uint64_t bytes) { owed_ -= bytes; }

  void accept(transport::Bytes bytes);

  // Where the next bytes belong, if they can go there as they are. Follow with `markPlaced`.
  std::span<std::byte> directTarget() const;
  void markPlaced(std::size_t bytes);

  // How many bytes the front receive could take now.
  std::size_t wanted() const;

  // Frees the buffers that are not in use.
  void trim() noexcept;

  // After either of these the stream drops all that comes, and its receives never finish.
  const std::optional<TransferHeader>& unexpected() const { return unexpected_; }
  const std::exception_ptr& error() const { return error_; }

 private:
  struct ReduceState {
    std::array<std::byte, Reduction::kMaxElementSize> partial{};  // an element that was cut in two
    call::Combiner combiner;
  };

  std::size_t deliver(transport::Bytes bytes) noexcept;
  void reduce(Transfer& transfer, transport::Bytes bytes);

  TransferQueue queue_;
  std::uint64_t delivered_ = 0;
  std::uint64_t owed_ = 0;
  std::vector<std::byte> early_;
  std::size_t earlyTaken_ = 0;
  std::array<std::byte, sizeof(TransferHeader)> header_{};  // the link may cut it in two
  std::unique_ptr<ReduceState> reduceState_;  // made by the first receive that reduces
  std::optional<TransferHeader> unexpected_;
  std::exception_ptr error_;
};

}  // namespace wigwag::detail::mux
