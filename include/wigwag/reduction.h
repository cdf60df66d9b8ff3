#pragma once

#include <wigwag/export.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>

namespace wigwag {

/// How the ranks' elements are combined.
enum class ReduceOp : std::uint8_t {
  kSum,      ///< integers wrap; for bool, a logical or
  kAverage,  ///< the sum divided by the number of ranks; integers round towards zero
  kProduct,
  kMin,  ///< NaN if any rank holds NaN
  kMax,  ///< NaN if any rank holds NaN
  kBitAnd,
  kBitOr,
  kBitXor,
  kPremultipliedSum,  ///< made by `Reduction::premultipliedSum`
  kCustom,            ///< made by `Reduction::custom`
};

/// The name that messages use, such as "sum".
WIGWAG_API std::string_view nameOf(ReduceOp op) noexcept;

/// A `ReduceOp`, with the factor or the function that the last two need.
class Reduction {
 public:
  /// Folds `count` elements of `next` into `accumulator`. Both are aligned for their type.
  using Function = std::function<void(void* accumulator, const void* next, std::size_t count)>;

  /// The largest element that a custom reduction takes, in bytes.
  static constexpr std::size_t kMaxElementSize = 256;

  Reduction(ReduceOp op = ReduceOp::kSum) noexcept : op_(op) {}

  /// Each rank multiplies its elements by its own `factor`, rounding to their type, before the sum.
  static Reduction premultipliedSum(double factor) noexcept {
    Reduction reduction(ReduceOp::kPremultipliedSum);
    reduction.factor_ = factor;
    return reduction;
  }

  /// A reduction of your own. It must be associative, and commutative too unless
  /// `Options::reproducible` fixes the order. It may run on the library's thread. On any thread it
  /// runs in the default floating-point mode: round to nearest, with subnormal numbers and no
  /// traps.
  static Reduction custom(Function function) {
    Reduction reduction(ReduceOp::kCustom);
    reduction.function_ = std::make_shared<const Function>(std::move(function));
    return reduction;
  }

  /// The same, from a function `T combine(const T&, const T&)`.
  template <class T, class Combine>
  static Reduction custom(Combine combine) {
    Reduction reduction = custom([combine](void* accumulator, const void* next, std::size_t count) {
      for (std::size_t i = 0; i < count; ++i) {
        T& result = static_cast<T*>(accumulator)[i];
        result = combine(result, static_cast<const T*>(next)[i]);
      }
    });
    reduction.elementSize_ = sizeof(T);
    return reduction;
  }

  ReduceOp op() const noexcept { return op_; }
  double factor() const noexcept { return factor_; }
  /// Null unless the reduction is custom.
  const Function* function() const noexcept { return function_.get(); }
  /// The only element size that the reduction accepts, or 0 for any.
  std::size_t elementSize() const noexcept { return elementSize_; }

 private:
  ReduceOp op_;
  double factor_ = 1;
  std::size_t elementSize_ = 0;
  std::shared_ptr<const Function> function_;
};

}  // namespace wigwag
