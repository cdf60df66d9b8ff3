#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <functional>
#include <set>
#include <string_view>
#include <vector>

#include "core/collective.h"
#include "core/data_type.h"

namespace wigwag::detail {
namespace {

using testing::ElementsAre;

std::vector<std::string_view> collectivesWhere(const std::function<bool(CollectiveTraits)>& holds) {
  std::vector<std::string_view> names;
  for (int i = 0; i < kCollectiveCount; ++i) {
    if (holds(traitsOf(static_cast<Collective>(i))))
      names.push_back(nameOf(static_cast<Collective>(i)));
  }
  return names;
}

std::vector<std::string_view> typesWhere(const std::function<bool(DataType)>& holds) {
  std::vector<std::string_view> names;
  for (int i = 0; i < 256; ++i) {
    if (holds(static_cast<DataType>(i))) names.push_back(wigwag::nameOf(static_cast<DataType>(i)));
  }
  return names;
}

TEST(CollectiveTraits, SayWhatEachCollectiveDoes) {
  EXPECT_THAT(collectivesWhere(&CollectiveTraits::reduces),
              ElementsAre("allreduce", "reduce", "reduce_scatter"));
  EXPECT_THAT(collectivesWhere(&CollectiveTraits::hasRoot),
              ElementsAre("reduce", "broadcast", "gather", "scatter"));
  EXPECT_THAT(collectivesWhere(&CollectiveTraits::gathers), ElementsAre("allgather", "gather"));
  EXPECT_THAT(collectivesWhere(&CollectiveTraits::scatters),
              ElementsAre("reduce_scatter", "scatter"));
  EXPECT_THAT(collectivesWhere(&CollectiveTraits::exchanges), ElementsAre("alltoall", "alltoallv"));
  EXPECT_THAT(collectivesWhere(&CollectiveTraits::hasOwnCounts), ElementsAre("alltoallv"));
  EXPECT_THAT(collectivesWhere(std::not_fn(&CollectiveTraits::movesData)), ElementsAre("barrier"));
  EXPECT_THAT(collectivesWhere([](CollectiveTraits traits) {
                return traits.input == BufferShape::kWholeAtRoot;
              }),
              ElementsAre("broadcast", "scatter"));
}

TEST(CollectiveTraits, CoverTheCollectivesAndNoOtherValue) {
  std::set<std::string_view> names;
  for (int i = 0; i < 256; ++i) {
    const auto collective = static_cast<Collective>(i);
    EXPECT_EQ(isValid(collective), i < kCollectiveCount) << i;
    EXPECT_EQ(nameOf(collective) == "unknown", !isValid(collective)) << i;
    if (isValid(collective)) names.insert(nameOf(collective));
  }
  EXPECT_EQ(std::ssize(names), kCollectiveCount) << "two collectives have one name";
}

TEST(TypeClass, SortsEveryDataType) {
  const auto typesOf = [](TypeClass wanted) {
    return typesWhere([&](DataType type) { return classOf(type) == wanted; });
  };
  EXPECT_THAT(typesOf(TypeClass::kBool), ElementsAre("bool"));
  EXPECT_THAT(typesOf(TypeClass::kInteger), ElementsAre("int8", "uint8", "int16", "uint16", "int32",
                                                        "uint32", "int64", "uint64"));
  EXPECT_THAT(typesOf(TypeClass::kNarrowFloat),
              ElementsAre("float8_e4m3", "float8_e5m2", "float16", "bfloat16"));
  EXPECT_THAT(typesOf(TypeClass::kFloat), ElementsAre("float32", "float64"));
  EXPECT_THAT(typesOf(TypeClass::kComplex), ElementsAre("complex64", "complex128"));
  EXPECT_THAT(typesOf(TypeClass::kOpaque), ElementsAre("opaque"));
  EXPECT_THAT(typesOf(TypeClass::kInvalid), testing::Each(std::string_view("unknown")));
  EXPECT_THAT(typesWhere(isFloating),
              ElementsAre("float8_e4m3", "float8_e5m2", "float16", "bfloat16", "float32", "float64",
                          "complex64", "complex128"));
}

}  // namespace
}  // namespace wigwag::detail
