#include "communicator/engines/shm_operation.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace wigwag::detail::engines {
namespace {

using progress::Progress;
using schedule::Extent;
using schedule::StagedSlice;

// Long enough for the processor's own prefetching to get going.
constexpr int kLongSlice = 16 << 10;

// A broadcast's readers work while its root fills the next slice, so it pays to have several. A
// single reader gains more from long copies. With more readers each step's barrier is slower, so
// the shortest slice is longer.
constexpr std::size_t broadcastSliceBytes(std::size_t bytes, int ranks) {
  const std::size_t shortest = ranks == 2 ? 16 << 10 : 64 << 10;
  const std::size_t slices = ranks == 2 ? 2 : 8;
  return std::max(shortest, schedule::roundUp(bytes / slices, os::kCacheLine));
}

// Even an empty call takes a step, in which the ranks compare their calls.
constexpr std::size_t stepsFor(std::size_t bytes, std::size_t sliceBytes) {
  return bytes <= sliceBytes ? 1 : schedule::divideRoundingUp(bytes, sliceBytes);
}

}  // namespace

ShmOperation::Limits::Limits(const ShmBuffer& buffer, int size) {
  const os::CacheSizes caches = buffer.caches();
  const auto others = static_cast<std::size_t>(size - 1);
  // Two steps' worth of the buffer, both slots and what is read of the others' should stay in L2.
  // With many ranks a step has a slower barrier and more slices, so it may be larger.
  step = std::clamp<std::size_t>(size * kLongSlice, caches.second / 8, caches.second / 4);
  step = std::min(step, buffer.slotBytes());
  // One shot saves a step, but each rank reads and reduces every other's whole buffer. Between two
  // ranks that is no more than two shots read, so only the arithmetic counts.
  costlyOneShot =
      std::max(ShmBuffer::kInlineBytes, std::min<std::size_t>(step, caches.first / 5 / others));
  oneShot = size == 2 ? step : costlyOneShot;
  // Asking for more only stalls, as a core has few misses under way at once.
  peerPrefetch = std::max<std::size_t>(os::kCacheLine, caches.first / 16 / others);
  ownPrefetch = caches.first / 2;
  // Beyond a few lines, the writer loses more time than its reader gains.
  demoted = size == 2 ? 16 * os::kCacheLine : 0;
}

ShmOperation::ShmOperation(ShmBuffer buffer, PeerMappings& mappings, fault::GroupHealth& health,
                           const Options& options)
    : buffer_(std::move(buffer)),
      health_(health),
      rank_(health.roster().rank),
      size_(health.roster().size()),
      limits_(buffer_, size_),
      singleCopy_(buffer_, mappings, health.roster().member(rank_).id, rank_, size_, options) {}

void ShmOperation::start(const call::Call& call, std::uint64_t sequence) {
  call_ = &call;
  traits_ = traitsOf(call.signature.collective);
  hasOutput_ = traits_.output != BufferShape::kWholeAtRoot || rank_ == call.signature.root;
  sequence_ = sequence;
  stamp_ = call.shownSignature().stamp(sequence);
  bytes_ = call.signature.count * call.elementSize;
  step_ = 0;
  wasOffered_ = isSingleCopy_ = stagesInMemory_ = isPublished_ = false;
  // Not by the traits: a collective with the buffers of one of these need not have its result.
  switch (call.signature.collective) {
    case Collective::kAllreduce:
    case Collective::kReduce:
      return startReduction();
    case Collective::kBroadcast:
    case Collective::kBarrier:
      return startShared(bytes_, std::min(limits_.step, broadcastSliceBytes(bytes_, size_)));
    case Collective::kAllgather:
    case Collective::kGather:
      cutIntoParts();
      return startShared(layout_.longest(), limits_.step);
    case Collective::kReduceScatter:
    case Collective::kScatter:
    case Collective::kAlltoall:
      cutIntoParts();
      return startExchange(layout_.longest());
    case Collective::kAlltoallv:
      cutIntoParts();
      return startCounts();
  }
}

