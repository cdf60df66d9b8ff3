// Strided arrays and users' reductions. The host's calls are the reference, on the same memory
// image, and all of it is compared, so that a stray write shows too.

#include <fmt/core.h>
#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "test/gloo_cuda/rig.h"

namespace wigwag::test {
namespace {

// A matrix that lies in an image of twice its size, in one of several ways.
template <class T>
ArrayDescriptor matrixIn(void* image, std::size_t rows, std::size_t columns, int way) {
  T* const first = static_cast<T*>(image);
  constexpr auto kStep = static_cast<std::ptrdiff_t>(sizeof(T));
  const auto row = static_cast<std::ptrdiff_t>(columns) * kStep;
  const auto column = static_cast<std::ptrdiff_t>(rows) * kStep;
  switch (way % 5) {
    case 0:
      return ArrayDescriptor::of(first, {{rows, row}, {columns, kStep}});
    case 1:
      return ArrayDescriptor::of(first + 1, {{rows, 2 * row}, {columns, 2 * kStep}});
    case 2:
      return ArrayDescriptor::of(first, {{rows, kStep}, {columns, column}});
    case 3:
      return ArrayDescriptor::of(first + (rows - 1) * (columns + 3),
                                 {{rows, -row - 3 * kStep}, {columns, kStep}});
    default:
      return ArrayDescriptor::of(first + columns - 1,
                                 {{2, row}, {rows / 2, 3 * row}, {1, 0}, {columns, -kStep}});
  }
}

// `call` gets a communicator, the image and, for the GPU, a stream. The GPU's call is replayed
// from a graph if `isCaptured`.
template <class T, class Call>
void expectAsOnHost(Rank& r, const std::string& what, std::vector<T> image, Call call,
                    bool isCaptured = false) {
  const Array onDevice = r.put(std::as_bytes(std::span(image)));
  const auto enqueue = [&] { call(r.gpu, static_cast<T*>(onDevice.view.data()), r.stream); };
  const Rig::Graph graph = isCaptured && !r.setting.isSerialised ? r.rig.capture(r.stream, enqueue)
                                                                 : [&](cudaStream_t) { enqueue(); };
  for (int turn = 0; turn < (isCaptured ? 2 : 1); ++turn) {
    graph(r.stream);
    call(r.world, image.data());
  }
  const std::vector<T> result = r.get<T>(onDevice);
  r.gpu.check();
  const auto same = std::ranges::mismatch(result, image).in1 - result.begin();
  EXPECT_EQ(same, std::ssize(image)) << what << " differs, on rank " << r.rank;
}

template <class T>
void expectArrays(Rank& r, std::size_t rows, std::size_t columns, int shift) {
  const std::vector<T> image = patternOf<T>(r.rank, 2 * rows * columns + 1);
  const auto matrix = [&](T* at) { return matrixIn<T>(at, rows, columns, r.rank + shift); };
  const std::string what =
      fmt::format(" of {} rows of {}, shift {}", rows, nameOf(kDataTypeOf<T>), shift);
  const bool isPlain = (r.rank + shift) % 5 == 0;
  const auto allreduce = [&](auto& ranks, T* at, auto... stream) {
    isPlain ? ranks.allreduce(std::span(at, rows * columns), stream...)
            : ranks.allreduceArray(matrix(at), stream...);
  };
  expectAsOnHost(r, "allreduce" + what, image, allreduce, /*isCaptured=*/shift == 1);
  expectAsOnHost(r, "broadcast" + what, image, [&](auto& ranks, T* at, auto... stream) {
    ranks.broadcastArray(matrix(at), shift % r.size, stream...);
  });
  expectAsOnHost(r, "message" + what, image, [&](auto& ranks, T* at, auto... stream) {
    if (r.rank == 0 && r.size > 1) ranks.sendArray(matrix(at), r.size - 1, stream...);
    if (r.rank > 0 && r.rank == r.size - 1) ranks.receiveArray(matrix(at), 0, stream...);
  });
}

TEST_P(Promises, TakeStridedArraysWhoseLayoutDiffersFromRankToRank) {
  runOn(GetParam(), [](Rank& r) {
    expectArrays<std::uint8_t>(r, 6, 7, 0);
    expectArrays<float>(r, 10, 333, 1);
    expectArrays<std::int16_t>(r, 6, 7, 2);
    expectArrays<double>(r, 6, 7, 3);
    for (int shift = 0; r.setting.isReal && shift < 6; shift += 3) {  // the kernel's own loops
      expectArrays<std::uint8_t>(r, 42, 67, shift);
      expectArrays<BFloat16>(r, 42, 67, shift);
      expectArrays<Float16>(r, 42, 67, shift);
      expectArrays<float>(r, 1002, 999, shift);
    }
    expectArrays<float>(r, 6, 0, 2);
    expectArrays<double>(r, r.setting.isReal ? 5002 : 142, 499, 3);
  });
}

// Every other rank has its elements backwards.
TEST_P(CudaPromises, PackLongArraysForNccl) {
  if (GetParam().route != "NCCL") GTEST_SKIP() << "no other path packs them whole";
  runOn(GetParam(), [](Rank& r) {
    constexpr std::size_t kCount = (8 << 20) + 1001;
    std::vector<std::int64_t> image(kCount);
    std::iota(image.begin(), image.end(), r.rank * 1000);
    const auto row = [&](std::int64_t* at) {
      return (r.rank + r.size) % 2 == 0 ? ArrayDescriptor::of(at, {{kCount, 8}})
                                        : ArrayDescriptor::of(at + kCount - 1, {{kCount, -8}});
    };
    expectAsOnHost(r, "allreduce", image, [&](auto& ranks, std::int64_t* at, auto... stream) {
      ranks.allreduceArray(row(at), stream...);
    });
    expectAsOnHost(r, "broadcast", image, [&](auto& ranks, std::int64_t* at, auto... stream) {
      ranks.broadcastArray(row(at), r.size - 1, stream...);
    });
  });
}

TEST_P(Promises, RefuseAnArrayThatTheyCannotWrite) {
  runOn(GetParam(), [](Rank& r) {
    const Array data = r.put(patternOf<float>(r.rank, 8));
    auto* const base = static_cast<float*>(data.view.data());
    const auto refusal = [&](const ArrayDescriptor& array) {
      return errorOf<ArgumentError>([&] { r.gpu.allreduceArray(array, r.stream); });
    };
    EXPECT_THAT(refusal(ArrayDescriptor::of(base, {{2, 4}, {2, 4}})),
                testing::HasSubstr("overlaps"));
    if (!r.isHost()) {
      const ArrayDescriptor far = ArrayDescriptor::of(base, {{2, -(std::ptrdiff_t{1} << 44)}});
      EXPECT_THAT(refusal(far), testing::HasSubstr("the array is"));
    }
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
  });
}

TEST_P(Promises, FillOnlyAnArraysElementsWithNanOnFailure) {
  if (GetParam().size == 1) GTEST_SKIP() << "it takes two to disagree";
  runOn(GetParam(), [](Rank& r) {
    const Array data = r.put(std::vector<float>(8, 1));
    const auto array =
        ArrayDescriptor::of(static_cast<float*>(data.view.data()), {{r.rank == 0 ? 4U : 3U, 8}});
    try {
      r.gpu.allreduceArray(array, r.stream);
    } catch (const Error&) {
      return;  // the group failed before the call was enqueued
    }
    const std::vector<float> values = r.get<float>(data);
    for (int i = 0; i < 6; ++i) EXPECT_EQ(std::isnan(values[i]), i % 2 == 0) << i;
    EXPECT_THROW(r.gpu.check(), Error);
  });
}

// Composing affine maps is associative but not commutative, so it shows the order of the ranks.
template <class Unit, int kUnits>
struct Affine {
  friend bool operator==(const Affine&, const Affine&) = default;

