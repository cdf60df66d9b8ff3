#include <gtest/gtest.h>

#include "test/transport/link_contract.h"
#include "transport/shm/doorbell.h"

namespace wigwag::detail {
namespace {

INSTANTIATE_TEST_SUITE_P(, Links,
                         testing::Values(throughMesh(kShm), throughMesh(kForcedTcp),
                                         throughMesh(kTwoHosts)),
                         nameOfKind);

bool isRinging(const Doorbell& bell) {
  pollfd wanted{bell.descriptor(), POLLIN, 0};
  return poll(&wanted, 1, 0) == 1;
}

TEST(Doorbell, RingsUntilItIsCleared) {
  Doorbell one;
  Doorbell other;
  EXPECT_FALSE(isRinging(other));
  for (int ring = 0; ring < 1000; ++ring) one.ring(other.address());
  EXPECT_FALSE(isRinging(one));
  EXPECT_TRUE(isRinging(other));
  other.clear();
  EXPECT_FALSE(isRinging(other));
  one.ring(one.address());
  EXPECT_TRUE(isRinging(one));
}

TEST(Doorbell, RingsThoughManyOthersHaveNotCleared) {
  const Doorbell ringer;
  ringer.ring(Doorbell().address());
  const std::vector<Doorbell> bells(200);
  for (const Doorbell& bell : bells) {
    for (int ring = 0; ring < 12; ++ring) ringer.ring(bell.address());
    ASSERT_TRUE(isRinging(bell));
  }
}

}  // namespace
}  // namespace wigwag::detail
