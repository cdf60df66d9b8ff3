#include "communicator/arena_operation.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace wigwag::detail {
namespace {

// Long enough for the processor's own prefetching to get going.
constexpr int kLongPart = 16 << 10;

// A broadcast's reader works while its root fills the next piece, so it pays to have several.
constexpr std::size_t kShortestBroadcastPiece = std::size_t{8} << 10;
constexpr std::size_t kBroadcastPieces = 8;

}  // namespace

ArenaOperation::Limits::Limits(const Arena& arena, int size) {
  const CacheSizes caches = arena.caches();
  const auto others = static_cast<std::size_t>(size - 1);
  // Two stretches of the buffer, both slots and what is read of the others' should stay in L2. A
  // step of many ranks takes longer to meet, and is cut into more parts, so it may be larger.
  step = std::clamp<std::size_t>(size * kLongPart, caches.second / 8, caches.second / 4);
  step = std::min(step, arena.slotBytes());
  // One shot saves a step, but each rank reads and reduces every other's whole buffer. Between two
  // ranks that is no more than two shots read, so only the arithmetic counts.
  costlyOneShot =
      std::max(Arena::kInlineBytes, std::min<std::size_t>(step, caches.first / 5 / others));
  oneShot = size == 2 ? step : costlyOneShot;
  // Asking for more only stalls, as a core has few misses under way at once.
  readAhead = std::max<std::size_t>(kCacheLine, caches.first / 16 / others);
  reclaim = caches.first / 2;
}

ArenaOperation::ArenaOperation(Arena arena, Monitor& monitor)
    : arena_(std::move(arena)),
      monitor_(monitor),
      rank_(monitor.roster().rank),
      size_(monitor.roster().size()),
      limits_(arena_, size_) {}

void ArenaOperation::start(const Call& call, std::uint64_t sequence) {
  call_ = &call;
  sequence_ = sequence;
  stamp_ = call.shownSignature().stamp(sequence);
  bytes_ = call.signature.count * call.elementSize;
  step_ = 0;
  isPublished_ = false;
  const Collective collective = call.signature.collective;
  if (collective == Collective::kAllreduce || collective == Collective::kReduce)
    return startReduction();
  if (collective == Collective::kBroadcast || collective == Collective::kBarrier)
    return startSpread();

  layout_.assign(call.counts, call.signature.count, size_, call.elementSize);
  if (collective == Collective::kAllgather || collective == Collective::kGather)
    return startSpread();
  if (collective != Collective::kAlltoallv) return startExchange(layout_.longest());

  outputLayout_.assign(call.outputCounts, 0, size_, call.elementSize);
  pattern_ = {&ArenaOperation::postCounts, &ArenaOperation::collectCounts,
              &ArenaOperation::wantedWhole};
  filled_ = (static_cast<std::size_t>(size_) + 1) * sizeof(std::size_t);
  steps_ = 1;
}

Progress ArenaOperation::advance() {
  if (hasFault_) return Progress::kStalled;
  const bool publishes = !std::exchange(isPublished_, true);
  if (publishes) {
    (this->*pattern_.post)();
    arena_.publish(stamp_);
    heard_ = 0;
  }
  const Arena::Arrival arrival = arena_.poll();
  const bool usesSlots = filled_ > Arena::kInlineBytes;
  if (usesSlots) readAhead();
  if (arrival == Arena::Arrival::kMismatch) {
    hasFault_ = true;
    monitor_.suspectMismatch(sequence_, arena_.firstAwaited());
  }
  if (arrival != Arena::Arrival::kComplete)
    return publishes ? Progress::kMoved : Progress::kStalled;

  const bool comparesCounts = pattern_.collect == &ArenaOperation::collectCounts;
  (this->*pattern_.collect)();
  if (usesSlots && filled_ <= limits_.reclaim) arena_.reclaimOutbox(filled_);
  isPublished_ = false;
  return !comparesCounts && ++step_ == steps_ ? Progress::kDone : Progress::kMoved;
}