Progress ShmOperation::advance() {
  if (hasFault_) return Progress::kStalled;
  const bool usesSlots = filled_ > ShmBuffer::kInlineBytes && !isSingleCopy_;
  const bool publishes = !std::exchange(isPublished_, true);
  if (publishes) {
    isSingleCopy_ ? singleCopy_.put() : (this->*pattern_.put)();
    buffer_.publish(stamp_, usesSlots);
    prefetched_ = 0;
  }
  const ShmBuffer::Arrival arrival = buffer_.poll();
  if (usesSlots) prefetchPublished();
  if (arrival == ShmBuffer::Arrival::kMismatch) {
    hasFault_ = true;
    health_.suspectMismatch(sequence_, buffer_.firstAwaited());
  }
  if (arrival == ShmBuffer::Arrival::kPending && health_.hasFault()) {
    // The flag is read after the death is known, so it is the last that the rank wrote.
    for (const int dead : health_.deadRanks()) {
      if (!buffer_.hasPublished(dead)) health_.failOnDeath(dead, sequence_);
    }
  }
  if (arrival != ShmBuffer::Arrival::kComplete)
    return publishes ? Progress::kMoved : Progress::kStalled;

  buffer_.disarm();
  isPublished_ = false;
  if (isSingleCopy_) return endSingleCopyStep();
  const bool comparesCounts = pattern_.get == &ShmOperation::getCounts;
  (this->*pattern_.get)();
  if (usesSlots && filled_ <= limits_.ownPrefetch) buffer_.prefetchOwnSlot(filled_);
  if (comparesCounts || ++step_ < steps_) return Progress::kMoved;
  if (wasOffered_) singleCopy_.finish();
  return Progress::kDone;
}

void ShmOperation::offerSingleCopy(std::size_t inputBytes, std::size_t longest,
                                   const call::Layout* parts) {
  wasOffered_ = isSingleCopy_ = true;
  singleCopy_.start(*call_, inputBytes, longest, parts);
}

Progress ShmOperation::endSingleCopyStep() {
  const SingleCopy::Outcome outcome = singleCopy_.get();
  isSingleCopy_ = outcome == SingleCopy::Outcome::kContinues;
  stagesInMemory_ = outcome == SingleCopy::Outcome::kIsStagedInMemory;
  if (outcome != SingleCopy::Outcome::kDone) return Progress::kMoved;
  singleCopy_.finish();
  return Progress::kDone;
}

void ShmOperation::cancel() noexcept {
  buffer_.disarm();
  singleCopy_.cancel();
}

// The slots of the early ranks then arrive during the wait for the late ones, and all at once.
void ShmOperation::prefetchPublished() {
  for (; prefetched_ < buffer_.firstAwaited(); ++prefetched_) {
    if (prefetched_ == rank_) continue;
    const Extent first = (this->*pattern_.firstRead)(prefetched_);
    buffer_.prefetchPeerSlot(prefetched_, filled_, first.slice(0, limits_.peerPrefetch));
  }
}

void ShmOperation::arm(progress::SleepPlan& plan) {
  if (hasFault_) return;
  if (!isPublished_) return plan.stayAwake();
  buffer_.arm(plan);
}

void ShmOperation::cutIntoParts() {
  layout_.assign(call_->counts, call_->signature.count, size_, call_->elementSize);
}

void ShmOperation::stage(std::size_t offsetInSlot, Extent ofInput) const {
  std::byte* const target = buffer_.ownSlot(filled_) + offsetInSlot;
  copyInput(target, ofInput);
  if (filled_ <= limits_.demoted && filled_ > ShmBuffer::kInlineBytes)
    os::demote(target, ofInput.bytes);
}

// Applies the factor of a premultiplied sum on the way.
void ShmOperation::copyInput(std::byte* target, Extent ofInput) const {
  if (call_->reducer.needsPreparing()) {
    call::prepareAt(call_->reducer, target, call_->inputAt(ofInput.offset), ofInput.bytes);
  } else {
    call::copyAt(target, call_->inputAt(ofInput.offset), ofInput.bytes, stagesInMemory_);
  }
}

