// What the calls compute. The host's collectives, which have tests of their own, are the reference.

#include <gmock/gmock.h>

#include <cstring>
#include <numeric>
#include <random>

#include "communicator/group.h"
#include "gloo_cuda/group/cuda_group.h"
#include "test/gloo_cuda/rig.h"
#include "test/support/processes.h"

namespace wigwag::test {
namespace {

using testing::HasSubstr;
using Bytes = std::vector<std::uint8_t>;

// Random bits, so floats include NaNs, infinities and subnormals.
Bytes noise(std::size_t seed, std::size_t bytes) {
  static const Bytes pool = [] {
    std::vector<std::uint64_t> words(1 << 20);
    std::ranges::generate(words, std::mt19937_64());
    Bytes all(words.size() * sizeof words[0]);
    std::memcpy(all.data(), words.data(), all.size());
    return all;
  }();
  const auto start = pool.begin() + static_cast<std::ptrdiff_t>(seed * 4099 % (1 << 20));
  return {start, start + static_cast<std::ptrdiff_t>(bytes)};
}

// Makes one call on the host and on the device, on the same memory image, and compares all of it,
// so that a stray write shows too. `call` gets a communicator, the image and, for the GPU, a
// stream.
template <class Call>
void expectSame(Rank& r, const std::string& what, DataType type, std::size_t count, Call call,
                std::size_t skew = 0) {
  Bytes image = noise(r.rank * 31 + count, count * sizeOf(type));
  if (type == DataType::kBool)
    std::ranges::transform(image, image.begin(), [](auto b) { return b & 1; });
  const Buffer onHost(image.data(), count, type);
  const Array onDevice = r.put(onHost, skew);
  call(r.gpu, onDevice.view, r.stream);
  call(r.world, onHost);
  const Bytes result = r.get<std::uint8_t>(onDevice);
  r.gpu.check();
  if (result == image) return;
  const auto at = std::ranges::mismatch(result, image).in1 - result.begin();
  ADD_FAILURE() << what << " differs from byte " << at << " of " << image.size() << ": "
                << int{result[at]} << " for " << int{image[at]};
}

TEST_P(Promises, TakeTheExpectedPath) {
  runOn(GetParam(), [](Rank& r) {
    if (r.rank != 0 || (r.setting.isReal && cudaDeviceCount() > 1)) return;
    EXPECT_EQ(detail::gpu::group::CudaGroup::of(r.gpu).pathChoice().describe(), r.setting.route);
  });
}

TEST_P(Promises, SumAnyCount) {
  runOn(GetParam(), [](Rank& r) {
    for (const std::size_t count : {0, 1, 3, 1001, 70'001}) {
      EXPECT_TRUE(r.sumsCorrectly(r.gpu, count)) << count;
    }
    const std::size_t large = r.setting.isReal ? 1'900'003 : 600'003;
    expectSame(r, "large allreduce", DataType::kInt32, large,
               [](auto& on, Buffer all, auto... stream) { on.allreduce(all, stream...); });
  });
}

// Each buffer has a few untouched elements around it.
void expectEveryCollective(Rank& r, std::size_t part, std::size_t skew) {
  const auto size = static_cast<std::size_t>(r.size);
  const auto rank = static_cast<std::size_t>(r.rank);
  const std::size_t whole = part * size;
  const int root = static_cast<int>(part % size);
  std::vector<std::size_t> counts(size);
  std::vector<std::size_t> to(size);
  std::vector<std::size_t> from(size);
  for (std::size_t i = 0; i < size; ++i) {
    counts[i] = i == 1 ? 0 : part / (i + 1);
    to[i] = part * ((rank + 2 * i) % 3) / 2;
    from[i] = part * ((i + 2 * rank) % 3) / 2;
  }
  const auto sum = [](const auto& parts) { return std::reduce(parts.begin(), parts.end()); };
  const auto in = [&](Buffer all, std::size_t count) { return all.slice(4, count); };
  const auto out = [&](Buffer all, std::size_t count) {
    return all.slice((whole + 11) / 4 * 4, count);
  };
  const auto own = [&](Buffer all) { return in(all, whole).slice(rank * part, part); };
  const auto expect = [&](const std::string& name, auto call) {
    expectSame(r, name + " of " + std::to_string(part), DataType::kInt32, 2 * whole + 16, call,
               skew);
  };

#define EXPECT_CALL_MATCHES(...) \
  expect(#__VA_ARGS__, [&](auto& on, [[maybe_unused]] Buffer all, auto... s) { on.__VA_ARGS__; })
  EXPECT_CALL_MATCHES(allreduce(in(all, whole), s...));
  EXPECT_CALL_MATCHES(allreduce(in(all, whole), out(all, whole), s..., ReduceOp::kMax));
  EXPECT_CALL_MATCHES(reduce(in(all, whole), root, s...));
  EXPECT_CALL_MATCHES(reduce(in(all, whole), out(all, whole), root, s..., ReduceOp::kMin));
  EXPECT_CALL_MATCHES(reduceScatter(in(all, whole), out(all, part), s...));
  EXPECT_CALL_MATCHES(reduceScatter(in(all, whole), own(all), s..., ReduceOp::kBitXor));
  EXPECT_CALL_MATCHES(reduceScatterv(in(all, sum(counts)), counts, out(all, counts[rank]), s...));
  EXPECT_CALL_MATCHES(broadcast(in(all, whole), root, s...));
  EXPECT_CALL_MATCHES(broadcast(in(all, whole), out(all, whole), root, s...));
  EXPECT_CALL_MATCHES(allgather(in(all, whole), s...));
  EXPECT_CALL_MATCHES(allgather(in(all, part), out(all, whole), s...));
  EXPECT_CALL_MATCHES(allgatherv(in(all, counts[rank]), out(all, sum(counts)), counts, s...));
  EXPECT_CALL_MATCHES(gather(in(all, part), out(all, whole), root, s...));
  EXPECT_CALL_MATCHES(gatherv(in(all, counts[rank]), out(all, sum(counts)), counts, root, s...));
  EXPECT_CALL_MATCHES(scatter(in(all, whole), out(all, part), root, s...));
  EXPECT_CALL_MATCHES(scatterv(in(all, sum(counts)), counts, out(all, counts[rank]), root, s...));
  EXPECT_CALL_MATCHES(alltoall(in(all, whole), out(all, whole), s...));
  EXPECT_CALL_MATCHES(alltoallv(in(all, sum(to)), to, out(all, sum(from)), from, s...));
  EXPECT_CALL_MATCHES(barrier(s...));
#undef EXPECT_CALL_MATCHES
}

TEST_P(Promises, GiveWhatTheHostGivesInEveryCollective) {
  runOn(GetParam(), [](Rank& r) {
    expectEveryCollective(r, 0, 0);
    expectEveryCollective(r, 5, 4);
    if (r.usesNccl()) expectEveryCollective(r, 5, 1);
    expectEveryCollective(r, 70'004, 0);
    if (r.setting.isReal) expectEveryCollective(r, 600'001 / r.size, 1);
  });
}

TEST_P(Promises, RunACollectiveThatIsChosenAtRunTime) {
  runOn(GetParam(), [](Rank& r) {
    constexpr std::size_t kPart = 12;
    const std::size_t whole = kPart * r.size;
    const std::vector<std::size_t> counts(r.size, kPart);
    const auto expect = [&](const std::string& what, auto run) {
      expectSame(r, what, DataType::kInt32, 2 * whole, run);
    };
    for (int index = 0; index < detail::kCollectiveCount; ++index) {
      const auto collective = static_cast<Collective>(index);
      const detail::CollectiveTraits traits = detail::traitsOf(collective);
      expect(traits.name, [&](auto& on, Buffer all, auto... stream) {
        CollectiveOp op{.collective = collective,
                        .input = all.slice(0, traits.gathers() ? kPart : whole),
                        .output = all.slice(whole, traits.scatters() ? kPart : whole),
                        .root = r.size - 1,
                        .reduction = ReduceOp::kMax};
        if (traits.hasOwnCounts) op.counts = op.outputCounts = counts;
        on.run(op, stream...);
      });
    }
    expect("batch", [&](auto& on, Buffer all, auto... stream) {
      const std::array batch{all.slice(1, 3), all.slice(5, 0), all.slice(8, whole)};
      on.run({.collective = Collective::kAllreduce, .reduction = ReduceOp::kMin, .batch = batch},
             stream...);
    });
    for (const Collective collective : {Collective::kAllreduce, Collective::kBroadcast}) {
      expect("array", [&](auto& on, Buffer all, auto... stream) {
        const auto array = ArrayDescriptor::of(static_cast<int*>(all.data()), {{whole, 8}});
        on.run({.collective = collective, .root = r.size - 1, .array = &array}, stream...);
      });
    }
  });
}

TEST_P(Promises, RefuseAnOpThatIsNoCall) {
  runOn(GetParam(), [](Rank& r) {
    const Array data = r.put(std::vector<int>(8));
    const std::array batch{data.view};
    const auto array = ArrayDescriptor::of(static_cast<int*>(data.view.data()), {{4, 8}});
    const auto refusal = [&](const CollectiveOp& op) {
      return errorOf<ArgumentError>([&] { r.gpu.run(op, r.stream); });
    };
    EXPECT_THAT(refusal({.collective = static_cast<Collective>(99)}), HasSubstr("99"));
    EXPECT_THAT(refusal({.collective = Collective::kBroadcast, .batch = batch}),
                HasSubstr("batch"));
    EXPECT_THAT(refusal({.collective = Collective::kReduce, .array = &array}), HasSubstr("array"));
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
  });
}

std::vector<Reduction> reductionsOf(DataType type, int rank) {
  std::vector<Reduction> valid;
  for (int op = 0; op <= static_cast<int>(ReduceOp::kPremultipliedSum); ++op) {
    const Reduction reduction = op == static_cast<int>(ReduceOp::kPremultipliedSum)
                                    ? Reduction::premultipliedSum(0.3 + rank)
                                    : Reduction(static_cast<ReduceOp>(op));
    try {
      detail::reduce::Reducer(type, sizeOf(type), reduction, 1);
      valid.push_back(reduction);
    } catch (const ArgumentError&) {
      // Both sides refuse these with the same code.
    }
  }
  return valid;
}

// The simulated device has the host's arithmetic, so one type shows all that it can.
TEST_P(Promises, GiveTheHostsBitsInReproducibleMode) {
  const auto body = [](Rank& r) {
    for (int index = 0; index < static_cast<int>(DataType::kOpaque); ++index) {
      const auto type = static_cast<DataType>(index);
      if (!r.setting.isReal && type != DataType::kBFloat16) continue;
      for (const Reduction& op : reductionsOf(type, r.rank)) {
        const std::string what = std::string(nameOf(op.op())) + " of " + std::string(nameOf(type));
        const auto call = [&](auto& on, Buffer all, auto... s) { on.allreduce(all, s..., op); };
        expectSame(r, what, type, 70'001, call);
        expectSame(r, "short " + what, type, 3, call);
        expectSame(r, "misaligned " + what, type, 517, call, index % 2 == 0 ? 1 : 2);
      }
    }
  };
  runOn(GetParam(), body, /*isReproducible=*/true);
}

TEST_P(Promises, AverageNarrowFloats) {
  runOn(GetParam(), [](Rank& r) {
    const Array data = r.put(std::vector(3001, BFloat16(static_cast<float>(r.size * r.rank))));
    r.gpu.allreduce(data, r.stream, ReduceOp::kAverage);
    const float mean = static_cast<float>(r.size * (r.size - 1)) / 2;
    for (const BFloat16 value : r.get<BFloat16>(data)) {
      ASSERT_NEAR(static_cast<float>(value), mean, r.usesNccl() ? 0.1 : 0);
    }
  });
}

TEST_P(Promises, DeliverMessagesInOrder) {
  runOn(GetParam(), [](Rank& r) {
    const int next = (r.rank + 1) % r.size;
    const int previous = (r.rank + r.size - 1) % r.size;
    const auto length = [](int sender) {
      return 400'000 + 77'777 * static_cast<std::size_t>(sender);
    };
    const Array large = r.put(noise(r.rank, length(r.rank)));
    const Array small = r.put(noise(r.rank + 50, 3));
    const Array largeIn = r.put(Bytes(length(previous)));
    const Array smallIn = r.put(Bytes(3));
    const Array ownIn = r.put(Bytes(3));
    const std::vector<CudaSend> sends = {{large, next}, {{}, next}, {small, next}, {small, r.rank}};
    const std::vector<CudaReceive> receives = {
        {largeIn, previous}, {{}, previous}, {smallIn, previous}, {ownIn, r.rank}};
    r.gpu.sendReceive(sends, receives, r.stream);
    EXPECT_TRUE(r.get<std::uint8_t>(largeIn) == noise(previous, length(previous)));
    EXPECT_EQ(r.get<std::uint8_t>(smallIn), noise(previous + 50, 3));
    EXPECT_EQ(r.get<std::uint8_t>(ownIn), noise(r.rank + 50, 3));

    if (r.size > 1 && r.rank == 0) r.gpu.send(small, 1, r.stream);
    if (r.rank == 1) r.gpu.receive(ownIn, 0, r.stream);
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
    EXPECT_EQ(r.get<std::uint8_t>(ownIn), noise((r.rank == 1 ? 0 : r.rank) + 50, 3));
  });
}

TEST_P(Promises, ReduceAndSpreadSeveralBuffersOfARank) {
  const auto body = [](Rank& r) {
    constexpr std::size_t kCount = 50'001;
    detail::gpu::group::CudaGroup& group = detail::gpu::group::CudaGroup::of(r.gpu);
    const cudaStream_t other = r.rig.newStream();
    for (const Reduction& op : {Reduction(ReduceOp::kAverage), Reduction::premultipliedSum(0.7)}) {
      std::vector<std::vector<float>> values;
      std::vector<Array> arrays;
      for (int i = 0; i < 3; ++i) {
        values.push_back(patternOf<float>(r.rank * 3 + i, kCount));
        arrays.push_back(r.put(values.back(), 0, /*isElsewhere=*/i != 1));
      }
      const std::vector<Buffer> onDevice(arrays.begin(), arrays.end());
      const std::vector<Buffer> onHost = {std::span(values[0]), std::span(values[1]),
                                          std::span(values[2])};
      group.allreduceReplicas(onDevice, 1, op, r.stream);
      r.world.allreduceReplicas(onHost, op);
      for (const Array& array : arrays) EXPECT_TRUE(r.get<float>(array) == values[0]);

      r.rig.copyNow(onDevice[2].data(), patternOf<float>(r.rank, kCount).data(),
                    onDevice[2].bytes(), r.stream);
      group.broadcastReplicas(onDevice, 1, r.size - 1, 2, other);
      r.gpu.await(r.gpu.ticket(), r.stream);
      const std::vector<float> roots = patternOf<float>(r.size - 1, kCount);
      for (const Array& array : arrays) EXPECT_TRUE(r.get<float>(array) == roots);
    }
  };
  runOn(GetParam(), body, /*isReproducible=*/true);
}

// All buffers hold the same values, whose sum is far out of the type's range.
template <class T>
void expectMeanOfLists(Rank& r, float largest, int length) {
  constexpr std::size_t kCount = 3001;
  const auto valueAt = [&](std::size_t i) { return T(largest / (i % 2 == 0 ? 1.0F : -2.0F)); };
  std::vector<T> mean(kCount);
  for (std::size_t i = 0; i < kCount; ++i) mean[i] = valueAt(i);
  std::vector<std::vector<T>> values(length, mean);
  std::vector<Array> arrays;
  std::vector<Buffer> onHost;
  for (std::vector<T>& replica : values) {
    arrays.push_back(r.put(replica));
    onHost.emplace_back(std::span(replica));
  }
  const std::vector<Buffer> onDevice(arrays.begin(), arrays.end());
  length == 1 ? r.gpu.allreduce(arrays[0], r.stream, ReduceOp::kAverage)
              : detail::gpu::group::CudaGroup::of(r.gpu).allreduceReplicas(
                    onDevice, 0, ReduceOp::kAverage, r.stream);
  r.world.allreduceReplicas(onHost, ReduceOp::kAverage);
  const auto isMean = [&](const std::vector<T>& result) {
    return std::ranges::equal(result, mean, {}, &T::bits, &T::bits);
  };
  EXPECT_TRUE(isMean(r.get<T>(arrays.back()))) << length << " of " << nameOf(kDataTypeOf<T>);
  EXPECT_TRUE(isMean(values.back()))
      << length << " of " << nameOf(kDataTypeOf<T>) << " on the host";
}

TEST_P(Promises, AverageTheLargestValuesWithoutOverflow) {
  const auto body = [](Rank& r) {
    for (const int length : {1, 3}) {
      expectMeanOfLists<Float16>(r, 65504, length);
      expectMeanOfLists<Float8E5M2>(r, 57344, length);
      expectMeanOfLists<Float8E4M3>(r, 384, length);  // three quarters of 448 would round
    }
  };
  runOn(GetParam(), body);
}

TEST_P(Promises, GiveTheHostsBitsForListsOfNarrowFloats) {
  const auto body = [](Rank& r) {
    constexpr std::size_t kCount = 3008;
    for (const DataType type : {DataType::kFloat8E4M3, DataType::kFloat16, DataType::kBFloat16}) {
      for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kAverage}) {
        const std::size_t length = op == ReduceOp::kSum ? 1 + r.rank % 3 : 3;
        const auto call = [&](auto& on, Buffer all, auto... stream) {
          std::vector<Buffer> list;
          for (std::size_t i = 0; i < length; ++i) list.push_back(all.slice(i * kCount, kCount));
          if constexpr (sizeof...(stream) > 0) {
            detail::gpu::group::CudaGroup::of(on).allreduceReplicas(list, 0, op, stream...);
          } else {
            on.allreduceReplicas(list, op);
          }
        };
        expectSame(r, std::string(nameOf(type)), type, length * kCount, call);
      }
    }
  };
  runOn(GetParam(), body, /*isReproducible=*/true);
}

TEST_P(Promises, SendTheirDataThroughTheRdmaDevice) {
  if (!GetParam().isOverVerbs || verbsModel() == nullptr) GTEST_SKIP() << "needs the verbs model";
  constexpr std::size_t kCount = 300'000;
  const std::size_t before = verbsModel()->bytesSentBy("roce0");
  runOn(GetParam(), [](Rank& r) { EXPECT_TRUE(r.sumsCorrectly(r.gpu, kCount)); });
  // No allreduce can do with less.
  EXPECT_GE(verbsModel()->bytesSentBy("roce0") - before,
            2 * (GetParam().size - 1) * kCount * sizeof(float));
}

TEST_P(Promises, RefuseBadArgumentsAndStayUsable) {
  runOn(GetParam(), [](Rank& r) {
    std::vector<float> pageable(8);
    const Array data = r.put(pageable);
    const auto refusal = errorOf<ArgumentError>;
    EXPECT_THAT(refusal([&] { r.gpu.broadcast(data, r.size, r.stream); }), HasSubstr("root"));
    EXPECT_THAT(refusal([&] { r.gpu.allreduce(data, r.stream, ReduceOp::kBitOr); }),
                HasSubstr("float32"));
    if (r.setting.isReal && !r.isHost()) {
      EXPECT_THAT(
          refusal([&] { r.gpu.allreduce(data, r.stream, Reduction::custom<float>(std::plus())); }),
          HasSubstr("custom"));
    }
    EXPECT_THAT(refusal([&] { r.gpu.send(data, -1, r.stream); }), HasSubstr("the peer is -1"));
    EXPECT_THAT(refusal([&] { r.gpu.send(data, r.rank, r.stream); }), HasSubstr("itself"));
    if (!r.isHost()) {
      EXPECT_THAT(refusal([&] { r.gpu.allreduce(data, std::span(pageable), r.stream); }),
                  HasSubstr("the output is in host memory"));
    }
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
  });
}

TEST_P(Promises, ChargeTheirMemoryToTheRanksLimitAndGiveItBack) {
  runOn(GetParam(), [](Rank& r) {
    const detail::MemoryBudget& budget = detail::communicator::Group::of(r.world).budget();
    const std::size_t before = budget.granted();
    {
      CudaCommunicator second = r.join();
      const std::size_t during = budget.granted();
      EXPECT_GT(during, before);
      EXPECT_TRUE(r.sumsCorrectly(second, 100'000));
      // Links between hosts keep copies of what they send, and free those once they are idle.
      waitUntil([&] { return budget.granted() == during; });
      EXPECT_LE(during, r.setting.memoryLimit);
    }
    EXPECT_EQ(budget.granted(), before);
  });
}

}  // namespace
}  // namespace wigwag::test
