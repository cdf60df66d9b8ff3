#pragma once

// The arithmetic of reductions on the host. A `Reducer` is that of one call. It picks its loops
// from a table in kernels/, which is compiled once for each instruction set, and runs them in the
// default floating-point mode (float_mode.h). It runs on the calling thread, and has no shared
// state.

#include <wigwag/reduction.h>
#include <wigwag/types.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#include "core/reduce/float_mode.h"
#include "core/reduce/kernels/table.h"

namespace wigwag::detail::reduce {

enum class InstructionSet : std::uint8_t { kPortable, kAvx2, kAvx512 };

// The widest set that this processor runs. All of them give the same bits.
InstructionSet bestInstructionSet() noexcept;

// Copies `middle` to `output` and `input` to `middle` in one pass, so that the cache misses of the
// two copies overlap. The three lie apart.
void shiftBytes(std::byte* output, std::byte* middle, const std::byte* input, std::size_t bytes,
                InstructionSet instructions = bestInstructionSet()) noexcept;

// The arithmetic of one call. Making one is a table look-up and allocates nothing. All of it, a
// custom reduction's function included, runs in the default floating-point mode, so that the bits
// do not depend on the thread.
class Reducer {
 public:
  Reducer() = default;

  // Throws ArgumentError, naming both, if `reduction` makes no sense for `type`. An average divides
  // by `contributions`, which for floats may be a fraction. The reduction's function, if it has
  // one, must outlive this object.
  Reducer(DataType type, std::size_t elementSize, const Reduction& reduction, double contributions,
          InstructionSet instructions = bestInstructionSet());

  // output = (sources[0] op sources[1]) op sources[2] ..., for one source or any number. Floats of
  // 8 and 16 bits accumulate in float32 and round once. `finishes` says that no contribution is
  // still to come, so an average divides now, before that rounding. Any alignment will do, and
  // `output` may be exactly any one of the sources. A built-in operation on two sources gives the
  // same bits in either order: every NaN comes out as the positive quiet one, and -0 is below +0.
  // A `secondOutput` gets the result too, and may also be one of the sources.
  void combine(void* output, std::span<const void* const> sources, std::size_t count, bool finishes,
               void* secondOutput = nullptr) const {
    const DefaultFloatMode mode;
    if (function_ != nullptr) [[unlikely]] {
      combineWithFunction(output, sources, count);
      if (secondOutput != nullptr) std::memcpy(secondOutput, output, count * elementSize_);
    } else {
      (finishes ? last_ : partial_)(output, secondOutput, sources.data(), sources.size(),
                                    count * elementSize_, lastScalar_);
    }
  }

  // Whether a rank's input must pass through `prepare` before it is combined: a premultiplied sum.
  bool needsPreparing() const noexcept { return op_ == ReduceOp::kPremultipliedSum; }

  // output = input times the factor, rounded to the type. `output` may be `input`.
  void prepare(void* output, const void* input, std::size_t count) const;

  // For a sum, average or product of narrow floats: the same arithmetic on their float32 values,
  // and the conversions, which the widened reducer has too. `narrow` takes only what that has
  // combined. The three together give the bits of `combine`.
  Reducer widened() const;
  void widen(void* output, const void* input, std::size_t count) const;
  void narrow(void* output, const void* input, std::size_t count) const;

  // Whether the arithmetic takes longer than moving the bytes does, as where it has to convert
  // them. The answer does not depend on the processor.
  bool isCostly() const noexcept { return isCostly_; }

  std::size_t elementSize() const noexcept { return elementSize_; }

 private:
  void combineWithFunction(void* output, std::span<const void* const> sources,
                           std::size_t count) const;

  kernels::Kernel partial_ = nullptr;
  kernels::Kernel last_ = nullptr;
  kernels::Kernel scale_ = nullptr;
  const kernels::TypeKernels* conversions_ = nullptr;
  double contributions_ = 1;
  double lastScalar_ = 1;
  double factor_ = 1;
  const Reduction::Function* function_ = nullptr;
  ReduceOp op_ = ReduceOp::kSum;
  bool isCostly_ = false;
  InstructionSet instructions_ = InstructionSet::kPortable;
  std::size_t elementSize_ = 1;
};

}  // namespace wigwag::detail::reduce
