// Usage: reduction_speed threads|processes
//
// Times allreduces between two ranks on one GPU: the built-in sum, two compiled reductions, and the
// sum of strided arrays. A wrong result fails the program.

#include <sys/wait.h>
#include <unistd.h>
#include <wigwag/cuda.h>

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <future>

namespace {

using namespace wigwag;

struct Candidate {
  float value;
  int index;
};

constexpr const char* kArgmax = R"(
struct Candidate { float value; int index; };
__device__ Candidate combine(Candidate a, Candidate b) { return b.value > a.value ? b : a; })";

constexpr const char* kLogSumExp = R"(
__device__ float combine(float a, float b) { return fmaxf(a, b) + log1pf(expf(-fabsf(a - b))); })";

float valueAt(int rank, std::size_t i) { return static_cast<float>(i * (rank + 2) % 7); }

class Stopwatch {
 public:
  Stopwatch(Communicator& world, std::size_t bytes)
      : gpu(world), world_(world), memory_(2 * bytes) {}

  // The best of several rounds, in microseconds a call. The first call's result is checked.
  template <class T, class Make, class IsRight, class Call>
  double time(std::size_t count, Make make, IsRight isRight, Call call) {
    std::vector<T> values(count);
    for (std::size_t i = 0; i < count; ++i) values[i] = make(i);
    const std::span data(static_cast<T*>(memory_.data()), count);
    CudaPlatform::get().copy(data, 0, std::span(values), 0, data.size_bytes(), *stream);
    stream.synchronize();
    world_.barrier();
    call(data);
    stream.synchronize();
    CudaPlatform::get().copy(std::span(values), 0, data, 0, data.size_bytes(), *stream);
    stream.synchronize();
    for (std::size_t i = 0; i < count; ++i) {
      if (!isRight(i, values[i])) throw Error("element " + std::to_string(i) + " is wrong");
    }

    constexpr int kCalls = 12;  // few enough for the sums to stay finite
    std::chrono::duration<double, std::micro> best = std::chrono::hours(1);
    for (int round = 0; round < 7; ++round) {
      world_.barrier();
      const auto began = std::chrono::steady_clock::now();
      for (int i = 0; i < kCalls; ++i) call(data);
      stream.synchronize();
      best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - began);
    }
    gpu.check();
    return best.count() / kCalls;
  }

  CudaStream stream;
  CudaCommunicator gpu;

 private:
  Communicator& world_;
  CudaDeviceBuffer memory_;
};

void measure(Communicator& world, std::size_t bytes) {
  const Reduction argmax = compileReduction<Candidate>(kArgmax);
  const Reduction logSumExp = compileReduction<float>(kLogSumExp);
  Stopwatch watch(world, bytes);
  const std::size_t count = bytes / sizeof(float);
  const auto own = [&](std::size_t i) { return valueAt(world.rank(), i); };
  const auto sumAt = [](std::size_t i) { return valueAt(0, i) + valueAt(1, i); };
  const auto with = [&](const Reduction& op) {
    return [&watch, op](Buffer data) { watch.gpu.allreduce(data, *watch.stream, op); };
  };

  const double sum = watch.time<float>(
      count, own, [&](std::size_t i, float got) { return got == sumAt(i); }, with({}));
  const double best = watch.time<Candidate>(
      count / 2, [&](std::size_t i) { return Candidate{own(i), world.rank()}; },
      [](std::size_t i, Candidate got) {
        const int winner = valueAt(1, i) > valueAt(0, i) ? 1 : 0;
        return got.index == winner && got.value == valueAt(winner, i);
      },
      with(argmax));
  const double soft = watch.time<float>(
      count, own,
      [](std::size_t i, float got) {
        return std::abs(got - std::log(std::exp(valueAt(0, i)) + std::exp(valueAt(1, i)))) < 1e-5;
      },
      with(logSumExp));
  const double strided = watch.time<float>(
      2 * count, own,
      [&](std::size_t i, float got) { return got == (i % 2 == 0 ? sumAt(i) : own(i)); },
      [&](std::span<float> data) {
        watch.gpu.allreduceArray(ArrayDescriptor::of(data.data(), {{count, 8}}), *watch.stream);
      });
  if (world.rank() != 0) return;
  std::printf(
      "%6zu KiB: sum %.1f us, argmax %.1f (%.0f%% of its speed), log-sum-exp %.1f (%.0f%%), "
      "sum of every other float %.1f\n",
      bytes >> 10, sum, best, 100 * sum / best, soft, 100 * sum / soft, strided);
}

int runRank(const std::string& directory, int rank) try {
  Communicator world(std::make_shared<FileStore>(directory), rank, 2);
  for (const std::size_t kibibytes : {4, 64 << 10}) measure(world, kibibytes << 10);
  return 0;
} catch (const Error& error) {
  std::fprintf(stderr, "reduction_speed: %s\n", error.what());
  return 1;
}

}  // namespace

int main(int count, char** arguments) {
  const std::string kind = count == 2 ? arguments[1] : "";
  std::string directory = std::filesystem::temp_directory_path() / "wigwag-XXXXXX";
  if ((kind != "threads" && kind != "processes") || mkdtemp(directory.data()) == nullptr) {
    std::fprintf(stderr, "usage: reduction_speed threads|processes\n");
    return 2;
  }
  const pid_t child = kind == "processes" ? fork() : -1;
  if (child == 0) return runRank(directory, 1);
  std::future<int> other = std::async(std::launch::async, [&] {
    int status = 1;
    if (child < 0) return runRank(directory, 1);
    waitpid(child, &status, 0);
    return status;
  });
  const int failures = runRank(directory, 0) + other.get();
  std::filesystem::remove_all(directory);
  return failures == 0 ? 0 : 1;
}
