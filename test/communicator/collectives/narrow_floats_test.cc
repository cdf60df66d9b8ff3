// What is promised of sums of 8-bit and 16-bit floats between hosts.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <random>
#include <string>
#include <string_view>
#include <vector>

#include "test/communicator/collectives/scenario.h"

namespace wigwag::test {
namespace {

// Each character of `hosts` names the host of a rank.
void runOnHosts(std::string_view hosts, Algorithm algorithm,
                const std::function<void(Communicator&)>& body) {
  const auto store = std::make_shared<MemoryStore>();
  const auto size = static_cast<int>(hosts.size());
  runThreads(size, [&](int rank) {
    Options options = testOptions();
    options.algorithm = algorithm;
    options.hostId = std::string(1, hosts[rank]);
    SCOPED_TRACE(std::string(hosts) + ", " + describe(options));
    Communicator world(store, rank, size, options);
    body(world);
  });
}

// Reduces `input` in each way that there is, and calls `check(name, results, first)` with the
// results that this rank gets, which begin at position `first`.
template <class T, class Check>
void reduceInEveryWay(Communicator& world, const std::vector<T>& input, const Reduction& op,
                      Check check) {
  const std::size_t count = input.size();
  std::vector<T> output(count);
  world.allreduce(std::span(input), std::span(output), op);
  check("allreduce", output, 0);

  output = input;
  const std::array<Buffer, 3> batch = {std::span(output).first(5), std::span(output).subspan(5, 20),
                                       std::span(output).subspan(25)};
  world.allreduceBatch(batch, op);
  check("batch", output, 0);

  std::vector<T> spread(2 * count);
  for (std::size_t i = 0; i < count; ++i) spread[2 * i] = input[i];
  world.allreduceArray(ArrayDescriptor::of(spread.data(), {{count, 2 * sizeof(T)}}), op);
  for (std::size_t i = 0; i < count; ++i) output[i] = spread[2 * i];
  check("array", output, 0);

  output.assign(count, T());
  world.reduce(std::span(input), std::span(output), 1, op);
  if (world.rank() == 1) check("reduce", output, 0);

  output.assign(count / world.size(), T());
  world.reduceScatter(std::span(input), std::span(output), op);
  check("reduceScatter", output, output.size() * world.rank());
}

// The partial sums of the first half of the ranks are far beyond `largest`, and those of the second
// half take that back. One rank adds a small number, which any rounding on the way would lose.
template <class T>
void checkCancellation(Communicator& world, float largest, std::size_t part) {
  const int size = world.size();
  const auto smallAt = [](std::size_t i) { return static_cast<float>(1 + i % 7); };
  std::vector<T> input(part * size);
  for (std::size_t i = 0; i < input.size(); ++i) {
    const auto turn = static_cast<int>((world.rank() + i) % size);
    input[i] = T(turn == size - 1 ? smallAt(i) : turn < size / 2 ? largest : -largest);
  }
  for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kAverage, ReduceOp::kPremultipliedSum}) {
    const bool scales = op == ReduceOp::kPremultipliedSum;
    const float divisor = scales ? -1 : op == ReduceOp::kAverage ? static_cast<float>(size) : 1;
    std::array<T, 7> expected;
    for (std::size_t i = 0; i < expected.size(); ++i) expected[i] = T(smallAt(i) / divisor);
    reduceInEveryWay(world, input, scales ? Reduction::premultipliedSum(-1) : op,
                     [&](const char* call, const std::vector<T>& results, std::size_t first) {
                       std::size_t wrong = 0;
                       for (std::size_t i = 0; i < results.size(); ++i)
                         wrong += results[i].bits == expected[(first + i) % 7].bits ? 0 : 1;
                       EXPECT_EQ(wrong, 0) << call << " of " << input.size() << " "
                                           << nameOf(kDataTypeOf<T>) << " with " << nameOf(op);
                     });
  }
}

