// The parts of the device runtime that need no GPU.

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <sys/stat.h>
#include <unistd.h>
#include <wigwag/cuda.h>

#include <array>
#include <filesystem>
#include <fstream>
#include <future>

#include "gloo_cuda/runtime/compiled_reduction.h"
#include "gloo_cuda/runtime/image_cache.h"
#include "test/gloo_cuda/runtime/sources.h"
#include "test/support/ranks.h"

namespace wigwag::test {
namespace {

using detail::gpu::runtime::compileImage;
using detail::gpu::runtime::Image;
using detail::gpu::runtime::ImageCache;
using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;
using testing::ThrowsMessage;

TEST(Compilers, MakeMachineCodeOfCudaForAKnownGpuAndPtxForALaterOne) {
  const Image known = compileImage(cudaFill(), 90);
  EXPECT_FALSE(known.isPtx);
  EXPECT_THAT(known.bytes, StartsWith("\177ELF"));
  const Image later = compileImage(cudaFill(), 990);
  EXPECT_TRUE(later.isPtx);
  EXPECT_THAT(later.bytes, HasSubstr(".entry fill"));
  EXPECT_THAT([] { compileImage(cudaFill(), 20); }, ThrowsMessage<CudaError>(HasSubstr("sm_20")));
}

TEST(Compilers, MakePtxOfNvvmIrWithTheMathematicalLibrary) {
  EXPECT_THAT(compileImage(nvvmFill(), 80).bytes,
              AllOf(HasSubstr(".target sm_80"), HasSubstr(".entry fill"), HasSubstr("abs.f32")));
}

TEST(Compilers, PutTheirLogInTheError) {
  EXPECT_THAT([] { compileImage({"\n__global__ void k() { misspelt(); }"}, 90); },
              ThrowsMessage<CudaCompileError>(AllOf(HasSubstr("(2)"), HasSubstr("misspelt"))));
  EXPECT_THAT(
      [] { compileImage({"__global__ void k() {}", CudaLanguage::kCuda, {"-nonsense"}}, 90); },
      ThrowsMessage<CudaCompileError>(HasSubstr("-nonsense")));
  CudaSource ir = nvvmFill();
  ir.text.replace(ir.text.find("%same, "), 5, "%lost");
  EXPECT_THAT([&] { compileImage(ir, 90); }, ThrowsMessage<CudaCompileError>(HasSubstr("%lost")));
  EXPECT_THROW(compileImage({""}, 90), ArgumentError);
  EXPECT_THROW(compileImage({"x", CudaLanguage::kPtx, {"-O3"}}, 90), ArgumentError);
}

TEST(Compilers, BuildAKernelAroundAUsersReduction) {
  const auto compile = [](const std::string& source, std::size_t bytes) {
    return compileImage(detail::gpu::runtime::CompiledReduction::sourceOf(source, bytes), 90).bytes;
  };
  const std::string source = R"(
      struct Best { __device__ Best(int) {} char bytes[N]; };
      __device__ Best combine(const Best& a, Best b) { return a.bytes[0] > b.bytes[0] ? a : b; })";
  for (const std::size_t bytes : {1, 6, 8, 48, 256}) {
    EXPECT_THAT(compile(fmt::format("#define N {}{}", bytes, source), bytes),
                HasSubstr("wigwagFold"));
  }
  EXPECT_THAT([&] { compile("#define N 4" + source, 8); },
              ThrowsMessage<CudaCompileError>(HasSubstr("differs in size")));
  EXPECT_THAT([&] { compile("__device__ int merge(int a, int b);", 4); },
              ThrowsMessage<CudaCompileError>(HasSubstr("combine")));
  EXPECT_THROW(compileReduction(source, 257), ArgumentError);
}

TEST(CompiledReductions, FailAGroupWithHostBuffersAndSayWhy) {
  runRanks(2, Placement::kOneHost, [](Communicator& world) {
    std::array<int, 4> values{};
    const Reduction compiled =
        Reduction::custom(detail::gpu::runtime::CompiledReduction{{}, sizeof(int)});
    EXPECT_THAT([&] { world.allreduce(std::span(values), compiled); },
                ThrowsMessage<Error>(HasSubstr("only on the GPU")));
  });
}

// Only a compilation dumps, so the files count the compilations.
TEST(ImageCache, CompilesAndDumpsOnceForEachContentAndArchitecture) {
  namespace fs = std::filesystem;
  const fs::path directory = testing::TempDir() + "wigwag-dump-" + std::to_string(getpid());
  ImageCache cache;
  cache.setDumpDirectory(directory);
  const auto compiles = [&](const CudaSource& source, int architecture) {
    const Image& image = cache.get(source, architecture);
    int files = 0;
    for (const fs::path& file : fs::directory_iterator(directory)) {
      EXPECT_EQ(fs::file_size(file), image.bytes.size());
      EXPECT_EQ(file.extension(), image.isPtx ? ".ptx" : ".cubin");
      files += fs::remove(file) ? 1 : 0;
    }
    return files;
  };
  const std::string text = "__global__ void k(int* out) { *out = N; }";
  EXPECT_EQ(compiles({text, CudaLanguage::kCuda, {"-DN=1"}}, 90), 1);
  EXPECT_EQ(compiles({text, CudaLanguage::kCuda, {"-DN=1"}}, 90), 0);
  EXPECT_EQ(compiles({text, CudaLanguage::kCuda, {"-DN=1"}}, 80), 1);
  EXPECT_EQ(compiles({text, CudaLanguage::kCuda, {"-DN=2"}}, 90), 1);
  EXPECT_EQ(compiles(ptxFill(), 90), 1);
  cache.setDumpDirectory("");
  EXPECT_EQ(compiles(nvvmFill(), 90), 0);
  fs::remove(directory);
  EXPECT_THROW(cache.setDumpDirectory("/dev/null/below"), ArgumentError);
}

// The dump's file is a pipe that fills up, which holds that compilation for as long as we like.
TEST(ImageCache, ServesOtherSourcesDuringACompilation) {
  namespace fs = std::filesystem;
  const fs::path directory = testing::TempDir() + "wigwag-pipe-" + std::to_string(getpid());
  const CudaSource slow{std::string(1 << 20, ' '), CudaLanguage::kPtx};
  ImageCache rehearsal;
  rehearsal.setDumpDirectory(directory);
  rehearsal.get(slow, 90);
  const fs::path path = *fs::directory_iterator(directory);
  fs::remove(path);
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);

