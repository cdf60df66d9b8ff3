#pragma once

#include <algorithm>
#include <atomic>
#include <functional>
#include <thread>

#include "communicator/backoff.h"
#include "gloo_cuda/protocol/plan.h"

namespace wigwag::detail::gpu {

// The host's side of the words that it shares with kernels.
inline Word loadWord(const Word& word) { return std::atomic_ref(const_cast<Word&>(word)).load(); }
inline void storeWord(Word& word, Word value) { std::atomic_ref(word).store(value); }

// A GPU cannot wake a thread, so the thread looks again and again. Its naps grow with the wait:
// they add a sixteenth to it at most, and a long wait costs about 1% of a core.
template <class Condition>
void pollUntil(Condition isMet, const std::function<void()>& nowAndThen = {}) {
  using namespace std::chrono_literals;
  for (Backoff backoff(/*isCrowded=*/false); backoff.pause();) {
    if (isMet()) return;
  }
  const Clock::time_point began = Clock::now();
  for (Clock::time_point checked = began; !isMet();) {
    const Clock::time_point now = Clock::now();
    std::this_thread::sleep_for(std::clamp<Clock::duration>((now - began) / 16, 20us, 1ms));
    if (!nowAndThen || now - checked < 100ms) continue;
    checked = now;
    nowAndThen();
  }
}

}  // namespace wigwag::detail::gpu