// Reduces `ofInput` with what each other rank has staged at `offsetInSlot(rank)`.
template <class OffsetInSlot>
void ShmOperation::combine(call::Address target, Extent ofInput, OffsetInSlot offsetInSlot) {
  if (ofInput.bytes == 0) return;
  call::ConstAddress own = call_->inputAt(ofInput.offset);
  if (call_->reducer.needsPreparing()) {
    if (scaled_.size() < ofInput.bytes) scaled_ = std::vector<std::byte>(ofInput.bytes);
    copyInput(scaled_.data(), ofInput);
    own = scaled_.data();
  }
  combiner_.begin();
  for (int position = 0; position < size_; ++position) {
    const int rank = schedule::RankOrder{size_}.contributor(position);
    combiner_.add(rank == rank_ ? own : buffer_.peerSlot(rank, filled_) + offsetInSlot(rank));
  }
  combiner_.combine(call_->reducer, target, ofInput.bytes, /*finishes=*/true);
}

void ShmOperation::startShared(std::size_t longest, std::size_t sliceBytes) {
  sliceBytes_ = sliceBytes;
  filled_ = std::min(sliceBytes, longest);
  steps_ = stepsFor(longest, sliceBytes);
  pattern_ = {&ShmOperation::putShared, &ShmOperation::getShared, &ShmOperation::firstReadOfShared};
  bypassesCaches_ = buffer_.outgrowsCaches(traits_.gathers() ? layout_.total() : bytes_);
  if (!singleCopy_.isWorthOffering(*call_, longest)) return;
  for (int rank = 0; rank < size_; ++rank)
    singleCopy_.readFrom(rank) = {0, hasOutput_ ? outputFrom(rank) : Extent{}};
  offerSingleCopy(outputFrom(rank_).bytes, longest);
}

// Where `rank`'s input goes in the output.
Extent ShmOperation::outputFrom(int rank) const {
  return traits_.gathers() ? partOf(rank) : Extent{0, hasInput(rank) ? bytes_ : 0};
}

Extent ShmOperation::firstReadOfShared(int rank) const {
  return {0, hasOutput_ ? sliceOf(outputFrom(rank)).bytes : 0};
}

void ShmOperation::putShared() {
  const bool isOnlyReader = traits_.output == BufferShape::kWholeAtRoot && hasOutput_;
  if (!isOnlyReader) stage(0, sliceOf({0, outputFrom(rank_).bytes}));
}

void ShmOperation::getShared() {
  if (!hasOutput_) return;
  for (int distance = 0; distance < size_; ++distance) {
    const int rank = peer(distance);
    const Extent slice = sliceOf(outputFrom(rank));
    if (slice.bytes == 0) continue;
    call::copyAt(
        call_->outputAt(slice.offset),
        distance == 0 ? call_->inputAt(step_ * sliceBytes_) : buffer_.peerSlot(rank, filled_),
        slice.bytes, bypassesCaches_);
  }
}

void ShmOperation::startExchange(std::size_t longest) {
  const schedule::HostSlicing slicing{traits_.reduces ? call_->elementSize : 1, limits_.step};
  sliceBytes_ = slicing.sliceBytes(longest, size_ - 1);
  filled_ = sliceBytes_ * (size_ - 1);
  steps_ = stepsFor(longest, sliceBytes_);
  pattern_ = {&ShmOperation::putExchange,
              traits_.reduces ? &ShmOperation::getReduceScatter : &ShmOperation::getExchange,
              &ShmOperation::firstReadOfExchange};
  const Extent last = outputOfExchange(traits_.hasRoot() ? call_->signature.root : size_ - 1);
  bypassesCaches_ = buffer_.outgrowsCaches(last.offset + last.bytes +
                                           (traits_.exchanges() ? layout_.total() : 0));
  if (!singleCopy_.isWorthOffering(*call_, longest)) return;
  for (int rank = 0; rank < size_; ++rank) {
    // With counts of its own, a rank has them in the slot of the step that has just ended.
    std::size_t offset = partOf(rank_).offset;
    if (traits_.hasOwnCounts && rank != rank_) {
      offset = 0;
      for (int earlier = 0; earlier < rank_; ++earlier)
        offset += countOf(rank, earlier) * call_->elementSize;
    }
    singleCopy_.readFrom(rank) = {offset, outputOfExchange(rank)};
  }
  offerSingleCopy(hasInput(rank_) ? layout_.total() : 0, longest, &layout_);
}

