#include "communicator/engines/single_copy.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/collective.h"
#include "core/log.h"

namespace wigwag::detail::engines {
namespace {

using schedule::Extent;
using Way = SingleCopyTuner::Way;

// A rank copies about this much in a step, so that one which has nothing to read still sees the
// call move.
constexpr std::size_t kStepBytes = std::size_t{2} << 20;
// With many ranks a step is longer, so that each system call still copies this much.
constexpr std::size_t kLeastSliceBytes = std::size_t{256} << 10;
// The offers take a step, which is the slower the more ranks there are. The reads must outweigh it.
constexpr std::size_t kLeastReadPerRank = std::size_t{16} << 10;

}  // namespace

SingleCopy::SingleCopy(ShmBuffer& buffer, PeerMappings& mappings, std::uint64_t id, int rank,
                       int size, const Options& options)
    : buffer_(buffer),
      mappings_(mappings),
      id_(id),
      rank_(rank),
      size_(size),
      log_(options.log),
      canReadPrivate_(options.processVmReadv) {}

bool SingleCopy::mayServe(const call::Call& call, std::size_t longest) {
  const CollectiveTraits& traits = traitsOf(call.signature.collective);
  const int sources = traits.input == BufferShape::kWholeAtRoot ? 1 : size_ - 1;
  if (longest * sources < kLeastReadPerRank * size_) return false;
  // A program with no shared buffers should not pay a step for each reduction.
  if (!traits.reduces || buffer_.hasSeenSharedBuffer()) return true;
  if (call.array == nullptr && locateShared(call.input, 1)) buffer_.noteSharedBuffer();
  return false;
}

void SingleCopy::start(const call::Call& call, std::size_t inputBytes, std::size_t longest,
                       const call::Layout* parts) {
  call_ = &call;
  parts_ = parts;
  inputBytes_ = inputBytes;
  longest_ = longest;
  phase_ = Phase::kOffer;
  hasFailed_ = false;
  planSteps();
}

void SingleCopy::put() {
  switch (phase_) {
    case Phase::kOffer:
      return putOffer();
    case Phase::kRead:
      if (isAllreduce()) {
        allreduceSlice();
      } else if (reduces()) {
        const Read& own = reads_[rank_];
        const Extent slice = own.ofOutput.slice(step_, sliceBytes_);
        reduceSlice(call_->output + slice.offset, {own.offsetInInput + slice.offset, slice.bytes});
      } else {
        hasFailed_ = !copySlice();
        touchInput(step_ + 1);
      }
      break;
    case Phase::kMap:
      break;
    case Phase::kConfirm:
      checkStillShared();
      break;
  }
  *buffer_.ownMessage() = std::byte{hasFailed_};
}

SingleCopy::Outcome SingleCopy::get() {
  if (phase_ == Phase::kOffer) return getOffers();
  if (phase_ == Phase::kConfirm) return Outcome::kDone;
  for (int rank = 0; rank < size_; ++rank)
    hasFailed_ = hasFailed_ || (rank != rank_ && *buffer_.peerMessage(rank) != std::byte{0});
  if (hasFailed_) {
    chosen_.tuner->noteRefusal();
    return Outcome::kIsStaged;
  }
  if (std::exchange(phase_, Phase::kRead) == Phase::kRead && ++step_ == steps_)
    phase_ = Phase::kConfirm;
  return Outcome::kContinues;
}

// An owner may have been lost just before this call mapped its buffer.
void SingleCopy::cancel() noexcept {
  inUse_.clear();
  for (const Offer& offer : offers_) mappings_.drop(offer.id);
}

void SingleCopy::finish() noexcept {
  inUse_.clear();
  if (chosen_.tuner != nullptr) timeOfLastCall_ = Clock::now() - chosenAt_;
}

void SingleCopy::putOffer() {
  static_assert(sizeof(Offer) <= ShmBuffer::kMessageBytes && std::is_trivially_copyable_v<Offer>);
  offers_.resize(static_cast<std::size_t>(size_));
  offers_[rank_] = offerOfThisRank();
  if (!reduces()) touchInput(0);
  std::memcpy(buffer_.ownMessage(), &offers_[rank_], sizeof(Offer));
}

SingleCopy::Offer SingleCopy::offerOfThisRank() const {
  Offer offer{id_, self_, 0, {}, {}, timeOfLastCall_, false, canReadPrivate_};
  offer.isPlain = call_->array == nullptr && !call_->reducer.needsPreparing();
  if (!offer.isPlain || inputBytes_ == 0) return offer;
  offer.input = reinterpret_cast<std::uintptr_t>(call_->input);
  offer.sharedInput = locateShared(call_->input, inputBytes_);
  if (isAllreduce() && offer.sharedInput)
    offer.sharedOutput = locateShared(call_->output, inputBytes_);
  return offer;
}

SingleCopy::Outcome SingleCopy::getOffers() {
  bool isPlain = true;
  bool sharesPids = true;
  bool isShared = true;
  bool canReadPrivate = !reduces();
  for (int rank = 0; rank < size_; ++rank) {
    Offer& offer = offers_[rank];
    if (rank != rank_) std::memcpy(&offer, buffer_.peerMessage(rank), sizeof offer);
    isPlain = isPlain && offer.isPlain;
    sharesPids = sharesPids && offer.process.sharesPidsWith(self_);
    isShared =
        isShared && (offer.input == 0 || (isAllreduce() ? offer.sharedOutput : offer.sharedInput));
    canReadPrivate = canReadPrivate && offer.canReadPrivate;
  }
  recordLastCall();
  const bool isPossible = sharesPids && (isShared || canReadPrivate);
  if (!isPlain || (reduces() && !isPossible)) return Outcome::kIsStaged;

  const Kind kind{call_->signature.collective, isShared, std::bit_width(longest_)};
  SingleCopyTuner& tuner =
      tuners_.try_emplace(kind, reduces() ? Way::kStaged : Way::kStagedInMemory).first->second;
  if (!isPossible) tuner.noteRefusal();
  chosen_ = {&tuner, kind, longest_};
  chosenAt_ = Clock::now();
  if (tuner.choice() == Way::kStaged) return Outcome::kIsStaged;
  if (tuner.choice() == Way::kStagedInMemory) return Outcome::kIsStagedInMemory;
  hasFailed_ = !mapBuffers();
  phase_ = reduces() || hasFailed_ ? Phase::kMap : Phase::kRead;
  return Outcome::kContinues;
}

// A call's time is that of its slowest rank, from when all had come. It is known only now.
void SingleCopy::recordLastCall() {
  SingleCopyTuner* const tuner = std::exchange(chosen_.tuner, nullptr);
  if (tuner == nullptr) return;
  const Clock::duration time = std::ranges::max(offers_, {}, &Offer::timeOfLastCall).timeOfLastCall;
  tuner->record(secondsOf(time) / static_cast<double>(chosen_.bytes));
  if (rank_ != 0 || !tuner->hasJustDecided()) return;
  log(log_, LogLevel::kDebug,
      "{} in parts of {} KiB of {} memory: a single copy is {:.2f} times as fast as staging{}",
      nameOf(std::get<Collective>(chosen_.kind)), chosen_.bytes >> 10,
      std::get<bool>(chosen_.kind) ? "shared" : "private", tuner->speedup(),
      tuner->staging() == Way::kStagedInMemory ? " with non-temporal stores" : "");
}

void SingleCopy::planSteps() {
  step_ = 0;
  if (isAllreduce()) {
    // The results of a step should still be in their owners' caches when the next reads them.
    const schedule::HostSlicing slicing{call_->elementSize, buffer_.caches().second / 2};
    const schedule::TwoShot twoShot = slicing.twoShot(size_, longest_);
    sliceBytes_ = twoShot.sliceBytes;
    steps_ = twoShot.steps();
    return;
  }
  const bool hasOneInput = traitsOf(call_->signature.collective).input == BufferShape::kWholeAtRoot;
  const std::size_t inputs = hasOneInput ? 1 : size_;
  sliceBytes_ = schedule::wholeElementsWithin(std::max(kLeastSliceBytes, kStepBytes / inputs),
                                              reduces() ? call_->elementSize : 1);
  steps_ = schedule::divideRoundingUp(longest_, sliceBytes_);
}

void SingleCopy::touchInput(std::size_t step) const {
  if (offers_[rank_].input == 0 || offers_[rank_].sharedInput) return;
  for (int rank = 0; rank < (parts_ != nullptr ? size_ : 1); ++rank) {
    if (parts_ != nullptr && rank == rank_) continue;
    const Extent part = parts_ != nullptr ? (*parts_)[rank] : Extent{0, inputBytes_};
    const Extent slice = part.slice(step, sliceBytes_);
    os::touchPages({call_->input + slice.offset, slice.bytes});
  }
}

void SingleCopy::checkStillShared() const {
  detail::checkStillShared(offers_[rank_].sharedInput, call_->input, inputBytes_);
  detail::checkStillShared(offers_[rank_].sharedOutput, call_->output, inputBytes_);
}

bool SingleCopy::mapBuffers() {
  mapped_.assign(static_cast<std::size_t>(size_), {});
  mapped_[rank_] = {call_->input, call_->output};
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_ || (!isAllreduce() && reads_[rank].ofOutput.bytes == 0)) continue;
    const Offer& offer = offers_[rank];
    const auto map = [&](const SharedLocation& location, const std::byte*& pointer) {
      if (!location) return true;
      const auto& mapping =
          inUse_.emplace_back(mappings_.find(offer.id, offer.process, location.file));
      if (mapping) pointer = mapping->data() + location.offset;
      return mapping != nullptr;
    };
    if (!map(offer.sharedInput, mapped_[rank].input) ||
        !map(offer.sharedOutput, mapped_[rank].output))
      return false;
  }
  return true;
}

