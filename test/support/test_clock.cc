#include "test/support/test_clock.h"

#include <sys/mman.h>

#include <atomic>
#include <cstdint>
#include <new>
#include <system_error>

#include "core/clock.h"

namespace wigwag::test {
namespace {

std::atomic<std::int64_t>& skippedNanoseconds() {
  static auto* const skipped = [] {
    void* const page = mmap(nullptr, sizeof(std::int64_t), PROT_READ | PROT_WRITE,
                            MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
    return new (page) std::atomic<std::int64_t>(0);
  }();
  return *skipped;
}

}  // namespace

void useTestClock() {
  skippedNanoseconds();
  detail::Clock::replace([]() noexcept -> detail::Clock::duration {
    return std::chrono::steady_clock::now().time_since_epoch() +
           std::chrono::nanoseconds(skippedNanoseconds());
  });
}

void useRealClock() {
  detail::Clock::replace(nullptr);
  skippedNanoseconds() = 0;
}

void advanceClock(std::chrono::nanoseconds time) { skippedNanoseconds() += time.count(); }

}  // namespace wigwag::test
