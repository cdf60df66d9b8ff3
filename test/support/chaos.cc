#include "test/support/chaos.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdlib>
#include <string>
#include <vector>

#include "test/support/ranks.h"

namespace wigwag::test {
namespace {

unsigned numberIn(const char* variable, unsigned usual) {
  const char* text = std::getenv(variable);
  return text != nullptr ? static_cast<unsigned>(std::stoul(text)) : usual;
}

}  // namespace

void makeCheckedCall(Communicator& group, Random& random) {
  const int rank = group.rank();
  const int size = group.size();
  const auto count = static_cast<std::size_t>(draw(random, 1 << draw(random, 17)));
  const auto whole = count * static_cast<std::size_t>(size);
  const int root = draw(random, size);
  const auto partOf = [&](const std::vector<int>& all, int part) {
    const auto first = all.begin() + part * static_cast<std::ptrdiff_t>(count);
    return std::vector(first, first + static_cast<std::ptrdiff_t>(count));
  };
  const auto fromEach = [&](const std::function<std::vector<int>(int)>& part) {
    std::vector<int> all;
    for (int other = 0; other < size; ++other) std::ranges::copy(part(other), back_inserter(all));
    return all;
  };

  const int kind = draw(random, 8);
  std::vector<int> input = patternOf<int>(rank, kind == 4 || kind == 5 ? whole : count);
  std::vector<int> output(kind == 3 || kind == 5 ? whole : count);
  std::vector<int> expected;
  if (kind == 0) {
    group.allreduce(std::span(input), std::span(output));
    expected = sumOfPatterns<int>(size, count);
  } else if (kind == 1) {
    const Request first = group.allreduceAsync(std::span(input), std::span(output));
    const Request second = group.barrierAsync();
    first.wait();
    second.wait();
    expected = sumOfPatterns<int>(size, count);
  } else if (kind == 2) {
    group.broadcast(std::span(input), std::span(output), root);
    expected = patternOf<int>(root, count);
  } else if (kind == 3) {
    group.allgather(std::span(input), std::span(output));
    expected = fromEach([&](int other) { return patternOf<int>(other, count); });
  } else if (kind == 4) {
    group.reduceScatter(std::span(input), std::span(output));
    expected = partOf(sumOfPatterns<int>(size, whole), rank);
  } else if (kind == 5) {
    group.alltoall(std::span(input), std::span(output));
    expected = fromEach([&](int other) { return partOf(patternOf<int>(other, whole), rank); });
  } else if (kind == 6) {
    group.reduce(std::span(input), std::span(output), root);
    expected = rank == root ? sumOfPatterns<int>(size, count) : output;
  } else {
    const Request sending = group.sendAsync(std::span(input), (rank + root) % size);
    const int source = (rank + size - root) % size;
    group.receive(std::span(output), source);
    sending.wait();
    expected = patternOf<int>(source, count);
  }
  EXPECT_TRUE(output == expected) << "a wrong result from call kind " << kind << " of " << count;
}

unsigned quickOrFull(unsigned quick, unsigned full) {
  return numberIn("WIGWAG_TEST_ALL", 0) != 0 ? full : quick;
}

void runChaosRounds(unsigned usualRounds, const std::function<void(unsigned)>& round) {
  const unsigned first = numberIn("CHAOS_SEED", 1);
  const unsigned rounds = numberIn("CHAOS_ROUNDS", usualRounds);
  for (unsigned seed = first; seed < first + rounds && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE("CHAOS_SEED=" + std::to_string(seed));
    round(seed);
  }
}

}  // namespace wigwag::test
