#include <numeric>
#include <random>
#include <set>

#include "core/strided_array.h"
#include "test/communicator/helpers.h"

namespace wigwag::test {
namespace {

WIGWAG_ON_EACH_PLACEMENT(Arrays);

// The distance of each element from the base, in the order that a call sees them.
std::vector<std::ptrdiff_t> offsetsOf(std::span<const Dimension> dimensions) {
  std::vector<std::ptrdiff_t> offsets{0};
  for (const Dimension dimension : dimensions) {
    std::vector<std::ptrdiff_t> longer;
    for (const std::ptrdiff_t offset : offsets) {
      for (std::size_t i = 0; i < dimension.extent; ++i)
        longer.push_back(offset + static_cast<std::ptrdiff_t>(i) * dimension.stride);
    }
    offsets = std::move(longer);
  }
  return offsets;
}

// 6 x 5 x `depth` floats in one of four layouts, with -1 in all the gaps.
class Section {
 public:
  Section(int layout, std::size_t depth) : memory_(64 * (depth + 1), -1) {
    const auto row = static_cast<std::ptrdiff_t>(4 * depth);
    float* first = memory_.data();
    const std::array layouts = {
        ArrayDescriptor::of(first, {{6, 10 * row}, {5, 2 * row}, {depth, 8}}),  // every other
        ArrayDescriptor::of(first, {{6, 4}, {5, 24}, {depth, 128}}),            // transposed
        ArrayDescriptor::of(first + 50 * depth, {{6, -10 * row}, {5, row + 4}, {depth, 4}}),
        ArrayDescriptor::of(first, {{6, 5 * row}, {1, 999}, {5, row}, {depth, 4}})};  // dense
    array = layouts.at(static_cast<std::size_t>(layout % 4));
    offsets_ = offsetsOf({array.dimensions, static_cast<std::size_t>(array.dimensionCount)});
  }

  std::size_t count() const { return offsets_.size(); }
  void fill(const std::vector<float>& values) { place(values, memory_); }

  bool holdsOnly(const std::vector<float>& values) const {
    std::vector<float> expected(memory_.size(), -1);
    place(values, expected);
    return memory_ == expected;
  }

  ArrayDescriptor array{};

 private:
  void place(const std::vector<float>& values, std::vector<float>& memory) const {
    float* base = memory.data() + (static_cast<const float*>(array.base) - memory_.data());
    for (std::size_t i = 0; i < values.size(); ++i) base[offsets_[i] / 4] = values[i];
  }

