// One rank of a launched job. It joins twice, as a program that starts over would, and then prints
// what every rank contributed.

#include <wigwag/wigwag.h>

#include <cstdio>

#include "test/system/launch/print_ranks.h"

int main() {
  try {
    wigwag::Communicator::fromEnvironment().barrier();
    auto world = wigwag::Communicator::fromEnvironment();
    wigwag::test::printRanks(world, world.rank());
    return 0;
  } catch (const wigwag::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
