#pragma once

#include <wigwag/options.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <tuple>
#include <vector>

#include "algorithms/schedule/geometry.h"
#include "communicator/call/call.h"
#include "communicator/call/layout.h"
#include "communicator/engines/peer_mappings.h"
#include "communicator/engines/shm_buffer.h"
#include "communicator/engines/single_copy_tuner.h"
#include "core/shared_buffers.h"

namespace wigwag::detail::engines {

// Runs a large call of an `ShmOperation` with no staging: each rank reads the others' buffers where
// they lie. It maps those that are `SharedBuffer`s, and has the kernel copy from the others, which
// does not serve a reduction. No rank writes to another's memory. The steps are:
//
// 1. Each rank offers its buffers. From the same offers, all decide alike whether to go on.
// 2. Before a reduction, which may overwrite its input, each says whether it has mapped them.
// 3. Each reads a slice in a step, and says whether it could. If any could not, the inputs are
//    still intact, and all stage the call.
// 4. In a last step, each says that it has seen all the others finish reading. So it was alive and
//    in the call all the while, and nobody has read a buffer that its caller had taken back.
class SingleCopy {
 public:
  // What this rank takes from one rank's input, its own too.
  struct Read {
    std::size_t offsetInInput = 0;
    schedule::Extent ofOutput;
  };

  // The last two hand the call back, to be staged in one of the `SingleCopyTuner`'s ways.
  enum class Outcome : std::uint8_t { kContinues, kDone, kIsStaged, kIsStagedInMemory };

  // `id` is that of this rank's mesh.
  SingleCopy(ShmBuffer& buffer, PeerMappings& mappings, std::uint64_t id, int rank, int size,
             const Options& options);

  // Whether to `start` a call. All ranks get the same answer. `longest` is the most that any rank
  // takes from another.
  bool isWorthOffering(const call::Call& call, std::size_t longest) {
    return longest >= kLeastBytes && mayServe(call, longest);
  }

  // The caller fills it in for each rank before `start`, except in an allreduce.
  Read& readFrom(int rank) {
    reads_.resize(static_cast<std::size_t>(size_));
    return reads_[rank];
  }
  // `parts` says what each rank takes of this one's input, unless all take the whole.
  void start(const call::Call& call, std::size_t inputBytes, std::size_t longest,
             const call::Layout* parts = nullptr);

  // Before a step is published, and once it is complete.
  void put();
  Outcome get();

  // The call has ended, in either way.
  void finish() noexcept;
  void cancel() noexcept;

 private:
  // A system call for fewer costs more than the copy that it saves.
  static constexpr std::size_t kLeastBytes = std::size_t{8} << 10;

  enum class Phase : std::uint8_t { kOffer, kMap, kRead, kConfirm };

  struct Offer {
    std::uint64_t id = 0;
    os::PeerProcess process;
    std::uintptr_t input = 0;  // 0 if there is none
    SharedLocation sharedInput;
    SharedLocation sharedOutput;  // of an allreduce
    Clock::duration timeOfLastCall{};
    bool isPlain = false;  // nothing is strided or has to be scaled
    bool canReadPrivate = false;
  };

  // Where this rank sees another's buffers, or null.
  struct Mapped {
    const std::byte* input = nullptr;
    const std::byte* output = nullptr;
  };

  // The collective, whether all its buffers are shared, and the logarithm of its size.
  using Kind = std::tuple<Collective, bool, int>;

  bool mayServe(const call::Call& call, std::size_t longest);
  void putOffer();
  Outcome getOffers();
  void recordLastCall();
  Offer offerOfThisRank() const;
  void planSteps();

  void touchInput(std::size_t step) const;
  void checkStillShared() const;
  bool mapBuffers();
  bool copySlice();
  void reduceSlice(std::byte* target, schedule::Extent ofInput);
  void allreduceSlice();
  bool isAllreduce() const { return call_->signature.collective == Collective::kAllreduce; }
  bool reduces() const { return detail::reduces(call_->signature.collective); }

  ShmBuffer& buffer_;
  PeerMappings& mappings_;
  const std::uint64_t id_;
  const int rank_;
  const int size_;
  const LogLevel log_;
  const os::PeerProcess self_ = os::PeerProcess::self();
  bool canReadPrivate_;  // the user allows it, and the kernel has never refused

  // Only the offers feed these, so they are the same on all ranks.
  std::map<Kind, SingleCopyTuner> tuners_;
  struct {
    SingleCopyTuner* tuner = nullptr;  // null if the call had no choice
    Kind kind;
    std::size_t bytes = 0;
  } chosen_;
  Clock::time_point chosenAt_;
  Clock::duration timeOfLastCall_{};

  const call::Call* call_ = nullptr;
  std::vector<Read> reads_;
  const call::Layout* parts_ = nullptr;
  std::size_t inputBytes_ = 0;
  std::size_t longest_ = 0;
  std::vector<Offer> offers_;
  std::vector<Mapped> mapped_;
  std::vector<PeerMappings::Mapping> inUse_;
  std::vector<const void*> sources_;
  Phase phase_ = Phase::kOffer;
  bool hasFailed_ = false;
  std::size_t sliceBytes_ = 0;
  std::size_t step_ = 0;
  std::size_t steps_ = 0;
};

}  // namespace wigwag::detail::engines