// The slots of the early ranks then arrive during the wait for the late ones, and all at once.
void ArenaOperation::readAhead() {
  for (; heard_ < arena_.firstAwaited(); ++heard_) {
    if (heard_ != rank_)
      arena_.readAhead(heard_, filled_,
                       (this->*pattern_.wanted)(heard_).piece(0, limits_.readAhead));
  }
}

void ArenaOperation::arm(SleepPlan& plan) {
  if (hasFault_) return;
  if (!isPublished_) return plan.stayAwake();
  arena_.arm(plan);
}

bool ArenaOperation::getsResult() const {
  const Signature& signature = call_->signature;
  return signature.root == rank_ || (signature.collective != Collective::kReduce &&
                                     signature.collective != Collective::kGather);
}

void ArenaOperation::stage(std::byte* target, Extent ofInput) const {
  if (call_->reducer.needsPreparing()) {
    prepareAt(call_->reducer, target, call_->inputAt(ofInput.offset), ofInput.bytes);
  } else {
    copyAt(target, call_->inputAt(ofInput.offset), ofInput.bytes);
  }
}

// Reduces `ofInput` with what the other ranks show at `offsetInSlot(rank)`.
template <class OffsetInSlot>
void ArenaOperation::combine(Address target, Extent ofInput, OffsetInSlot offsetInSlot) {
  if (ofInput.bytes == 0) return;
  ConstAddress own = call_->inputAt(ofInput.offset);
  if (call_->reducer.needsPreparing()) {
    if (scaled_.size() < ofInput.bytes) scaled_ = std::vector<std::byte>(ofInput.bytes);
    stage(scaled_.data(), ofInput);
    own = scaled_.data();
  }
  combiner_.begin();
  for (int rank = 0; rank < size_; ++rank)
    combiner_.add(rank == rank_ ? own : arena_.inbox(rank, filled_) + offsetInSlot(rank));
  combiner_.combine(call_->reducer, target, ofInput.bytes, /*finishes=*/true);
}

// Where `rank`'s data goes in the output.
Extent ArenaOperation::spreadBy(int rank) const {
  const Signature& signature = call_->signature;
  if (signature.collective == Collective::kAllgather ||
      signature.collective == Collective::kGather) {
    return layout_[rank];
  }
  return {0, rank == signature.root ? bytes_ : 0};
}

Extent ArenaOperation::wantedOfSpread(int rank) const {
  return {0, getsResult() ? spreadBy(rank).piece(step_, piece_).bytes : 0};
}

void ArenaOperation::startSpread() {
  const Collective collective = call_->signature.collective;
  const bool hasOneSource =
      collective == Collective::kBroadcast || collective == Collective::kBarrier;
  const std::size_t longest = hasOneSource ? bytes_ : layout_.longest();
  piece_ = limits_.step;
  if (hasOneSource) {
    piece_ = std::min(
        piece_, std::max(kShortestBroadcastPiece, (longest / kBroadcastPieces + 63) / 64 * 64));
  }
  filled_ = std::min(piece_, longest);
  steps_ = longest <= piece_ ? 1 : divideRoundingUp(longest, piece_);
  pattern_ = {&ArenaOperation::postSpread, &ArenaOperation::collectSpread,
              &ArenaOperation::wantedOfSpread};
}

void ArenaOperation::postSpread() {
  const bool isOnlyReader = call_->signature.collective == Collective::kGather && getsResult();
  if (!isOnlyReader)
    stage(arena_.outbox(filled_), Extent{0, spreadBy(rank_).bytes}.piece(step_, piece_));
}

void ArenaOperation::collectSpread() {
  if (!getsResult()) return;
  for (int distance = 0; distance < size_; ++distance) {
    const int rank = rankAfter(distance);
    const Extent piece = spreadBy(rank).piece(step_, piece_);
    if (piece.bytes == 0) continue;
    copyAt(call_->outputAt(piece.offset),
           distance == 0 ? call_->inputAt(step_ * piece_) : arena_.inbox(rank, filled_),
           piece.bytes);
  }
}