// Where what `rank` sends to this rank goes in the output.
Extent ShmOperation::outputOfExchange(int rank) const {
  if (!hasInput(rank)) return {};
  if (traits_.scatters()) return {0, partOf(rank_).bytes};
  return (traits_.hasOwnCounts ? outputLayout_ : layout_)[rank];
}

// A slot begins with the slice for the rank on its writer's right.
std::size_t ShmOperation::exchangeOffset(int writer, int reader) const {
  return ((reader > writer ? reader : reader + size_) - writer - 1) * sliceBytes_;
}

Extent ShmOperation::firstReadOfExchange(int rank) const {
  return {exchangeOffset(rank, rank_), hasInput(rank) ? sliceBytes_ : 0};
}

void ShmOperation::putExchange() {
  if (!hasInput(rank_)) return;
  for (int distance = 1; distance < size_; ++distance) {
    stage(exchangeOffset(rank_, peer(distance)), sliceOf(partOf(peer(distance))));
  }
}

void ShmOperation::getExchange() {
  for (int distance = 0; distance < size_; ++distance) {
    const int rank = peer(distance);
    const Extent slice = sliceOf(outputOfExchange(rank));
    if (slice.bytes == 0) continue;
    call::copyAt(call_->output + slice.offset,
                 distance == 0 ? call_->input + sliceOf(partOf(rank_)).offset
                               : buffer_.peerSlot(rank, filled_) + exchangeOffset(rank, rank_),
                 slice.bytes, bypassesCaches_);
  }
}

void ShmOperation::getReduceScatter() {
  const Extent part = partOf(rank_);
  const Extent slice = sliceOf(part);
  combine(call_->outputAt(slice.offset - part.offset), slice,
          [this](int rank) { return exchangeOffset(rank, rank_); });
}

void ShmOperation::startCounts() {
  outputLayout_.assign(call_->outputCounts, 0, size_, call_->elementSize);
  filled_ = countsBytes();
  pattern_ = {&ShmOperation::putCounts, &ShmOperation::getCounts, &ShmOperation::firstReadOfWhole};
}

// A count for each rank, and then the longest part, in bytes.
void ShmOperation::putCounts() {
  std::byte* slot = buffer_.ownSlot(filled_);
  const std::size_t longest = layout_.longest();
  std::memcpy(slot, call_->counts.data(), call_->counts.size_bytes());
  std::memcpy(slot + call_->counts.size_bytes(), &longest, sizeof longest);
}

std::size_t ShmOperation::countOf(int rank, int index) const {
  std::size_t value = 0;
  std::memcpy(&value, buffer_.peerSlot(rank, countsBytes()) + index * sizeof value, sizeof value);
  return value;
}

// A rank that finds a fault never publishes the next step, so no other rank can succeed.
void ShmOperation::getCounts() {
  std::size_t longest = layout_.longest();
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_) continue;
    longest = std::max(longest, countOf(rank, size_));
    if (const std::size_t expected = call_->outputCounts[rank]; countOf(rank, rank_) != expected) {
      hasFault_ = true;
      return health_.failOnCounts(sequence_, rank, countOf(rank, rank_), expected);
    }
  }
  startExchange(longest);
}

void ShmOperation::startReduction() {
  // The root of a reduce would have to do all the arithmetic.
  if (!traits_.hasRoot() && singleCopy_.isWorthOffering(*call_, bytes_ / size_))
    offerSingleCopy(bytes_, bytes_);
  const schedule::HostSlicing slicing{call_->elementSize, limits_.step};
  if (bytes_ <= (call_->reducer.isCostly() ? limits_.costlyOneShot : limits_.oneShot)) {
    filled_ = sliceBytes_ = slicing.oneShot(size_, bytes_).sliceBytes;
    steps_ = 1;
    pattern_ = {&ShmOperation::putOneShot, &ShmOperation::getOneShot,
                &ShmOperation::firstReadOfWhole};
    return;
  }
  sliceBytes_ = slicing.twoShot(size_, bytes_).sliceBytes;
  filled_ = twoShot().slotBytes();
  steps_ = twoShot().steps();
  // In place, the output's lines have just been read.
  bypassesCaches_ = call_->output != call_->input && buffer_.outgrowsCaches(bytes_);
  pattern_ = {&ShmOperation::putTwoShot, &ShmOperation::getTwoShot,
              &ShmOperation::firstReadOfTwoShot};
  if (buffer_.swapsSlots(filled_) && !traits_.hasRoot() && !call_->inputAt(0).isStrided() &&
      !call_->reducer.needsPreparing()) {
    pattern_.put = &ShmOperation::putTwoShotOfPair;
    pattern_.get = &ShmOperation::getTwoShotOfPair;
  }
}

