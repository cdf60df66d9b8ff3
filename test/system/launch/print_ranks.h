#pragma once

#include <wigwag/communicator.h>

#include <cstdio>
#include <span>
#include <string>
#include <vector>

namespace wigwag::test {

// Prints this rank's place and the `number` of every rank, as "[1 of 3: 10 11 12]".
inline void printRanks(Communicator& world, int number) {
  std::vector<int> numbers(world.size());
  numbers[world.rank()] = number;
  world.allreduce(std::span(numbers));
  std::string text;
  for (const int each : numbers) text += " " + std::to_string(each);
  std::printf("[%d of %d:%s]\n", world.rank(), world.size(), text.c_str());
}

}  // namespace wigwag::test
