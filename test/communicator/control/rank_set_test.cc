#include "communicator/control/rank_set.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <iterator>
#include <set>

#include "test/support/chaos.h"

namespace wigwag::test {
namespace {

using detail::control::RankSet;

TEST(RankSets, BehaveAsSetsOfIntegers) {
  runChaosRounds(200, [](unsigned seed) {
    Random random(seed);
    const int size = 1 + draw(random, 400);
    const auto drawSet = [&] {
      std::set<int> ranks;
      for (int left = draw(random, 1 << draw(random, 10)); left > 0; --left)
        ranks.insert(draw(random, size));
      return std::vector(ranks.begin(), ranks.end());
    };
    const std::vector<int> one = drawSet();
    const std::vector<int> other = drawSet();
    std::vector<int> both;
    std::vector<int> either;
    std::vector<int> onlyOne;
    std::ranges::set_intersection(one, other, std::back_inserter(both));
    std::ranges::set_union(one, other, std::back_inserter(either));
    std::ranges::set_difference(one, other, std::back_inserter(onlyOne));

    RankSet set(one);
    EXPECT_EQ((set & RankSet(other)).ranks(), both);
    EXPECT_EQ(set - RankSet(other), RankSet(onlyOne));
    EXPECT_EQ(set.includes(RankSet(other)), either == one);
    EXPECT_EQ((RankSet::all(size) - set).size(), size - std::ssize(one));
    for (int rank = 0; rank < size; ++rank)
      EXPECT_EQ(set.contains(rank), std::ranges::binary_search(one, rank));
    EXPECT_EQ(set.merge(RankSet(other)), either != one);
    EXPECT_EQ(set.ranks(), either);
  });
}

TEST(RankSets, FromTheWireHoldOnlyRanksOfTheGroup) {
  detail::WireWriter writer;
  RankSet{3, 130}.write(writer);
  detail::WireReader whole(writer.bytes());
  EXPECT_EQ(RankSet::read(whole, 131), RankSet({3, 130}));
  detail::WireReader beyond(writer.bytes());
  EXPECT_THROW(RankSet::read(beyond, 130), Error);
}

}  // namespace
}  // namespace wigwag::test