  static Reduction onHost() {
    return Reduction::custom<Affine>([](Affine left, const Affine& right) {
      for (int i = 0; i < kUnits; ++i)
        left.units[i] = left.units[i] * right.units[0] + (i > 0) * right.units[i];
      return left;
    });
  }

  static Reduction compiled() {
    return compileReduction<Affine>(fmt::format(R"(
        struct Affine {{ unsigned {0} units[{1}]; }};
        __device__ Affine combine(Affine left, const Affine& right) {{
          for (int i = 0; i < {1}; ++i) left.units[i] = left.units[i] * right.units[0] + (i > 0) * right.units[i];
          return left;
        }})",
                                                sizeof(Unit) == 1   ? "char"
                                                : sizeof(Unit) == 4 ? "int"
                                                                    : "long",
                                                kUnits));
  }

  static std::vector<Affine> pattern(int rank, std::size_t count) {
    std::vector<Affine> maps(count);
    std::size_t position = 0;
    for (Affine& map : maps) {
      for (Unit& unit : map.units) unit = 2 * patternAt(rank, position++) + 1;
    }
    return maps;
  }

  Unit units[kUnits];
};

template <class T>
void expectOwnReduction(Rank& r, std::size_t count) {
  const Reduction onHost = T::onHost();
  const Reduction onDevice = r.setting.isReal && !r.isHost() ? T::compiled() : onHost;
  const auto op = [&](auto... stream) -> const Reduction& {
    return sizeof...(stream) > 0 ? onDevice : onHost;
  };
  const std::vector<T> image = T::pattern(r.rank, 2 * count + 1);
  const std::string what = fmt::format(" of {} times {} bytes", count, sizeof(T));

  const auto allreduce = [&](auto& ranks, T* at, auto... stream) {
    ranks.allreduce(std::span(at, count), stream..., op(stream...));
  };
  expectAsOnHost(r, "allreduce" + what, image, allreduce, /*isCaptured=*/true);
  expectAsOnHost(r, "reduce" + what, image, [&](auto& ranks, T* at, auto... stream) {
    ranks.reduce(std::span(at, count), std::span(at + count + 1, count), r.size - 1, stream...,
                 op(stream...));
  });
  std::vector<std::size_t> counts(r.size, count / r.size);
  counts[0] /= 2;
  expectAsOnHost(r, "reduceScatterv" + what, image, [&](auto& ranks, T* at, auto... stream) {
    ranks.reduceScatterv(std::span(at, std::reduce(counts.begin(), counts.end())), counts,
                         std::span(at + count, counts[r.rank]), stream..., op(stream...));
  });
  expectAsOnHost(r, "strided allreduce" + what, image, [&](auto& ranks, T* at, auto... stream) {
    ranks.allreduceArray(matrixIn<T>(at, 2, count / 2, r.rank + 1), stream..., op(stream...));
  });
}

TEST_P(Promises, TakeAUsersReductionInRankOrder) {
  const auto body = [](Rank& r) {
    expectOwnReduction<Affine<std::uint32_t, 3>>(r, 0);
    expectOwnReduction<Affine<std::uint32_t, 3>>(r, 101);
    expectOwnReduction<Affine<std::uint8_t, 3>>(r, 3001);
    // In small slots, these take an even number of slices and an odd one.
    expectOwnReduction<Affine<std::uint64_t, 25>>(r, 2001);
    expectOwnReduction<Affine<std::uint64_t, 25>>(r, 3001);
    if (r.setting.isReal) expectOwnReduction<Affine<std::uint32_t, 3>>(r, 500'001);
    EXPECT_TRUE(r.sumsCorrectly(r.gpu));
  };
  runOn(GetParam(), body, /*isReproducible=*/true);
}

TEST_P(CudaPromises, TakeACompiledReductionOnListsAndOnlyForItsOwnElements) {
  runOn(GetParam(), [](Rank& r) {
    const std::string source = "__device__ int combine(int a, int b) { return a + b; }";
    const Reduction sum = compileReduction<int>(source);
    const Array wide = r.put(std::vector<double>(4));
    EXPECT_THAT(errorOf<ArgumentError>([&] { r.gpu.allreduce(wide, r.stream, sum); }),
                testing::HasSubstr(r.isHost() ? "host buffers" : "elements of 4 bytes"));
    if (r.setting.hasHostRank) return;

    constexpr std::size_t kCount = 5003;
    const std::array replicas = {r.put(patternOf<int>(2 * r.rank, kCount)),
                                 r.put(patternOf<int>(2 * r.rank + 1, kCount), 0, true)};
    std::vector<CudaDevicePointer<int>> list;
    list.reserve(replicas.size());
    for (const Array& replica : replicas) {
      list.push_back(
          CudaDevicePointer<int>::create(static_cast<int*>(replica.view.data()), kCount,
                                         cudaDeviceCount() > 1 ? kStreamNotSet : r.stream));
    }
    r.gpu.allreduce(list, sum);
    list[1].waitAsync();
    EXPECT_EQ(r.get<int>(replicas[1]), sumOfPatterns<int>(2 * r.size, kCount));
  });
}

}  // namespace
}  // namespace wigwag::test