bool SingleCopy::copySlice() {
  std::size_t bufferBytes = traitsOf(call_->signature.collective).exchanges() ? inputBytes_ : 0;
  for (const Read& read : reads_) bufferBytes += read.ofOutput.bytes;
  for (int distance = 0; distance < size_; ++distance) {
    const int rank = schedule::RankOrder{size_}.peer(rank_, distance);
    const Read& read = reads_[rank];
    const Extent slice = read.ofOutput.slice(step_, sliceBytes_);
    if (slice.bytes == 0) continue;
    std::byte* const target = call_->output + slice.offset;
    const std::size_t offset = read.offsetInInput + step_ * sliceBytes_;
    if (const std::byte* const input = mapped_[rank].input) {
      call::copyAt(target, input + offset, slice.bytes, buffer_.outgrowsCaches(bufferBytes));
    } else if (!offers_[rank].process.read(target, offers_[rank].input + offset, slice.bytes)) {
      canReadPrivate_ = false;  // the kernel may log each refusal
      return false;
    }
  }
  return true;
}

void SingleCopy::reduceSlice(std::byte* target, Extent ofInput) {
  if (ofInput.bytes == 0) return;
  sources_.clear();
  for (int position = 0; position < size_; ++position)
    sources_.push_back(mapped_[schedule::RankOrder{size_}.contributor(position)].input +
                       ofInput.offset);
  call_->reducer.combine(target, sources_, ofInput.bytes / call_->elementSize, /*finishes=*/true);
}

// In place, a result overwrites a slice that only its owner reads, and the owner has done so by
// then.
void SingleCopy::allreduceSlice() {
  const schedule::TwoShot twoShot{{size_}, longest_, sliceBytes_};
  for (int distance = 1; distance < size_ && step_ > 0; ++distance) {
    const int owner = twoShot.peer(rank_, distance);
    const Extent done = twoShot.result(step_ - 1, owner).data;
    call::copyBytes(call_->output + done.offset, mapped_[owner].output + done.offset, done.bytes);
  }
  const Extent own = twoShot.contribution(step_, rank_).data;
  reduceSlice(call_->output + own.offset, own);
}

}  // namespace wigwag::detail::engines