  std::vector<float> memory_;
  std::vector<std::ptrdiff_t> offsets_;
};

constexpr std::array<std::size_t, 3> kDepths = {0, 7, 9001};

TEST_P(Arrays, AreReducedAndBroadcastWhateverEachRanksLayout) {
  runRanks(5, GetParam(), [](Communicator& world) {
    for (const std::size_t depth : kDepths) {
      Section section(world.rank(), depth);
      auto own = patternOf<float>(world.rank(), section.count());
      const auto sums = sumOfPatterns<float>(5, section.count());
      section.fill(own);
      if (world.rank() == 4) {
        world.allreduce(std::span(own));
        EXPECT_TRUE(own == sums);
      } else {
        world.allreduceArray(section.array);
        EXPECT_TRUE(section.holdsOnly(sums)) << depth;
      }
      section.fill(patternOf<float>(world.rank(), section.count()));
      world.broadcastArrayAsync(section.array, 2).wait();
      EXPECT_TRUE(section.holdsOnly(patternOf<float>(2, section.count()))) << depth;
    }
  });
}

TEST_P(Arrays, TakeFactorsAndReproducibleOrder) {
  Options options = testOptions();
  options.reproducible = true;
  for (const int size : {1, 3}) {
    runRanks(
        size, GetParam(),
        [&](Communicator& world) {
          for (const std::size_t depth : {7, 3001}) {
            Section section(world.rank(), depth);
            section.fill(patternOf<float>(world.rank(), section.count()));
            world.allreduceArrayAsync(section.array, Reduction::premultipliedSum(0.5)).wait();
            world.allreduceArray(section.array, ReduceOp::kAverage);
            auto halves = sumOfPatterns<float>(size, section.count());
            for (float& half : halves) half /= 2;
            EXPECT_TRUE(section.holdsOnly(halves)) << depth;
          }
        },
        options);
  }
}

TEST_P(Arrays, TravelAsMessagesToOthersAndToOneself) {
  runRanks(3, GetParam(), [](Communicator& world) {
    for (const std::size_t depth : kDepths) {
      for (const int distance : {0, 1}) {
        Section sent(world.rank(), depth);
        Section got(world.rank() + 2, depth + 1);  // a message may be shorter than its array
        sent.fill(patternOf<float>(world.rank(), sent.count()));
        const int source = (world.rank() + 3 - distance) % 3;
        const Request sending = world.sendArrayAsync(sent.array, (world.rank() + distance) % 3);
        EXPECT_EQ(world.receiveArray(got.array, source).count, sent.count());
        EXPECT_TRUE(got.holdsOnly(patternOf<float>(source, sent.count()))) << depth;
      }
    }
  });
}

TEST(ArrayArguments, AreRefusedAndLeaveTheCommunicatorUsable) {
  runRanks(2, Placement::kOneHost, [](Communicator& world) {
    std::array values{1, 2, 3, 4};
    const auto repeating = ArrayDescriptor::of(values.data(), {{2, 0}, {2, 4}});
    const auto expectRefusal = [&](const ArrayDescriptor& array, const char* text) {
      EXPECT_THAT(errorOf<ArgumentError>([&] { world.allreduceArray(array); }).what(),
                  HasSubstr(text));
    };
    expectRefusal(repeating, "overlaps itself");
    expectRefusal({values.data(), 4, DataType::kInt32, 16, {}}, "16 dimensions");
    expectRefusal({values.data(), 3, DataType::kInt32, 0, {}}, "cannot have 3 bytes");
    expectRefusal(ArrayDescriptor::of<int>(nullptr, {{2, 4}}), "null pointer");
    expectRefusal(ArrayDescriptor::of(values.data(), {{1UL << 40, 4}, {1UL << 40, 4}}), "larger");
    expectRefusal(ArrayDescriptor::of(values.data(), {{2, PTRDIFF_MIN}}), "larger");
    EXPECT_THROW(world.receiveArray(repeating, 0), ArgumentError);

    // The root only reads.
    world.broadcastArray(
        world.rank() == 0 ? repeating : ArrayDescriptor::of(values.data(), {{4, 4}}), 0);
    EXPECT_EQ(values, (world.rank() == 0 ? std::array{1, 2, 3, 4} : std::array{1, 2, 1, 2}));
  });
}

TEST(StridedArray, PacksAnyRangeAndIsRefusedExactlyIfItOverlaps) {
  std::mt19937 random(5);  // the same cases every time
  std::vector<std::uint8_t> memory(4096);
  std::iota(memory.begin(), memory.end(), 0);
  int overlapping = 0;
  for (int round = 0; round < 3000; ++round) {
    const std::size_t elementSize = 1 + random() % 4;
    const std::size_t dimensions = round % 100 == 0 ? kMaxDimensions : random() % 5;
    ArrayDescriptor descriptor{
        &memory[2048], elementSize, DataType::kOpaque, static_cast<int>(dimensions), {}};
    for (std::size_t i = 0; i < dimensions; ++i) {
      descriptor.dimensions[i] = {1 + random() % (dimensions > 4 ? 2 : 4),
                                  static_cast<std::ptrdiff_t>(random() % 49) - 24};
    }
    std::vector<std::uint8_t> expected;
    std::set<std::ptrdiff_t> touched;
    for (const std::ptrdiff_t offset : offsetsOf({descriptor.dimensions, dimensions})) {
      for (std::size_t i = 0; i < elementSize; ++i) {
        const std::ptrdiff_t at = 2048 + offset + static_cast<std::ptrdiff_t>(i);
        expected.push_back(memory.at(static_cast<std::size_t>(at)));
        touched.insert(at);
      }
    }

    const std::size_t first = random() % expected.size();
    std::vector<std::uint8_t> packed(random() % (expected.size() - first + 1));
    detail::StridedArray(descriptor, detail::Access::kRead, "", 0)
        .pack(reinterpret_cast<std::byte*>(packed.data()), first, packed.size());
    ASSERT_TRUE(std::ranges::equal(packed, std::span(expected).subspan(first, packed.size())))
        << round;

    const auto forWriting = [&] {
      detail::StridedArray(descriptor, detail::Access::kWrite, "", 0);
    };
    if (touched.size() == expected.size()) {
      ASSERT_NO_THROW(forWriting()) << round;
    } else {
      ASSERT_THROW(forWriting(), ArgumentError) << round;
      ++overlapping;
    }
  }
  EXPECT_THAT(overlapping, AllOf(testing::Gt(300), testing::Lt(2700)));
}

}  // namespace
}  // namespace wigwag::test
