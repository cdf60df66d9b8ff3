#include "communicator/engines/executor.h"

#include <algorithm>
#include <array>
#include <utility>

#include "algorithms/schedule/geometry.h"
#include "core/log.h"
#include "core/names.h"

namespace wigwag::detail::engines {
namespace {

// A link idles while the first slice is reduced within its host and the last is handed out, and its
// ranks drift a slice or two apart. Where the wire is the limit, that outweighs the system calls.
// Shorter ones than these make BBR misjudge the link now and then, and pause for 40 ms.
constexpr std::size_t kSliceBytesOnSlowLinks = std::size_t{96} << 10;

// Registering takes a system call and a command to a device, so a smaller buffer is better copied.
constexpr std::size_t kLeastRegisteredBytes = std::size_t{512} << 10;

constexpr std::uint64_t kSequenceMask =
    (std::uint64_t{1} << mux::TransferHeader::kSequenceBits) - 1;

// A buffer that holds only this rank's part begins with that.
schedule::Extent chunkOf(const call::Layout& layout, int chunk, bool isOwnPart = false) {
  return {isOwnPart ? 0 : layout[chunk].offset, layout[chunk].bytes};
}

bool isLocal(const schedule::Step& step) {
  return step.kind == schedule::StepKind::kCopy || step.kind == schedule::StepKind::kReduce;
}

}  // namespace

Executor::Executor(communicator::Context& context, fault::GroupHealth& health,
                   cost::Topology topology, std::size_t scratchBytes, LogLevel log)
    : context_(context),
      health_(health),
      topology_(std::move(topology)),
      scratchLimit_(scratchBytes),
      log_(log),
      lanes_(health.roster().members.size()) {
  selectors_.front().emplace(topology_);
}

void Executor::layOut(const call::Call& call) {
  traits_ = traitsOf(call.signature.collective);
  current_ = &scheduleFor(call);
  const int chunks = current_->schedule.chunks;
  layout_.assign(call.counts, call.signature.count, chunks, call.elementSize);
  if (!call.outputCounts.empty())
    outputLayout_.assign(call.outputCounts, 0, chunks, call.elementSize);
  widening_ = current_->schedule.wide ? sizeof(float) / call.elementSize : 1;
  if (current_->schedule.wide) wideReducer_ = call.reducer.widened();
  slots_ = static_cast<std::size_t>(current_->schedule.scratchSlots) * widening_;
  if (traits_.reduces && call.reducer.needsPreparing()) slots_ += static_cast<std::size_t>(chunks);
}

std::size_t Executor::scratchFor(const call::Call& call) {
  layOut(call);
  return slots_ * layout_.longest();
}

void Executor::resetScratch(std::size_t limit) noexcept {
  scratch_.reset();
  scratchBytes_ = 0;
  scratchLimit_ = limit;
}

void Executor::trim() noexcept {
  for (auto& [key, schedule] : schedules_) schedule = {};
  transfers_ = std::vector<mux::Transfer>();
  for (const std::unique_ptr<mux::Lane>& lane : lanes_) {
    if (lane) lane->trim();
  }
}

void Executor::start(const call::Call& call, std::uint64_t sequence) {
  call_ = &call;
  sequence_ = sequence;
  stamp_ = call.shownSignature().stamp(sequence);
  layOut(call);
  cutIntoSlices();
  transfers_.reserve(current_->schedule.steps.size());  // a stage runs each round at most once
  stage_ = 0;
  if (std::max(layout_.total(), outputLayout().total()) >= kLeastRegisteredBytes) registerBuffers();
}

// Slices are too small to be registered one by one, so a link would otherwise have to copy them.
void Executor::registerBuffers() {
  const auto buffer = [&](const std::byte* start, const call::Layout& layout, bool isOwnPart) {
    if (start == nullptr || call_->array != nullptr) return transport::Bytes();
    return transport::Bytes(start,
                            isOwnPart ? layout[health_.roster().rank].bytes : layout.total());
  };
  const transport::Bytes input = buffer(call_->input, layout_, traits_.gathers());
  const transport::Bytes output = buffer(call_->output, outputLayout(), traits_.scatters());
  const bool isInPlace = input.data() == output.data() && input.size() <= output.size();
  const std::array buffers{output,
                           transport::Bytes(scratch_.get(), slots_ > 0 ? scratchBytes_ : 0)};
  const std::vector<schedule::Step>& steps = current_->schedule.steps;
  const auto localSteps = static_cast<std::size_t>(std::ranges::count_if(steps, isLocal));
  const transport::CallMemory memory{buffers, sliceBytes_, steps.size() - localSteps,
                                     isInPlace ? transport::Bytes() : input};
  for (const auto& provider : context_.mesh().providers()) {
    auto handle = provider->registerForCall(memory, context_.budget());
    if (handle) registered_.push_back(std::move(handle));
  }
}

const Executor::IndexedSchedule& Executor::scheduleFor(const call::Call& call) {
  const call::Signature& signature = call.signature;
  const int rank = health_.roster().rank;
  const collectives::Rounding rounding = reduces(signature.collective)
                                             ? cost::roundingOf(signature.type, signature.op)
                                             : collectives::Rounding::kAtEachStep;
  std::optional<cost::Selector>& selector = selectors_.at(static_cast<std::size_t>(rounding));
  if (!selector) selector.emplace(topology_, rounding);
  const collectives::AlgorithmId algorithm =
      selector->choose(signature.collective, signature.count * call.elementSize);
  const std::tuple key(signature.collective, algorithm, signature.root);
  const auto cached = schedules_.find(key);
  if (const LogLevel level = cached == schedules_.end() ? LogLevel::kInfo : LogLevel::kDebug;
      level <= log_) {
    log(log_, level, "rank {}: {} uses {}", rank, signature.describe(),
        collectives::describe(algorithm));
  }
  if (cached != schedules_.end() && !cached->second.roundStarts.empty()) return cached->second;

  IndexedSchedule built{
      cost::buildSchedule(topology_, signature.collective, algorithm, rank, signature.root),
      {},
      algorithm.hierarchical};
  const std::vector<schedule::Step>& steps = built.schedule.steps;
  for (int round = 0; round <= built.schedule.rounds; ++round) {
    built.roundStarts.push_back(static_cast<std::size_t>(
        std::ranges::lower_bound(steps, round, {}, &schedule::Step::round) - steps.begin()));
  }
  return schedules_.insert_or_assign(key, std::move(built)).first->second;
}

// Uses only what all ranks agree on, since the two ends of a transfer must cut it alike.
void Executor::cutIntoSlices() {
  const auto rounds = static_cast<std::size_t>(current_->schedule.rounds);
  sliceBytes_ = topology_.sharesSlowLinks ? kSliceBytesOnSlowLinks : kSliceBytes;
  banks_ = rounds;
  if (slots_ > 0) {
    const schedule::Schedule& steps = current_->schedule;
    sliceBytes_ =
        std::min(sliceBytes_, schedule::longestSlice(steps.wide, current_->isHierarchical,
                                                     steps.rounds, scratchLimit_ / slots_));
    banks_ = std::clamp<std::size_t>(scratchLimit_ / (slots_ * sliceBytes_), 1, rounds);
    sliceBytes_ = std::min(sliceBytes_, scratchLimit_ / (slots_ * banks_));
  }
  sliceBytes_ =
      schedule::wholeElementsWithin(sliceBytes_, traits_.reduces ? call_->elementSize : 1);
  stride_ = schedule::divideRoundingUp(rounds, banks_);
  slices_ = std::max<std::size_t>(1, schedule::divideRoundingUp(layout_.longest(), sliceBytes_));
  if (traits_.hasOwnCounts) {
    sliceBytes_ = std::max(layout_.longest(), outputLayout_.longest());
    slices_ = 1;
  } else if (slices_ == 1) {
    sliceBytes_ = layout_.longest();  // keeps a small call's scratch in a few cache lines
  }
  stages_ = (slices_ - 1) * stride_ + rounds;

  if (const std::size_t needed = slots_ * std::min(banks_, slices_) * sliceBytes_;
      needed > scratchBytes_) {
    scratch_.reset();
    scratch_ = std::make_unique_for_overwrite<std::byte[]>(needed);
    scratchBytes_ = needed;
  }
}

progress::Progress Executor::advance() {
  if (endedPeer_) failIfDead(*endedPeer_);  // a link may end before the death is known
  if (hasFault_) return progress::Progress::kStalled;
  bool moved = busyPeers_.empty() && !isFlushing();
  while (busyPeers_.empty() && stage_ < stages_) {
    postStage();
    if (slices_ > 1) break;  // a stage of local work alone may be long
  }
  std::erase_if(busyPeers_, [&](int peer) {
    const mux::LaneState state = laneTo(peer).poll();
    moved = moved || state.moved || state.isDrained();
    if (state.cannotFinish || state.unexpected || state.error) report(peer, state);
    return state.isDrained();
  });
  if (hasFault_) return progress::Progress::kStalled;
  if (isFlushing()) {
    std::erase_if(unflushedPeers_, [&](int peer) { return laneTo(peer).unflushedSends() == 0; });
    if (unflushedPeers_.empty()) {
      registered_.clear();
      return progress::Progress::kDone;
    }
  }
  return moved ? progress::Progress::kMoved : progress::Progress::kStalled;
}

void Executor::postStage() {
  const auto rounds = static_cast<std::size_t>(current_->schedule.rounds);
  const std::size_t oldest = stage_ < rounds ? 0 : (stage_ - rounds) / stride_ + 1;
  transfers_.clear();
  for (std::size_t slice = oldest; slice < slices_ && slice * stride_ <= stage_; ++slice) {
    postRound(slice, stage_ - slice * stride_);
  }
  ++stage_;
  std::ranges::sort(busyPeers_);
  busyPeers_.erase(std::unique(busyPeers_.begin(), busyPeers_.end()), busyPeers_.end());
  // Each rank begins with its right-hand neighbour, so that not all write to rank 0 first.
  std::ranges::rotate(busyPeers_, std::ranges::upper_bound(busyPeers_, health_.roster().rank));
}

void Executor::postRound(std::size_t slice, std::size_t round) {
  if (round == 0 && call_->reducer.needsPreparing()) prepareInput(slice);
  const std::size_t first = current_->roundStarts[round];
  const auto steps =
      std::span(current_->schedule.steps).subspan(first, current_->roundStarts[round + 1] - first);
  for (const schedule::Step& step : steps) {
    if (isLocal(step)) runLocally(step, slice);
  }
  for (const schedule::Step& step : steps) {
    if (!isLocal(step)) postTransfer(step, slice);
  }
}

void Executor::prepareInput(std::size_t slice) {
  for (int chunk = 0; chunk < current_->schedule.chunks; ++chunk) {
    call::prepareAt(call_->reducer, preparedInput(chunk, slice), inCallersInput(chunk, slice),
                    bytesOf({schedule::Space::kInput, chunk}, slice));
  }
}

void Executor::runLocally(const schedule::Step& step, std::size_t slice) {
  const std::size_t bytes = bytesOf(step.target, slice);
  if (bytes == 0) return;
  const call::Address target = writable(step, step.target, slice);
  const bool copies = step.kind == schedule::StepKind::kCopy;
  if (copies && !step.target.wide)
    return call::copyAt(target, readable(step, step.source, slice), bytes);
  combiner_.begin();
  if (copies) combiner_.add(readable(step, step.source, slice));
  for (const schedule::Place place : current_->schedule.operandsOf(step))
    combiner_.add(readable(step, place, slice));
  combiner_.combine(call_->reducer, target, bytes, step.finishes);
}

void Executor::postTransfer(const schedule::Step& step, std::size_t slice) {
  const bool sends = step.kind == schedule::StepKind::kSend;
  const std::size_t bytes = bytesOf(sends ? step.source : step.target, slice) * widthOf(step.wide);
  if (bytes == 0 && slice > 0) return;  // in the first slice, even an empty one checks the stamp

  std::unique_ptr<mux::Lane>& lane = lanes_[static_cast<std::size_t>(step.peer)];
  if (!lane) lane = context_.openLane(health_.roster(), step.peer, setup::LaneKind::kCollectives);
  if (busyPeers_.empty() || busyPeers_.back() != step.peer) busyPeers_.push_back(step.peer);

  mux::Transfer& transfer = transfers_.emplace_back();
  transfer.header = {stamp_, bytes, sequence_ & kSequenceMask};
  if (step.kind != schedule::StepKind::kReceive)
    transfer.source = readable(step, step.source, slice);
  if (sends) {
    // A link may go on taking bytes for a dead rank, which cannot have finished without them.
    if (health_.hasFault()) failIfDead(step.peer);
    const auto place = std::ranges::lower_bound(unflushedPeers_, step.peer);
    if (place == unflushedPeers_.end() || *place != step.peer)
      unflushedPeers_.insert(place, step.peer);
    return lane->send(transfer);
  }
  transfer.target = writable(step, step.target, slice);
  if (step.kind == schedule::StepKind::kReceiveReduce)
    transfer.reducer = step.wide ? &wideReducer_ : &call_->reducer;
  transfer.finishes = step.finishes;
  lane->receive(transfer);
}

bool Executor::failIfDead(int peer) {
  if (!health_.hasDied(peer)) return false;
  hasFault_ = true;
  health_.failOnDeath(peer, sequence_);
  return true;
}

void Executor::report(int peer, const mux::LaneState& state) {
  if (std::exchange(hasFault_, true)) return;
  if (state.error) return health_.abort(state.error);
  if (!state.unexpected) {
    endedPeer_ = peer;
    if (failIfDead(peer)) return;
    return health_.suspectEndedLink(sequence_, peer, laneTo(peer).whyEnded());
  }

  if (state.unexpected->stamp == stamp_ && !call_->outputCounts.empty()) {
    return health_.failOnCounts(sequence_, peer, state.unexpected->bytes / call_->elementSize,
                                outputLayout_[peer].bytes / call_->elementSize);
  }
  // If the message is of an earlier call, in which this rank expected none, that call is at fault.
  const std::uint64_t age = (sequence_ - state.unexpected->sequence) & kSequenceMask;
  health_.suspectMismatch(age < sequence_ && age <= kSequenceMask / 2 ? sequence_ - age : sequence_,
                          peer);
}

void Executor::arm(progress::SleepPlan& plan) {
  if (hasFault_) return;
  if (isFlushing()) {
    for (const int peer : unflushedPeers_) laneTo(peer).planFlush(plan);
  } else if (busyPeers_.empty()) {
    plan.stayAwake();
  }
  for (const int peer : busyPeers_) laneTo(peer).arm(plan);
}

void Executor::disarm() noexcept {
  for (const int peer : busyPeers_) laneTo(peer).disarm();
}

std::vector<int> Executor::awaited() const {
  std::vector<int> ranks = isFlushing() ? unflushedPeers_ : busyPeers_;
  std::ranges::sort(ranks);
  return ranks;
}

void Executor::cancel() noexcept {
  busyPeers_.clear();
  unflushedPeers_.clear();
  for (std::unique_ptr<mux::Lane>& lane : lanes_) lane.reset();
  registered_.clear();
}

std::size_t Executor::bytesOf(schedule::Place place, std::size_t slice) const {
  const call::Layout& layout = place.space == schedule::Space::kOutput ? outputLayout() : layout_;
  return chunkOf(layout, place.chunk).slice(slice, sliceBytes_).bytes;
}

call::ConstAddress Executor::readable(const schedule::Step& step, schedule::Place place,
                                      std::size_t slice) const {
  if (place.space != schedule::Space::kInput) return writable(step, place, slice);
  const call::ConstAddress input = call_->reducer.needsPreparing()
                                       ? preparedInput(place.chunk, slice)
                                       : inCallersInput(place.chunk, slice);
  return input.scaled(1, widthOf(step.wide));
}

call::Address Executor::writable(const schedule::Step& step, schedule::Place place,
                                 std::size_t slice) const {
  if (place.space == schedule::Space::kScratch) {
    return call::Address(inScratch(static_cast<std::size_t>(place.slot) * widening_, slice))
        .scaled(widthOf(place.wide), widthOf(step.wide));
  }
  const schedule::Extent chunk = chunkOf(outputLayout(), place.chunk, traits_.scatters());
  return call_->outputAt(chunk.slice(slice, sliceBytes_).offset).scaled(1, widthOf(step.wide));
}

call::ConstAddress Executor::inCallersInput(int chunk, std::size_t slice) const {
  return call_->inputAt(
      chunkOf(layout_, chunk, traits_.gathers()).slice(slice, sliceBytes_).offset);
}

std::byte* Executor::inScratch(std::size_t slot, std::size_t slice) const {
  return scratch_.get() + ((slice % banks_) * slots_ + slot) * sliceBytes_;
}

// The input may not be written, so its scaled copy lies in scratch, after the schedule's own slots.
std::byte* Executor::preparedInput(int chunk, std::size_t slice) const {
  return inScratch(slots_ - static_cast<std::size_t>(current_->schedule.chunks - chunk), slice);
}

}  // namespace wigwag::detail::engines