  ImageCache cache;
  cache.setDumpDirectory(directory);
  const auto get = [&](const CudaSource& source) {
    return std::async(std::launch::async, [&cache, source] { return &cache.get(source, 90); });
  };
  auto first = get(slow);
  std::ifstream pipe(path);
  auto same = get(slow);
  auto other = get(ptxFill());
  EXPECT_EQ(other.wait_for(std::chrono::seconds(30)), std::future_status::ready);
  EXPECT_EQ(std::string(std::istreambuf_iterator<char>(pipe), {}).size(), slow.text.size());
  EXPECT_EQ(first.get(), same.get());
  other.get();
  fs::remove_all(directory);
}

TEST(Platform, RefusesACopyThatLeavesItsBuffers) {
  std::array<int, 4> small{};
  std::array<int, 8> large{};
  const auto copy = [&](Buffer to, std::size_t at, Buffer from, std::size_t start,
                        std::size_t bytes) {
    return [=] { CudaPlatform::get().copy(to, at, from, start, bytes, nullptr); };
  };
  const auto refuses = [](const char* why) { return ThrowsMessage<ArgumentError>(HasSubstr(why)); };
  EXPECT_THAT(copy(std::span(small), 1, std::span(large), 0, 16),
              refuses("destination, which has 16"));
  EXPECT_THAT(copy(std::span(small), 0, std::span(large), 17, 16), refuses("source, which has 32"));
  EXPECT_THAT(copy(std::span(small), SIZE_MAX, std::span(large), 0, 2), refuses("destination"));
  EXPECT_THAT(copy(std::span(small), 2, std::span(large), 2, SIZE_MAX), refuses("destination"));
  EXPECT_THAT(copy(std::span(large), 4, std::span(large), 0, 8), refuses("overlap"));
  EXPECT_THAT(copy({nullptr, 4, DataType::kInt32}, 0, std::span(large), 0, 8), refuses("null"));
  EXPECT_NO_THROW(copy(std::span(small), 16, std::span(large), 32, 0)());
}

TEST(Platform, SaysWhyItHasNoDevices) {
  CudaPlatform& platform = CudaPlatform::get();
  if (platform.deviceCount() > 0) GTEST_SKIP() << "there is a GPU";
  EXPECT_THAT(platform.whyNoDevices(), HasSubstr("needs a GPU"));
  const auto saysWhy = ThrowsMessage<CudaError>(HasSubstr("needs a GPU"));
  EXPECT_THAT([&] { platform.name(0); }, saysWhy);
  EXPECT_THAT([&] { platform.allocateManaged(0, 8); }, saysWhy);
  EXPECT_THAT([&] { platform.compile(0, ptxFill()); }, saysWhy);
  EXPECT_THAT([&] { platform.synchronize(0); }, saysWhy);
  EXPECT_THAT([] { CudaManagedDescriptor(); }, saysWhy);
}

}  // namespace
}  // namespace wigwag::test