void ArenaOperation::startExchange(std::size_t longest) {
  const bool reducing = call_->signature.collective == Collective::kReduceScatter;
  const auto others = static_cast<std::size_t>(size_ - 1);
  const std::size_t room = limits_.step / others;
  piece_ = std::min(longest, wholeElementsWithin(room, reducing ? call_->elementSize : 1));
  filled_ = piece_ * others;
  steps_ = longest <= piece_ ? 1 : divideRoundingUp(longest, piece_);
  pattern_ = {&ArenaOperation::postExchange,
              reducing ? &ArenaOperation::collectReduceScatter : &ArenaOperation::collectExchange,
              &ArenaOperation::wantedOfExchange};
}

Extent ArenaOperation::wantedOfExchange(int rank) const {
  const Signature& signature = call_->signature;
  if (signature.collective == Collective::kScatter && rank != signature.root) return {};
  return {exchangeOffset(rank, rank_), piece_};
}

std::size_t ArenaOperation::exchangeOffset(int writer, int reader) const {
  return partOffset((reader > writer ? reader : reader + size_) - writer - 1);
}

void ArenaOperation::postExchange() {
  if (call_->signature.collective == Collective::kScatter && call_->signature.root != rank_) return;
  for (int distance = 1; distance < size_; ++distance) {
    const int rank = rankAfter(distance);
    stage(arena_.outbox(filled_) + exchangeOffset(rank_, rank), layout_[rank].piece(step_, piece_));
  }
}

void ArenaOperation::collectExchange() {
  const Signature& signature = call_->signature;
  const bool scatters = signature.collective == Collective::kScatter;
  for (int distance = 0; distance < size_; ++distance) {
    const int rank = rankAfter(distance);
    if (scatters && rank != signature.root) continue;
    const Extent part = scatters                      ? Extent{0, layout_[rank_].bytes}
                        : call_->outputCounts.empty() ? layout_[rank]
                                                      : outputLayout_[rank];
    const Extent piece = part.piece(step_, piece_);
    copyBytes(call_->output + piece.offset,
              distance == 0 ? call_->input + layout_[rank_].piece(step_, piece_).offset
                            : arena_.inbox(rank, filled_) + exchangeOffset(rank, rank_),
              piece.bytes);
  }
}

void ArenaOperation::collectReduceScatter() {
  const Extent part = layout_[rank_];
  const Extent piece = part.piece(step_, piece_);
  combine(call_->outputAt(piece.offset - part.offset), piece,
          [this](int rank) { return exchangeOffset(rank, rank_); });
}

// A count for each rank, and then the longest part, in bytes.
void ArenaOperation::postCounts() {
  std::byte* outbox = arena_.outbox(filled_);
  const std::size_t longest = layout_.longest();
  std::memcpy(outbox, call_->counts.data(), call_->counts.size_bytes());
  std::memcpy(outbox + call_->counts.size_bytes(), &longest, sizeof longest);
}

// A rank that finds a fault never publishes the next step, so no other rank can succeed.
void ArenaOperation::collectCounts() {
  std::size_t longest = layout_.longest();
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_) continue;
    const auto word = [&](int index) {
      std::size_t value = 0;
      std::memcpy(&value,
                  arena_.inbox(rank, filled_) + static_cast<std::size_t>(index) * sizeof value,
                  sizeof value);
      return value;
    };
    longest = std::max(longest, word(size_));
    if (const std::size_t expected = call_->outputCounts[static_cast<std::size_t>(rank)];
        word(rank_) != expected) {
      hasFault_ = true;
      return monitor_.failOnCounts(sequence_, rank, word(rank_), expected);
    }
  }
  startExchange(longest);
}

void ArenaOperation::startReduction() {
  if (bytes_ <= (call_->reducer.isCostly() ? limits_.costlyOneShot : limits_.oneShot)) {
    filled_ = bytes_;
    steps_ = 1;
    pattern_ = {&ArenaOperation::postOneShot, &ArenaOperation::collectOneShot,
                &ArenaOperation::wantedWhole};
    return;
  }
  const auto size = static_cast<std::size_t>(size_);
  const std::size_t elementSize = call_->elementSize;
  const std::size_t evenShare =
      divideRoundingUp(call_->signature.count, 16 * size) * 16 * elementSize;
  piece_ = std::min(evenShare, wholeElementsWithin(limits_.step / size, elementSize));
  filled_ = piece_ * size;
  steps_ = divideRoundingUp(bytes_, filled_) + 1;
  pattern_ = {&ArenaOperation::postTwoShot, &ArenaOperation::collectTwoShot,
              &ArenaOperation::wantedOfTwoShot};
  if (arena_.isInboxNextOutbox(filled_) && call_->signature.collective == Collective::kAllreduce &&
      !call_->inputAt(0).isStrided() && !call_->reducer.needsPreparing()) {
    pattern_.post = &ArenaOperation::postPair;
    pattern_.collect = &ArenaOperation::collectPair;
  }
}

