#pragma once

// What ranks are promised when their connections break. To hold a transport to it, compile
// healing_contract.cc and faulty_provider.cc into the test:
//
//   INSTANTIATE_TEST_SUITE_P(, Healing, testing::Values(HealingKind{"Tcp", {}}),
//   nameOfHealingKind);

#include <gtest/gtest.h>

#include <array>
#include <functional>
#include <string>

#include "test/transport/faulty_provider.h"
#include "transport/mesh/mesh.h"

namespace wigwag::test {

struct HealingKind {
  std::string name;
  std::function<void(Options&, int rank)> configure;  // may be empty
};

inline std::string nameOfHealingKind(const testing::TestParamInfo<HealingKind>& info) {
  return info.param.name;
}

// Each rank is on a host of its own.
class Healing : public testing::TestWithParam<HealingKind> {
 protected:
  Healing() { options_.log = LogLevel::kOff; }

  void run(std::span<LinkFaults> faults, const std::function<void(Communicator&)>& body) const;

  Options options_ = testOptions();
  std::array<LinkFaults, 2> faults_;
};

detail::mesh::FaultCounts faultCountsOf(Communicator& world, int other);

}  // namespace wigwag::test
