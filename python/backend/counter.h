#pragma once

#include <atomic>
#include <memory>
#include <utility>

namespace wigwag::python {

// Counts things that have not ended, each of which holds a token. Copies share the count.
class Counter {
 public:
  class Token {
   public:
    Token() = default;
    Token(const Token& other) noexcept : Token(other.count_) {}
    Token(Token&&) noexcept = default;

    Token& operator=(Token other) noexcept {
      std::swap(count_, other.count_);
      return *this;
    }

    ~Token() {
      if (count_) --*count_;
    }

   private:
    friend class Counter;

    explicit Token(std::shared_ptr<std::atomic<int>> count) noexcept : count_(std::move(count)) {
      if (count_) ++*count_;
    }

    std::shared_ptr<std::atomic<int>> count_;
  };

  Token take() const noexcept { return Token(count_); }
  bool isZero() const noexcept { return *count_ == 0; }

 private:
  std::shared_ptr<std::atomic<int>> count_ = std::make_shared<std::atomic<int>>(0);
};

}  // namespace wigwag::python