TEST(NarrowFloats, DoNotOverflowIfTheSumFitsUnderAnyAlgorithm) {
  for (const Algorithm algorithm : allUpTo(Algorithm::kHierarchical)) {
    runOnHosts(algorithm == Algorithm::kHierarchical ? "aabbbcc" : "abacbad", algorithm,
               [](Communicator& world) {
                 checkCancellation<Float8E4M3>(world, 448, 11);
                 checkCancellation<Float8E5M2>(world, 57'344, 11);
                 checkCancellation<Float16>(world, 65'504, 301);
               });
  }
}

TEST(NarrowFloats, DoNotOverflowInBuffersOfSeveralSlices) {
  for (const std::string_view hosts : {"abcde", "ababa"}) {
    runOnHosts(hosts, Algorithm::kRing,
               [](Communicator& world) { checkCancellation<Float16>(world, 65'504, 40'001); });
  }
  runOnHosts("ababa", Algorithm::kHierarchical,
             [](Communicator& world) { checkCancellation<Float8E4M3>(world, 448, 40'001); });
}

// The first host's product is within the range of float32, and too small for bfloat16.
TEST(NarrowFloats, DoNotUnderflowIfTheProductFits) {
  runOnHosts("aabb", Algorithm::kAuto, [](Communicator& world) {
    constexpr std::array kExponents{-70, -70, 60, 40};
    const std::vector input(200'000, BFloat16(std::ldexp(1.0F, kExponents[world.rank()])));
    const BFloat16 expected(std::ldexp(1.0F, -40));
    reduceInEveryWay(world, input, ReduceOp::kProduct,
                     [&](const char* call, const std::vector<BFloat16>& results, std::size_t) {
                       EXPECT_EQ(std::ranges::count(results, expected.bits, &BFloat16::bits),
                                 std::ssize(results))
                           << call;
                     });
  });
}

// Values of all ranks, close to normally distributed, and the same with every standard library.
template <class T>
struct RandomSum {
  RandomSum(std::size_t contributions, std::size_t count)
      : inputs(contributions, std::vector<T>(count)), exact(count) {
    std::mt19937_64 random(count);
    for (std::vector<T>& input : inputs) {
      for (std::size_t i = 0; i < count; ++i) {
        const std::uint64_t bits = random();
        const std::uint64_t sum =
            (bits & 0xffff) + (bits >> 16 & 0xffff) + (bits >> 32 & 0xffff) + (bits >> 48);
        input[i] = T(static_cast<float>(sum) / 37'837 - 3.464F);
        exact[i] += static_cast<float>(input[i]);
      }
    }
  }

  // The RMS error of `results`, over that of the exact ones when they are rounded once.
  double errorOf(const std::vector<T>& results, double divisor) const {
    double squares = 0;
    double leastSquares = 0;
    for (std::size_t i = 0; i < results.size(); ++i) {
      const double wanted = exact[i] / divisor;
      const double error = static_cast<float>(results[i]) - wanted;
      const double leastError = static_cast<float>(T(static_cast<float>(wanted))) - wanted;
      squares += error * error;
      leastSquares += leastError * leastError;
    }
    return std::sqrt(squares / leastSquares);
  }

  std::vector<std::vector<T>> inputs;
  std::vector<double> exact;
};

template <class T>
void checkRmsError(std::string_view hosts, std::size_t count, double most) {
  const RandomSum<T> sum(hosts.size(), count);
  runOnHosts(hosts, Algorithm::kAuto, [&](Communicator& world) {
    for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kAverage}) {
      reduceInEveryWay(
          world, sum.inputs[world.rank()], op,
          [&](const char* call, const std::vector<T>& results, std::size_t first) {
            if (world.rank() > 1 || first != 0) return;
            EXPECT_LE(sum.errorOf(results, op == ReduceOp::kSum ? 1 : world.size()), most)
                << call << " of " << count << " " << nameOf(kDataTypeOf<T>) << " with "
                << nameOf(op);
          });
    }
  });
}

TEST(NarrowFloats, HaveAtMostOneAndAHalfTimesTheErrorOfOneRounding) {
  for (const std::size_t count : {12'000, 100'000}) {
    checkRmsError<BFloat16>("abcdefgh", count, 1.001);
    checkRmsError<Float16>("abcdefgh", count, 1.001);
    checkRmsError<Float16>("aabbccdd", count, 1.001);
    for (const std::string_view hosts : {"aabbccdd", "abababab", "abacbaaa"})
      checkRmsError<BFloat16>(hosts, count, 1.5);
  }
  checkRmsError<Float8E4M3>("aabbccdd", 12'000, 1.001);
}

TEST(NarrowFloats, InReplicasAreRoundedOnlyOnceMore) {
  const RandomSum<Float16> sum(8 * 3, 12'000);
  runOnHosts("abcdabef", Algorithm::kAuto, [&](Communicator& world) {
    const auto own = sum.inputs.begin() + 3 * std::ptrdiff_t{world.rank()};
    std::vector lists(own, own + 3);
    world.allreduceReplicas(
        std::array<Buffer, 3>{std::span(lists[0]), std::span(lists[1]), std::span(lists[2])});
    EXPECT_LE(sum.errorOf(lists[2], 1), 1.5);
  });
}

}  // namespace
}  // namespace wigwag::test
