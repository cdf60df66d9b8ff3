#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <optional>
#include <string>

#include "communicator/call/signature.h"

namespace wigwag::detail::call {

// A rank's latest collectives, numbered from 1. One thread at a time writes; any may read.
class CallHistory {
 public:
  static constexpr std::uint64_t kLength = 64;

  std::uint64_t enter(const Signature& signature) noexcept {
    const std::uint64_t sequence = entered_.load(std::memory_order_relaxed) + 1;
    Entry& entry = entries_[sequence % kLength];
    // A sequence lock. Release on the words: a reader in `find` that sees one then sees the 0.
    entry.sequence.store(0, std::memory_order_relaxed);
    const Signature::Words words = signature.words();
    for (std::size_t i = 0; i < words.size(); ++i) {
      entry.words[i].store(words[i], std::memory_order_release);
    }
    entry.sequence.store(sequence, std::memory_order_release);
    entered_.store(sequence, std::memory_order_release);
    return sequence;
  }

  void finish(std::uint64_t sequence) noexcept {
    finished_.store(sequence, std::memory_order_release);
  }

  std::uint64_t entered() const noexcept { return entered_.load(std::memory_order_acquire); }
  // The latest call that succeeded.
  std::uint64_t finished() const noexcept { return finished_.load(std::memory_order_acquire); }

  // Nothing if the call is still to come, or so old that it is forgotten.
  std::optional<Signature> find(std::uint64_t sequence) const noexcept {
    const Entry& entry = entries_[sequence % kLength];
    if (sequence == 0 || entry.sequence.load(std::memory_order_acquire) != sequence) return {};
    Signature::Words words{};
    for (std::size_t i = 0; i < words.size(); ++i) {
      words[i] = entry.words[i].load(std::memory_order_acquire);
    }
    if (entry.sequence.load(std::memory_order_relaxed) != sequence) return {};
    return std::bit_cast<Signature>(words);
  }

  // Users count from their own first call, which may follow some of a framework's set-up.
  void expectSetUpCall() noexcept { ++setUpCalls_; }
  std::uint64_t setUpCalls() const noexcept { return setUpCalls_; }
  // 0 for a call of the set-up.
  std::uint64_t numberOf(std::uint64_t sequence) const noexcept {
    return sequence - std::min(sequence, setUpCalls());
  }
  // "call #412", or "a call of the set-up"
  std::string nameOf(std::uint64_t sequence) const;

  // One call a line, oldest first.
  std::string describe() const;

 private:
  struct Entry {
    std::atomic<std::uint64_t> sequence{0};
    std::array<std::atomic<std::uint64_t>, std::tuple_size_v<Signature::Words>> words{};
  };

  std::array<Entry, kLength> entries_;
  std::atomic<std::uint64_t> entered_{0};
  std::atomic<std::uint64_t> finished_{0};
  std::atomic<std::uint64_t> setUpCalls_{0};
};

}  // namespace wigwag::detail::call
