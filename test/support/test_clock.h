#pragma once

#include <chrono>

namespace wigwag::test {

// Replaces the library's clock with one that runs in real time and that a test can also move on,
// so that it reaches a timeout without waiting for it. Call it before the ranks start. The clock
// is shared with the processes that are forked later.
void useTestClock();
// Ends that, and forgets the time that was skipped. No rank may be running.
void useRealClock();

// Every rank sees the jump at once. Heartbeats are timed by this clock too, so to pass a long time
// with live ranks, advance in steps shorter than the silence that they tolerate.
void advanceClock(std::chrono::nanoseconds time);

}  // namespace wigwag::test