// Everyone shows everything, and everyone reduces everything.
void ArenaOperation::postOneShot() { stage(arena_.outbox(filled_), {0, bytes_}); }

void ArenaOperation::collectOneShot() {
  if (getsResult()) combine(call_->outputAt(0), {0, bytes_}, [](int) { return 0; });
}

// Each rank reduces one share of each stretch of the buffer. Part r of a slot holds the input for
// rank r's share; a rank's own part holds its result from the step before. So one step is both the
// reduce-scatter of one stretch and the allgather of the last.
Extent ArenaOperation::shareOf(int rank, std::size_t step) const {
  return Extent{0, bytes_}.piece(
      step * static_cast<std::size_t>(size_) + static_cast<std::size_t>(rank), piece_);
}

Extent ArenaOperation::wantedOfTwoShot(int rank) const {
  const bool isLast = step_ + 1 == steps_;  // then only results are left
  return {partOffset(isLast ? rank : rank_), isLast && !getsResult() ? 0 : piece_};
}

void ArenaOperation::postTwoShot() {
  if (step_ + 1 == steps_) return;
  for (int distance = 1; distance < size_; ++distance) {
    const int rank = rankAfter(distance);
    stage(arena_.outbox(filled_) + partOffset(rank), shareOf(rank, step_));
  }
}

void ArenaOperation::collectTwoShot() {
  const Extent share = shareOf(rank_, step_);
  std::byte* shown = arena_.outbox(filled_) + partOffset(rank_);
  // The slot's lines are still in the readers' caches. Ordinary stores would fetch each one back,
  // at half the speed of a long memcpy, which overwrites them unread.
  const Address result = getsResult() ? call_->outputAt(share.offset) : shown;
  combine(result, share, [this](int) { return partOffset(rank_); });
  if (call_->signature.collective == Collective::kAllreduce) copyAt(shown, result, share.bytes);
  if (step_ == 0 || !getsResult()) return;
  for (int distance = 1; distance < size_; ++distance) {
    const int rank = rankAfter(distance);
    const Extent theirs = shareOf(rank, step_ - 1);
    copyAt(call_->outputAt(theirs.offset), arena_.inbox(rank, filled_) + partOffset(rank),
           theirs.bytes);
  }
}

// The same steps for two ranks, so the other may take them the general way. Each line of the slot
// is refilled as soon as it is read, and each loop waits for the other core and for memory at once.
void ArenaOperation::postPair() {
  if (step_ < 2) postTwoShot();
}

void ArenaOperation::collectPair() {
  std::byte* const slot = arena_.outbox(filled_);
  if (const Extent share = shareOf(rank_, step_); share.bytes > 0) {
    const void* sources[2];
    sources[rank_] = call_->input + share.offset;
    sources[1 - rank_] = slot + partOffset(rank_);
    call_->reducer.combine(call_->output + share.offset, sources, share.bytes / call_->elementSize,
                           /*finishes=*/true, /*twin=*/slot + partOffset(rank_));
  }
  if (step_ == 0) return;
  const Extent done = shareOf(1 - rank_, step_ - 1);
  const Extent next = shareOf(1 - rank_, step_ + 1);  // never the longer one
  std::byte* const part = slot + partOffset(1 - rank_);
  std::byte* const output = call_->output + done.offset;
  shiftBytes(output, part, call_->input + next.offset, next.bytes);
  copyBytes(output + next.bytes, part + next.bytes, done.bytes - next.bytes);
}

}  // namespace wigwag::detail
