#pragma once

#include <cfenv>
#include <cstdint>

namespace wigwag::detail::reduce {

// A thread's floating-point mode says how results are rounded, whether subnormal numbers count as
// zero, and which exceptions trap. The default is IEEE 754's: round to nearest, keep subnormal
// numbers, and trap on nothing. The flags that record past exceptions are no part of the mode.
//
// The classes here give the calling thread the default mode for as long as they live, and then put
// its own back. In a thread that has the default, they cost one read of a register.
//
// The compiler orders only accesses to memory against a change of mode. So the arithmetic must be
// behind a call that is not inlined, or go from memory to memory.
template <class Register>
class ScopedDefaultMode {
 public:
  ScopedDefaultMode() noexcept : saved_(Register::read()) {
    if (differs()) [[unlikely]] {
      Register::write((saved_ & ~Register::kModeBits) | Register::kDefault);
    }
  }
  ScopedDefaultMode(const ScopedDefaultMode&) = delete;
  ScopedDefaultMode& operator=(const ScopedDefaultMode&) = delete;

  ~ScopedDefaultMode() {
    if (differs()) [[unlikely]] {
      Register::write(saved_);
    }
  }

 private:
  bool differs() const noexcept { return (saved_ & Register::kModeBits) != Register::kDefault; }

  const std::uint64_t saved_;
};

#if defined(__x86_64__)

// MXCSR.
struct FloatControlRegister {
  static constexpr std::uint64_t kModeBits = 0xffc0;  // FTZ, rounding, exception masks and DAZ
  static constexpr std::uint64_t kDefault = 0x1f80;

  static std::uint64_t read() noexcept {
    std::uint32_t bits = 0;
    asm volatile("stmxcsr %0" : "=m"(bits));
    return bits;
  }
  static void write(std::uint64_t value) noexcept {
    const auto bits = static_cast<std::uint32_t>(value);
    asm volatile("ldmxcsr %0" : : "m"(bits) : "memory");
  }
};

// The x87 control word, which governs `long double`.
struct LongDoubleControlRegister {
  static constexpr std::uint64_t kModeBits = 0x0f3f;  // rounding, precision and exception masks
  static constexpr std::uint64_t kDefault = 0x033f;

  static std::uint64_t read() noexcept {
    std::uint16_t bits = 0;
    asm volatile("fnstcw %0" : "=m"(bits));
    return bits;
  }
  static void write(std::uint64_t value) noexcept {
    const auto bits = static_cast<std::uint16_t>(value);
    // The flag of an exception that is about to be unmasked would trap at the next x87 instruction.
    if ((bits & 0x3f) != 0x3f) asm volatile("fnclex");
    asm volatile("fldcw %0" : : "m"(bits) : "memory");
  }
};

#elif defined(__aarch64__)

// FPCR. It holds no flags, and Linux starts a process with all of it clear.
struct FloatControlRegister {
  static constexpr std::uint64_t kModeBits = ~std::uint64_t{0};
  static constexpr std::uint64_t kDefault = 0;

  static std::uint64_t read() noexcept {
    std::uint64_t bits = 0;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void write(std::uint64_t bits) noexcept {
    asm volatile("msr fpcr, %0" : : "r"(bits) : "memory");
  }
};
using LongDoubleControlRegister = FloatControlRegister;

#else

// Standard C++ reaches only the direction of rounding.
struct FloatControlRegister {
  static constexpr std::uint64_t kModeBits = ~std::uint64_t{0};
  static constexpr std::uint64_t kDefault = FE_TONEAREST;

  static std::uint64_t read() noexcept { return std::fegetround(); }
  static void write(std::uint64_t bits) noexcept { std::fesetround(static_cast<int>(bits)); }
};
using LongDoubleControlRegister = FloatControlRegister;

#endif

using DefaultFloatMode = ScopedDefaultMode<FloatControlRegister>;
// Needed as well around a user's code. The library itself has no `long double`.
using DefaultLongDoubleMode = ScopedDefaultMode<LongDoubleControlRegister>;

}  // namespace wigwag::detail::reduce
