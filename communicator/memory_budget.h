#pragma once

#include <cstddef>
#include <memory>

namespace wigwag::detail {

// Shares Options::memoryLimit among the groups of one rank. Thread-safe.
class MemoryBudget {
  struct Account;

 public:
  // The right to hold some bytes, returned on destruction. It may outlive the budget.
  class Grant {
   public:
    Grant() = default;
    Grant(Grant&& other) noexcept;
    Grant& operator=(Grant&& other) noexcept;
    ~Grant();

    std::size_t bytes() const noexcept { return bytes_; }

    // Returns the excess, once the ranks have agreed on the smallest of their grants.
    void shrinkTo(std::size_t bytes) noexcept;

   private:
    friend class MemoryBudget;
    std::shared_ptr<Account> account_;
    std::size_t bytes_ = 0;
  };

  explicit MemoryBudget(std::size_t limit);

  // Grants `preferred` while that is at most 1 / `share` of what is left, and then halves it, so
  // that later groups still get some. Throws ResourceError if not even `least` is left.
  Grant grant(std::size_t preferred, std::size_t least, std::size_t share);

  std::size_t granted() const;

 private:
  std::shared_ptr<Account> account_;
};

}  // namespace wigwag::detail
