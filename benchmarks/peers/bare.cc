// An estimate of what the hardware allows: a float32 sum through shared memory that only spins,
// checks nothing and handles no failure.

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <random>
#include <system_error>

#include "benchmarks/contender.h"

namespace wigwag::bench {
namespace {

constexpr std::size_t kPiece = std::size_t{64} << 10;  // floats; a longer buffer goes in pieces
constexpr std::size_t kTiny = 14;                      // floats that fit beside the flag

// Written by one rank. It has two, used in turn: by the time that it comes back to one, every rank
// has raised a later flag, and so has finished reading.
struct Slot {
  alignas(128) std::atomic<std::uint64_t> step;
  std::array<float, kTiny> tiny;
  alignas(128) std::array<float, kPiece> piece;

  float* data(std::size_t count) { return count <= kTiny ? tiny.data() : piece.data(); }
};

#if defined(__x86_64__)
__attribute__((target_clones("avx512f", "avx2", "default")))
#endif
void add(float* sum, const float* a, const float* b, std::size_t count) {
#pragma omp simd
  for (std::size_t i = 0; i < count; ++i) sum[i] = a[i] + b[i];
}

struct Unmap {
  std::size_t bytes;
  void operator()(Slot* slots) const { munmap(slots, bytes); }
};

std::unique_ptr<Slot[], Unmap> mapSlots(const Job& job) {
  const std::size_t bytes = 2 * sizeof(Slot) * job.size;
  const std::string name =
      job.exchange("/wigwag-bench-" + std::to_string(std::random_device()()))[0];
  int file = job.rank == 0 ? shm_open(name.c_str(), O_RDWR | O_CREAT | O_EXCL, 0600) : -1;
  job.exchange("created");
  if (job.rank != 0) file = shm_open(name.c_str(), O_RDWR, 0);
  int error = file < 0 ? errno : posix_fallocate(file, 0, static_cast<off_t>(bytes));
  job.exchange("opened");
  if (job.rank == 0 && file >= 0) shm_unlink(name.c_str());

  void* memory = MAP_FAILED;
  if (error == 0) {
    memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    error = errno;
  }
  if (file >= 0) close(file);
  if (memory == MAP_FAILED) {
    throw std::system_error(error, std::generic_category(),
                            "--peer bare needs all ranks on one host, and room in /dev/shm");
  }
  return {static_cast<Slot*>(memory), Unmap{bytes}};
}

class Bare final : public Contender {
 public:
  explicit Bare(const Job& job) : rank_(job.rank), size_(job.size), slots_(mapSlots(job)) {}

  std::string name() const override { return "bare"; }
  std::string version() const override { return "a spinning loop over shared memory"; }

  // Keeps whichever of the two methods rank 0 finds faster.
  std::string prepare(const Call& call) override {
    if (call.collective != Collective::kAllreduce || call.type != DataType::kFloat32 ||
        call.op != ReduceOp::kSum) {
      return "it has only the allreduce that sums float32";
    }
    count_ = call.inputCount;
    std::vector<float> zeros(std::min(count_, 64 * kPiece));
    std::array<double, 2> least = {1e9, 1e9};
    for (std::size_t turn = 0; turn < 8; ++turn) {
      isTwoShot_ = turn % 2 == 1;
      barrier();
      const auto start = std::chrono::steady_clock::now();
      for (int i = 0; i < (count_ < kPiece ? 8 : 1); ++i) {
        allreduce(zeros.data(), zeros.data(), zeros.size());
      }
      const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
      least[turn % 2] = std::min(least[turn % 2], took.count());
    }
    float vote = rank_ == 0 && least[1] < least[0] ? 1 : 0;
    oneShot(&vote, &vote, 1);
    isTwoShot_ = vote > 0;
    return {};
  }

  void run(void* input, void* output) override {
    allreduce(static_cast<const float*>(input), static_cast<float*>(output), count_);
  }

  void barrier() override {
    nextSlot();
    meet();
  }

 private:
  void allreduce(const float* input, float* output, std::size_t count) {
    for (std::size_t done = 0; done < count; done += kPiece) {
      const std::size_t piece = std::min(kPiece, count - done);
      if (isTwoShot_) {
        twoShot(input + done, output + done, piece);
      } else {
        oneShot(input + done, output + done, piece);
      }
    }
  }

  // Every rank adds up everything.
  void oneShot(const float* input, float* output, std::size_t count) {
    std::copy_n(input, count, nextSlot().data(count));
    meet();
    sum(input, output, 0, count, count);
  }

  // Every rank adds up its part, then fetches the others' parts.
  void twoShot(const float* input, float* output, std::size_t count) {
    const auto start = [&](int rank) { return count * rank / size_; };
    const std::size_t first = start(rank_);
    const std::size_t last = start(rank_ + 1);
    float* shared = nextSlot().data(count);
    std::copy(input, input + first, shared);
    std::copy(input + last, input + count, shared + last);
    meet();
    sum(input, output, first, last, count);
    std::copy(output + first, output + last, nextSlot().data(count) + first);
    meet();
    for (int rank = 0; rank < size_; ++rank) {
      const float* part = slotOf(rank).data(count);
      if (rank != rank_)
        std::copy(part + start(rank), part + start(rank + 1), output + start(rank));
    }
  }

  void sum(const float* input, float* output, std::size_t first, std::size_t last,
           std::size_t count) {
    for (int rank = 0; rank < size_; ++rank) {
      if (rank == rank_) continue;
      add(output + first, input + first, slotOf(rank).data(count) + first, last - first);
      input = output;
    }
    if (input != output) std::copy(input + first, input + last, output + first);
  }

  Slot& slotOf(int rank) { return slots_[2 * static_cast<std::size_t>(rank) + step_ % 2]; }

  Slot& nextSlot() {
    ++step_;
    return slotOf(rank_);
  }

  void meet() {
    // Release: pairs with the other ranks' acquire below, after which they read this slot.
    slotOf(rank_).step.store(step_, std::memory_order_release);
    for (int rank = 0; rank < size_; ++rank) {
      while (rank != rank_ && slotOf(rank).step.load(std::memory_order_acquire) < step_) {
      }
    }
  }

  int rank_;
  int size_;
  std::unique_ptr<Slot[], Unmap> slots_;
  std::uint64_t step_ = 0;
  std::size_t count_ = 0;
  bool isTwoShot_ = false;
};

}  // namespace
}  // namespace wigwag::bench

wigwag::bench::Contender* wigwagBenchPeer(const wigwag::bench::Job& job) {
  return new wigwag::bench::Bare(job);
}
