#pragma once

#include <array>
#include <cfenv>
#include <cstdint>
#include <ostream>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace wigwag::test {

// The bits of the control register that make subnormal results and operands zero.
#if defined(__x86_64__)
inline constexpr std::uint64_t kFlushToZero = 0x8000;
inline constexpr std::uint64_t kDenormalsAreZero = 0x40;
inline std::uint64_t floatControl() { return _mm_getcsr() & 0xffc0; }
inline void setFloatControl(std::uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
inline constexpr std::uint64_t kFlushToZero = 1 << 24;
inline constexpr std::uint64_t kDenormalsAreZero = kFlushToZero;
inline std::uint64_t floatControl() {
  std::uint64_t bits = 0;
  asm volatile("mrs %0, fpcr" : "=r"(bits));
  return bits;
}
inline void setFloatControl(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
inline constexpr std::uint64_t kFlushToZero = 0;
inline constexpr std::uint64_t kDenormalsAreZero = 0;
inline std::uint64_t floatControl() { return 0; }
inline void setFloatControl(std::uint64_t /*bits*/) {}
#endif

struct FloatMode {
  const char* name;
  std::uint64_t control = 0;
  int rounding = FE_TONEAREST;
  int traps = 0;
};

inline std::ostream& operator<<(std::ostream& out, const FloatMode& mode) {
  return out << mode.name;
}

inline constexpr std::array kUnusualFloatModes = {
    FloatMode{"flush-to-zero", kFlushToZero},
    FloatMode{"denormals-are-zero", kDenormalsAreZero},
    FloatMode{"round up", 0, FE_UPWARD},
    FloatMode{"round down", 0, FE_DOWNWARD},
    FloatMode{"round towards zero and flush", kFlushToZero | kDenormalsAreZero, FE_TOWARDZERO},
    FloatMode{"traps", 0, FE_TONEAREST, FE_INVALID | FE_OVERFLOW | FE_UNDERFLOW}};

// Runs `body` with this thread in `mode`. False if the thread was in another mode afterwards.
template <class Body>
[[nodiscard]] bool keepsFloatMode(const FloatMode& mode, const Body& body) {
  struct Restorer {
    Restorer() { std::fegetenv(&environment); }
    ~Restorer() { std::fesetenv(&environment); }
    std::fenv_t environment{};
  } const restorer;
  std::feclearexcept(FE_ALL_EXCEPT);
  std::fesetround(mode.rounding);
  feenableexcept(mode.traps);
  setFloatControl(floatControl() | mode.control);
  const std::uint64_t control = floatControl();
  const int traps = fegetexcept();
  body();
  return floatControl() == control && std::fegetround() == mode.rounding && fegetexcept() == traps;
}

}  // namespace wigwag::test