void ShmOperation::putOneShot() {
  const StagedSlice all = oneShot().contribution(0);
  stage(all.offsetInSlot, all.data);
}

void ShmOperation::getOneShot() {
  if (!hasOutput_) return;
  const StagedSlice all = oneShot().contribution(0);
  combine(call_->outputAt(all.data.offset), all.data, [&](int) { return all.offsetInSlot; });
}

Extent ShmOperation::firstReadOfTwoShot(int rank) const {
  if (step_ + 1 < steps_) return {twoShot().contribution(step_, rank_).offsetInSlot, sliceBytes_};
  return {twoShot().result(step_ - 1, rank).offsetInSlot, hasOutput_ ? sliceBytes_ : 0};
}

void ShmOperation::putTwoShot() {
  if (step_ + 1 == steps_) return;  // only results are left
  for (int distance = 1; distance < size_; ++distance) {
    const StagedSlice theirs = twoShot().contribution(step_, peer(distance));
    stage(theirs.offsetInSlot, theirs.data);
  }
}

void ShmOperation::getTwoShot() {
  const StagedSlice own = twoShot().contribution(step_, rank_);
  std::byte* staged = buffer_.ownSlot(filled_) + twoShot().result(step_, rank_).offsetInSlot;
  // The slot's lines are still in the readers' caches. Ordinary stores would fetch each one back,
  // at half the speed of a long memcpy, which overwrites them unread.
  const call::Address result = hasOutput_ ? call_->outputAt(own.data.offset) : staged;
  combine(result, own.data, [&](int) { return own.offsetInSlot; });
  if (!traits_.hasRoot()) call::copyAt(staged, result, own.data.bytes);
  if (step_ == 0 || !hasOutput_) return;
  for (int distance = 1; distance < size_; ++distance) {
    const int owner = peer(distance);
    const StagedSlice theirs = twoShot().result(step_ - 1, owner);
    call::copyAt(call_->outputAt(theirs.data.offset),
                 buffer_.peerSlot(owner, filled_) + theirs.offsetInSlot, theirs.data.bytes,
                 bypassesCaches_);
  }
}

// Two ranks swap slots, so each line of the slot can be refilled as soon as it is read, and each
// loop waits for the other core and for memory at once. The slots hold what they do in the general
// case, so the other rank need not work this way too.
void ShmOperation::putTwoShotOfPair() {
  if (step_ < 2) putTwoShot();  // later slices are staged by the `get` before
}

void ShmOperation::getTwoShotOfPair() {
  const int other = 1 - rank_;
  std::byte* const slot = buffer_.ownSlot(filled_);
  if (const StagedSlice own = twoShot().contribution(step_, rank_); own.data.bytes > 0) {
    const auto source = [&](int position) -> const void* {
      const bool isOwn = twoShot().contributor(position) == rank_;
      return isOwn ? call_->input + own.data.offset : slot + own.offsetInSlot;
    };
    const void* const sources[] = {source(0), source(1)};
    call_->reducer.combine(call_->output + own.data.offset, sources,
                           own.data.bytes / call_->elementSize, /*finishes=*/true,
                           slot + twoShot().result(step_, rank_).offsetInSlot);
  }
  if (step_ == 0) return;
  // The next contribution takes the place of the other's result, and is never the longer one.
  const StagedSlice done = twoShot().result(step_ - 1, other);
  const Extent next = twoShot().contribution(step_ + 1, other).data;
  std::byte* const staged = slot + done.offsetInSlot;
  std::byte* const output = call_->output + done.data.offset;
  reduce::shiftBytes(output, staged, call_->input + next.offset, next.bytes);
  call::copyBytes(output + next.bytes, staged + next.bytes, done.data.bytes - next.bytes);
}

}  // namespace wigwag::detail::engines
