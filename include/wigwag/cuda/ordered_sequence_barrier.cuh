#pragma once

// Device code, for compute capability 8.0 and later. On an older GPU it traps.

namespace wigwag {

/// Lets the groups of threads of a block enter a section one at a time, in a fixed order.
///
/// Every thread calls `wait` before the section and `arrive` after it, round after round. Round r
/// uses stage r % Stages. In each stage group 0 enters, then group 1, and so on, and then group 0
/// again; a group sees all that the ones before it wrote. Stages do not hold each other up, so
/// group 0 can be up to `Stages` rounds ahead of the last group: give each stage its own data.
///
/// A group only ever waits for a smaller (round, group), so there is no deadlock as long as all
/// groups make the same number of rounds.
template <int Stages, int Groups>
class OrderedSequenceBarrier {
 public:
  static_assert(Stages >= 1 && Groups >= 1);

  /// Declare it `__shared__`. It serves one barrier.
  struct Storage {
    unsigned long long mbarriers[Stages][Groups];
  };

  /// All threads of the block call this together, as they would `__syncthreads`. This one belongs
  /// to `group`, and each group has `groupThreads`.
  __device__ OrderedSequenceBarrier(Storage& storage, int group, int groupThreads)
      : first_(static_cast<unsigned>(__cvta_generic_to_shared(&storage))),
        group_(group),
        // A new mbarrier counts as having ended a phase of parity 1, which lets group 0 start.
        parity_(group == 0 ? 1 : 0) {
    if (threadIdx.x == 0 && threadIdx.y == 0 && threadIdx.z == 0) {
      for (int i = 0; i < Stages * Groups; ++i) initialise(first_ + i * kBytes, groupThreads);
    }
    __syncthreads();
  }

  /// The stage of this thread's present round.
  __device__ int stage() const { return stage_; }

  /// Returns when it is this group's turn. Acquires: pairs with `arrive` in the group before.
  __device__ void wait() const {
    while (!tryWait()) {
    }
  }

  /// Whether it is this group's turn, after a short wait at most: for a loop with a deadline.
  __device__ bool tryWait() const {
    unsigned isTurn = 0;
#if __CUDA_ARCH__ >= 900
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(isTurn)
        : "r"(mbarrierOf(group_)), "r"(parity_)
        : "memory");
#elif __CUDA_ARCH__ >= 800
    asm volatile(
        "{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
        : "=r"(isTurn)
        : "r"(mbarrierOf(group_)), "r"(parity_)
        : "memory");
#endif
    return isTurn != 0;
  }

  /// Ends this thread's round. The next group's turn comes when all of this group have called.
  __device__ void arrive() {
#if __CUDA_ARCH__ >= 800
    const unsigned next = mbarrierOf(group_ + 1 == Groups ? 0 : group_ + 1);
    asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(next)
                 : "memory");
#endif
    if (++stage_ < Stages) return;
    stage_ = 0;
    parity_ ^= 1;
  }

 private:
  static constexpr unsigned kBytes = sizeof(unsigned long long);

  __device__ static void initialise([[maybe_unused]] unsigned mbarrier,
                                    [[maybe_unused]] int arrivals) {
#if __CUDA_ARCH__ >= 800
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(mbarrier), "r"(arrivals) : "memory");
#else
    __trap();
#endif
  }

  __device__ unsigned mbarrierOf(int group) const {
    return first_ + (stage_ * Groups + group) * kBytes;
  }

  unsigned first_;
  int group_;
  unsigned parity_;
  int stage_ = 0;
};

}  // namespace wigwag
