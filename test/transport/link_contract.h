#pragma once

// What every kind of link promises. To hold a kind to it, compile link_contract.cc into the test:
//
//   INSTANTIATE_TEST_SUITE_P(, Links, testing::Values(throughMesh(kShm)), nameOfKind);

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "test/transport/test_mesh.h"
#include "transport/link.h"

namespace wigwag::detail::transport {

// Each end keeps alive whatever it needs, and nothing of the other's.
struct LinkPair {
  std::shared_ptr<Link> a;
  std::shared_ptr<Link> b;
};

struct LinkKind {
  std::string name;
  std::function<LinkPair()> make;
};

LinkKind throughMesh(const Placement& placement);

inline std::string nameOfKind(const testing::TestParamInfo<LinkKind>& info) {
  return info.param.name;
}

class Links : public testing::TestWithParam<LinkKind> {
 protected:
  LinkPair pair_ = GetParam().make();
  Link& a_ = *pair_.a;
  Link& b_ = *pair_.b;
};

// The two ends of a TCP connection on loopback.
std::pair<os::FileDescriptor, os::FileDescriptor> connectedSockets();

using Data = std::vector<std::byte>;

Data patternOf(std::uint64_t seed, std::size_t bytes);
// Unlike EXPECT_EQ, it is quick and prints nothing.
bool same(const Data& left, const Data& right);

// These block, and throw if a wake-up is lost.
void sendAll(Link& link, Bytes bytes);
Data receiveAll(Link& link, std::size_t bytes);
// Sends `out` and receives as much, in buffers of every size and by both ways of receiving.
Data exchange(Link& link, const Data& out, unsigned seed);

}  // namespace wigwag::detail::transport
