#pragma once

#include <wigwag/wigwag.h>

#include <functional>
#include <random>

namespace wigwag::test {

using Random = std::mt19937;

// From 0 to before `bound`.
inline int draw(Random& random, int bound) {
  return std::uniform_int_distribution(0, bound - 1)(random);
}

// A random collective or message, whose result is checked. The same draws on every rank give the
// same call.
void makeCheckedCall(Communicator& group, Random& random);

// For a search or a simulation that is slow by nature: `full` under `scripts/test --all`, which
// sets WIGWAG_TEST_ALL.
unsigned quickOrFull(unsigned quick, unsigned full);

// Stops at the first failure. CHAOS_ROUNDS sets another number of rounds, and CHAOS_SEED the first
// round's seed.
void runChaosRounds(unsigned usualRounds, const std::function<void(unsigned seed)>& round);

}  // namespace wigwag::test
