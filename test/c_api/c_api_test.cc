#include <gmock/gmock.h>
#include <unistd.h>
#include <wigwag/c_api.h>

#include <cstring>
#include <filesystem>
#include <thread>

#if WIGWAG_HAS_CUDA
#include <wigwag/cuda.h>
#endif
#if __has_include(<ISO_Fortran_binding.h>)
#include <wigwag/fortran.h>
#endif

namespace {

using testing::HasSubstr;
using testing::StartsWith;
using Ints = std::vector<int>;

#define EXPECT_SUCCESS(call) EXPECT_EQ(call, kWigwagSuccess) << wigwagLastError()

void expectRefused(WigwagStatus status, const std::string& why) {
  EXPECT_EQ(status, kWigwagArgumentError) << why;
  EXPECT_THAT(wigwagLastError(), HasSubstr(why));
}

void onTwoRanks(const std::function<void(WigwagComm*, int)>& body) {
  const std::string directory = testing::TempDir() + "wigwag-c-" + std::to_string(getpid());
  const auto run = [&](int rank) {
    WigwagComm* world = nullptr;
    ASSERT_EQ(wigwagCommFromDirectory(directory.c_str(), rank, 2, &world), 0) << wigwagLastError();
    EXPECT_SUCCESS(wigwagCommSetTimeout(world, 30'000));
    body(world, rank);
    wigwagCommDestroy(world);
  };
  std::jthread other(run, 1);
  run(0);
  other.join();
  std::filesystem::remove_all(directory);
}

TEST(CApi, PrintsAtDestructionAnErrorThatNoCallHasReturned) {
  for (const bool checks : {false, true}) {
    testing::internal::CaptureStderr();
    onTwoRanks([&](WigwagComm* world, int rank) {
      WigwagComm* other = nullptr;
      EXPECT_SUCCESS(wigwagCommSplit(world, 0, 0, &other));
      EXPECT_SUCCESS(wigwagBarrier(other));
      // Both failures travel on one connection, so the first is known once the second is.
      if (rank == 1) {
        EXPECT_SUCCESS(wigwagCommAbort(world, "the disk is full"));
        EXPECT_SUCCESS(wigwagCommAbort(other, "a signal"));
      }
      EXPECT_EQ(wigwagBarrier(other), kWigwagAbortError);
      wigwagCommDestroy(other);
      EXPECT_TRUE(!checks || wigwagCommCheck(world) == kWigwagAbortError);
    });
    const std::string printed = testing::internal::GetCapturedStderr();
    EXPECT_THAT(printed, testing::MatchesRegex(checks ? "" : "[^\n]*the disk is full\n"));
  }
}

// `memory` has room for 9 ints, which the host can read after `wait`. Rank 0 starts each call with
// the input 1 2 3 4, rank 1 with 10 20 30 40, and both with an output of zeros.
void expectEveryCall(WigwagComm* comm, int rank, int* memory, const std::function<void()>& wait) {
  int* const in = memory;
  int* const out = memory + 4;
  const auto reset = [&] {
    for (int i = 0; i < 8; ++i) memory[i] = i < 4 ? (i + 1) * (rank == 0 ? 1 : 10) : 0;
  };
  const auto gives = [&](WigwagStatus status, const int* result, const Ints& first,
                         const Ints& second) {
    EXPECT_SUCCESS(status);
    wait();
    EXPECT_EQ(Ints(result, result + 4), rank == 0 ? first : second);
    reset();
  };
  const WigwagType type = kWigwagInt32;
  const size_t counts[] = {1, 3};
  const size_t taken[] = {counts[rank], 2};
  const size_t given[2][2] = {{1, 3}, {2, 2}};
  const Ints zeros(4);
  int* const outOfRoot = rank == 1 ? out : nullptr;
  int* const inOfRoot = rank == 1 ? in : nullptr;
  reset();

  gives(wigwagAllreduce(comm, in, out, 3, type, kWigwagSum), out, {11, 22, 33, 0}, {11, 22, 33, 0});
  gives(wigwagReduce(comm, in, outOfRoot, 2, type, kWigwagProduct, 1), out, zeros, {10, 40, 0, 0});
  gives(wigwagReduceScatter(comm, in, out, 2, type, kWigwagMax), out, {10, 20, 0, 0},
        {30, 40, 0, 0});
  gives(wigwagReduceScatterv(comm, in, out, counts, type, kWigwagMin), out, {1, 0, 0, 0},
        {2, 3, 4, 0});
  gives(wigwagBroadcast(comm, in, 2, type, 1), in, {10, 20, 3, 4}, {10, 20, 30, 40});
  gives(wigwagAllgather(comm, in, out, 2, type), out, {1, 2, 10, 20}, {1, 2, 10, 20});
  gives(wigwagAllgatherv(comm, in, out, counts, type), out, {1, 10, 20, 30}, {1, 10, 20, 30});
  gives(wigwagGather(comm, in, outOfRoot, 2, type, 1), out, zeros, {1, 2, 10, 20});
  gives(wigwagGatherv(comm, in, outOfRoot, counts, type, 1), out, zeros, {1, 10, 20, 30});
  gives(wigwagScatter(comm, inOfRoot, out, 2, type, 1), out, {10, 20, 0, 0}, {30, 40, 0, 0});
  gives(wigwagScatterv(comm, inOfRoot, out, counts, type, 1), out, {10, 0, 0, 0}, {20, 30, 40, 0});
  gives(wigwagAlltoall(comm, in, out, 2, type), out, {1, 2, 10, 20}, {3, 4, 30, 40});
  gives(wigwagAlltoallv(comm, in, out, given[rank], taken, type), out, {1, 10, 20, 0},
        {2, 3, 4, 30});
  gives(wigwagBarrier(comm), out, zeros, zeros);

  WigwagReceived received{};
  gives(rank == 1 ? wigwagSend(comm, in, 3, type, 0, 0)
                  : wigwagReceive(comm, out, 3, type, 1, 0, &received),
        out, {10, 20, 30, 0}, zeros);
  EXPECT_EQ(received.source, 1 - rank);
  EXPECT_EQ(received.count, rank == 0 ? 3U : 0U);

  // Rank 0 has its first two elements, and rank 1 its fourth and its second.
  WigwagArray array;
  const ptrdiff_t extent = 2;
  const ptrdiff_t backwards = -8;
  EXPECT_SUCCESS(wigwagArrayDescribe(&array, in + 3 * rank, type, 0, 1, &extent,
                                     rank == 0 ? nullptr : &backwards));
  gives(wigwagAllreduceArray(comm, &array, kWigwagSum), in, {41, 22, 3, 4}, {10, 22, 30, 41});
  gives(wigwagBroadcastArray(comm, &array, 0), in, {1, 2, 3, 4}, {10, 2, 30, 1});
  gives(rank == 1 ? wigwagSendArray(comm, &array, 0, 0)
                  : wigwagReceiveArray(comm, &array, 1, 0, &received),
        in, {40, 20, 3, 4}, {10, 20, 30, 40});
  EXPECT_EQ(received.count, rank == 0 ? 2U : 0U);
  EXPECT_SUCCESS(wigwagCommCheck(comm));
}

TEST(CApi, RunsEveryCallOnHostBuffers) {
  onTwoRanks([](WigwagComm* world, int rank) {
    int memory[9];
    expectEveryCall(world, rank, memory, [] {});
  });
}

TEST(CApi, SumsInSharedMemory) {
  onTwoRanks([](WigwagComm* world, int rank) {
    constexpr int kCount = 100'000;
    void* memory = nullptr;
    ASSERT_EQ(wigwagSharedAlloc(kCount * sizeof(int), &memory), kWigwagSuccess);
    int* const values = static_cast<int*>(memory);
    for (int i = 0; i < kCount; ++i) values[i] += i + rank;
    EXPECT_SUCCESS(wigwagAllreduce(world, values, values, kCount, kWigwagInt32, kWigwagSum));
    EXPECT_SUCCESS(wigwagAllreduce(world, values, values, kCount, kWigwagInt32, kWigwagSum));
    for (int i = 0; i < kCount; ++i) ASSERT_EQ(values[i], 4 * i + 2);
    expectRefused(wigwagSharedFree(values + 1), "not from wigwagSharedAlloc");
    EXPECT_SUCCESS(wigwagSharedFree(memory));
    EXPECT_EQ(wigwagSharedAlloc(SIZE_MAX, &memory), kWigwagResourceError);
    EXPECT_EQ(memory, nullptr);
    EXPECT_SUCCESS(wigwagSharedFree(memory));
  });
}

TEST(CApi, GrowsByANewcomer) {
  setenv("WIGWAG_SECRET", "a test's", /*overwrite=*/1);  // NOLINT(concurrency-mt-unsafe)
  const std::string directory = testing::TempDir() + "wigwag-c-grow-" + std::to_string(getpid());
  const auto expectPlace = [](WigwagComm* group, int expected) {
    int rank = -1;
    EXPECT_SUCCESS(wigwagCommRank(group, &rank));
    EXPECT_EQ(rank, expected);
    int sum = rank + 1;
    EXPECT_SUCCESS(wigwagAllreduce(group, &sum, &sum, 1, kWigwagInt32, kWigwagSum));
    EXPECT_EQ(sum, 6);
    wigwagCommDestroy(group);
  };
  std::jthread newcomer([&] {
    WigwagComm* group = nullptr;
    EXPECT_SUCCESS(wigwagCommJoin(directory.c_str(), &group));
    expectPlace(group, 2);
  });
  onTwoRanks([&](WigwagComm* world, int rank) {
    WigwagComm* group = nullptr;
    expectRefused(wigwagCommGrow(world, directory.c_str(), 0, &group), "count");
    EXPECT_SUCCESS(wigwagCommGrow(world, directory.c_str(), 1, &group));
    expectPlace(group, rank);
  });
  newcomer.join();
  std::filesystem::remove_all(directory);
  unsetenv("WIGWAG_SECRET");  // NOLINT(concurrency-mt-unsafe)
}

TEST(CApi, SplitsAndShrinksAndTellsErrorsApart) {
  onTwoRanks([](WigwagComm* world, int rank) {
    WigwagComm* group = world;
    int number = -1;
    EXPECT_SUCCESS(wigwagCommSplit(world, kWigwagNoColour, 0, &group));
    EXPECT_EQ(group, nullptr);
    EXPECT_SUCCESS(wigwagCommSplit(world, 7, -rank, &group));
    EXPECT_SUCCESS(wigwagCommRank(group, &number));
    EXPECT_EQ(number, 1 - rank);
    int values[2] = {};
    EXPECT_EQ(wigwagAllreduce(group, values, values, 1 + rank, kWigwagInt32, kWigwagSum),
              kWigwagMismatchError);

    WigwagComm* healed = nullptr;
    EXPECT_SUCCESS(wigwagCommShrink(group, &healed));
    EXPECT_SUCCESS(wigwagCommSize(healed, &number));
    EXPECT_EQ(number, 2);
    EXPECT_SUCCESS(wigwagBarrier(world));
    uint64_t calls = 9;
    EXPECT_SUCCESS(wigwagCommFinishedBeforeShrink(healed, &calls));
    EXPECT_EQ(calls, 0);
    EXPECT_SUCCESS(wigwagCommFinishedCalls(world, &calls));
    EXPECT_EQ(calls, 3);
    if (rank == 0) {
      EXPECT_SUCCESS(wigwagCommAbort(healed, "enough"));
    }
    EXPECT_EQ(wigwagBarrier(healed), kWigwagAbortError);
    EXPECT_THAT(wigwagLastError(), HasSubstr("enough"));
    wigwagCommDestroy(healed);
    wigwagCommDestroy(group);
  });
}

TEST(CApi, RefusesBadArgumentsAndStaysUsable) {
  onTwoRanks([](WigwagComm* world, int /*rank*/) {
    int value = 1;
    const WigwagType type = kWigwagInt32;
    expectRefused(wigwagBarrier(nullptr), "communicator is a null pointer");
    expectRefused(wigwagCommRank(world, nullptr), "result is a null pointer");
    expectRefused(wigwagCommSetStream(world, nullptr), "no stream");
    expectRefused(wigwagAllreduce(world, &value, &value, 1, 256 + type, kWigwagSum), "WigwagType");
    expectRefused(wigwagAllreduce(world, &value, &value, 1, type, 8), "WigwagOp");
    expectRefused(wigwagAllreduce(world, nullptr, &value, 1, type, kWigwagSum), "null");
    expectRefused(wigwagAllgatherv(world, &value, &value, nullptr, type), "counts");
    expectRefused(wigwagAlltoall(world, &value, &value, SIZE_MAX / 2 + 1, type), "alltoall");
    expectRefused(wigwagAllreduceArray(world, nullptr, kWigwagSum), "descriptor");
    WigwagArray array{&value, 4, type, 1, {{2, 0}}};
    expectRefused(wigwagAllreduceArray(world, &array, kWigwagSum), "overlaps");
    array.dimensionCount = 99;
    expectRefused(wigwagReceiveArray(world, &array, 0, 0, nullptr), "99 dimensions");
    expectRefused(wigwagArrayDescribe(&array, &value, type, 0, 16, nullptr, nullptr), "not 16");
    expectRefused(wigwagArrayDescribe(&array, &value, type, 8, 0, nullptr, nullptr), "8 bytes");
    WigwagComm* other = world;
    expectRefused(wigwagCommFromDirectory(nullptr, 0, 1, &other), "directory");
    EXPECT_EQ(other, nullptr);
    EXPECT_SUCCESS(wigwagAllreduce(world, &value, &value, 1, type, kWigwagSum));
    EXPECT_EQ(value, 2);
  });
}

TEST(CApi, KeepsTheLastErrorForEachThreadWithTheCallSiteOfThatCallOnly) {
  const auto [status, line] = std::pair(WIGWAG_CALL(wigwagBarrier(nullptr)), __LINE__);
  EXPECT_EQ(status, kWigwagArgumentError);
  std::jthread([] {
    EXPECT_STREQ(wigwagLastError(), "");
    wigwagCommFromEnvironment(nullptr);
  }).join();
  EXPECT_SUCCESS(WIGWAG_CALL(wigwagArrayFreeManaged(nullptr)));
  EXPECT_EQ(wigwagLastError(),
            __FILE__ ":" + std::to_string(line) + ": the communicator is a null pointer");
  wigwagBarrier(nullptr);
  EXPECT_THAT(wigwagLastError(), StartsWith("the communicator"));
}

TEST(CApi, ReportsTheLackOfAGpu) {
#if WIGWAG_HAS_CUDA
  if (wigwag::cudaDeviceCount() > 0) GTEST_SKIP() << "there is a GPU";
#endif
  WigwagArray* array = nullptr;
  EXPECT_EQ(wigwagArrayAllocateManaged(&array), kWigwagCudaError);
  onTwoRanks([](WigwagComm* world, int /*rank*/) {
    WigwagComm* gpu = world;
    EXPECT_NE(wigwagCommOnDevice(world, nullptr, &gpu), kWigwagSuccess);
    EXPECT_THAT(wigwagLastError(), HasSubstr("CUDA"));
    EXPECT_EQ(gpu, nullptr);
  });
}

#if __has_include(<ISO_Fortran_binding.h>)
TEST(Fortran, DescriptorsConvertWithTheirDimensionsReversed) {
  double values[24];
  CFI_CDESC_T(2) storage{};
  auto& section = reinterpret_cast<CFI_cdesc_t&>(storage);
  section.base_addr = values + 20;
  section.elem_len = sizeof(double);
  section.rank = 2;
  section.type = CFI_type_double;
  section.attribute = CFI_attribute_other;
  section.dim[0] = {0, 2, 16};
  section.dim[1] = {0, 6, -32};
  const wigwag::ArrayDescriptor array = wigwag::fromFortran(section);
  const auto [slow, fast] = std::pair(array.dimensions[0], array.dimensions[1]);
  EXPECT_EQ(array.base, values + 20);
  EXPECT_EQ(array.type, wigwag::DataType::kFloat64);
  EXPECT_EQ(array.dimensionCount, 2);
  EXPECT_EQ(std::tuple(slow.extent, slow.stride, fast.extent, fast.stride),
            std::tuple(6U, -32, 2U, 16));

  section.type = CFI_type_struct;
  section.elem_len = 12;
  EXPECT_EQ(wigwag::fromFortran(section).type, wigwag::DataType::kOpaque);
  EXPECT_EQ(wigwag::fromFortran(section).elementSize, 12U);

  section.dim[1].extent = -2;
  EXPECT_EQ(wigwag::fromFortran(section).dimensions[0].extent, 0U) << "a(:, 5:2) is empty";

  WigwagArray ignored;
  section.dim[1].extent = -1;
  expectRefused(wigwagArrayFromFortran(&ignored, &section), "assumed size");
  section.attribute = CFI_attribute_allocatable;
  section.base_addr = nullptr;
  expectRefused(wigwagArrayFromFortran(&ignored, &section), "not allocated");
  EXPECT_THROW(wigwag::fromFortran(section), wigwag::ArgumentError);
}
#endif

#if WIGWAG_HAS_CUDA
TEST(GpuCApi, RunsEveryCallOnAStream) {
  if (wigwag::cudaDeviceCount() == 0) GTEST_SKIP() << "this machine has no GPU";
  onTwoRanks([](WigwagComm* world, int rank) {
    const wigwag::CudaStream stream;
    const wigwag::CudaPinnedBuffer memory(9 * sizeof(int));
    WigwagComm* gpu = nullptr;
    ASSERT_EQ(wigwagCommOnDevice(world, nullptr, &gpu), kWigwagSuccess) << wigwagLastError();
    EXPECT_SUCCESS(wigwagCommSetStream(gpu, *stream));
    expectEveryCall(gpu, rank, static_cast<int*>(memory.data()), [&] { stream.synchronize(); });
    expectRefused(wigwagSend(gpu, memory.data(), 1, kWigwagInt32, 1 - rank, 5), "no tag");
    WigwagComm* group = nullptr;
    expectRefused(wigwagCommSplit(gpu, 0, 0, &group), "host buffers");
    EXPECT_SUCCESS(wigwagBarrier(world));
    wigwagCommDestroy(gpu);
  });
}

TEST(GpuCApi, KeepsDescriptorsInManagedMemory) {
  if (wigwag::cudaDeviceCount() == 0) GTEST_SKIP() << "this machine has no GPU";
  WigwagArray* managed = nullptr;
  WigwagArray host{&managed, 8, kWigwagInt64, 15, {}};
  host.dimensions[14] = {3, -5};
  ASSERT_EQ(wigwagArrayAllocateManaged(&managed), kWigwagSuccess) << wigwagLastError();
  EXPECT_SUCCESS(wigwagArraySync(managed, &host, nullptr));
  wigwag::CudaPlatform::get().synchronize(0);
  EXPECT_EQ(std::memcmp(managed, &host, sizeof host), 0);
  expectRefused(wigwagArrayFreeManaged(&host), "not from");
  EXPECT_SUCCESS(wigwagArrayFreeManaged(managed));
  expectRefused(wigwagArrayFreeManaged(managed), "freed");
}
#endif

}  // namespace
