#include "python/backend/c10d/recorder.h"

#include <c10/util/thread_name.h>
#include <pthread.h>

#include <algorithm>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/FlightRecorder.hpp>
#include <utility>
#include <vector>

// Older versions of torch keep their recorder to themselves, and then this function is null.
namespace c10d {
// NOLINTNEXTLINE(readability-redundant-declaration)
[[gnu::weak]] TORCH_API FlightRecorder<c10::Event>* getFlightRecorder(const std::string& backend);
}  // namespace c10d

namespace wigwag::python {
namespace {

using TorchRecorder = c10d::FlightRecorder<c10::Event>;

// Null if it is off or out of reach.
TorchRecorder* torchRecorder() {
  static TorchRecorder* const kRecorder = []() -> TorchRecorder* {
    if (&c10d::getFlightRecorder == nullptr) return nullptr;
    // In a group that has another backend too, torch's hook would record our calls once more.
    c10d::getFlightRecorder("wigwag")->enabled_ = false;
    static TorchRecorder* const kGloos = c10d::getFlightRecorder("gloo");
    const auto unlock = [] { kGloos->mutex_.unlock(); };
    pthread_atfork([] { kGloos->mutex_.lock(); }, unlock, unlock);
    return kGloos->enabled_ ? kGloos : nullptr;
  }();
  return kRecorder;
}

// Null if a later call has taken its place.
TorchRecorder::Entry* entryOf(const RecordedCall& call, std::size_t slot) {
  TorchRecorder::Entry& entry = torchRecorder()->entries_[slot];
  return entry.id_ == call.id && entry.reset_epoch_ == call.epoch ? &entry : nullptr;
}

void addTensors(at::TensorList tensors, c10::SmallVectorImpl<std::int64_t>& dimensions,
                std::vector<c10::ScalarType>& dtypes, c10::SmallVectorImpl<std::int64_t>& sizes) {
  dimensions.clear();
  dtypes.clear();
  for (const at::Tensor& tensor : tensors) {
    dimensions.push_back(tensor.dim());
    dtypes.push_back(tensor.scalar_type());
    for (const std::int64_t size : tensor.sizes()) sizes.push_back(size);
  }
}

}  // namespace

void RecordedCall::complete() const {
  if (!slot) return;
  const c10::time_t now = c10::getTime();
  const std::lock_guard lock(torchRecorder()->mutex_);
  TorchRecorder::Entry* const entry = entryOf(*this, *slot);
  if (entry == nullptr) return;
  entry->time_discovered_started_ = entry->time_discovered_completed_ = now;
  entry->retired_ = true;
  std::int64_t& last = torchRecorder()->all_pg_status_.at(entry->pg_id_)->lastCompletedSeq;
  last = std::max(last, static_cast<std::int64_t>(entry->op_id_));
}

void RecordedCall::completeWith(c10::Event end) const {
  if (!slot) return;
  static auto* const kEnds = new std::vector<std::unique_ptr<c10::Event>>(
      torchRecorder()->max_entries_);                         // by slot, since an entry borrows it
  auto event = std::make_unique<c10::Event>(std::move(end));  // outlives the lock
  const std::lock_guard lock(torchRecorder()->mutex_);
  if (TorchRecorder::Entry* const entry = entryOf(*this, *slot)) {
    entry->end_ = event.get();
    (*kEnds)[*slot].swap(event);
  }
}

void GroupRecorder::identify(const GroupIdentity& identity, int rank, int size) {
  TorchRecorder* const recorder = torchRecorder();
  if (recorder == nullptr || identity.name.empty()) return;
  std::vector<std::uint64_t> ranks(size);
  for (int member = 0; member < size; ++member) ranks[member] = identity.globalRankOf(member);
  [&](auto& newer) {  // it names the debug server's file
    if constexpr (requires { newer.setRank(0); }) newer.setRank(identity.globalRankOf(rank));
  }(*recorder);

  const std::lock_guard lock(recorder->mutex_);
  static std::size_t nextId = 1'000'000;  // torch counts the groups of other backends from 0
  if (id_) recorder->pg_name_to_ranks_.erase(names_);
  if (!id_) id_ = nextId++;
  // A dump shows one group for each name, and torch's names start again with each default group.
  std::erase_if(recorder->pg_name_to_ranks_,
                [&](const auto& known) { return std::get<0>(known.first) == identity.name; });
  names_ = {identity.name, identity.description};
  recorder->pg_name_to_ranks_[names_] = std::move(ranks);
  recorder->all_pg_status_.try_emplace(*id_, std::make_shared<c10d::ProcessGroupStatus>());
}

RecordedCall GroupRecorder::begin(const CallSummary& call, bool isMessage, std::uint64_t sequence,
                                  std::chrono::milliseconds timeout) {
  TorchRecorder* const recorder = torchRecorder();
  if (recorder == nullptr || call.name.empty()) return {};
  static const bool kTakesTraces =
      recorder->capture_cpp_stack_ || c10d::getCvarBool({"TORCH_INCLUDE_STACK_TRACE"}, false);
  static const auto* const kNoTrace = new auto(std::make_shared<torch::CapturedTraceback>());
  thread_local const std::string kThreadName = c10::getThreadName();
  std::shared_ptr<torch::CapturedTraceback> trace;  // before the lock, since it takes the GIL
  if (kTakesTraces)
    trace = torch::CapturedTraceback::gather(true, true, recorder->capture_cpp_stack_);
  const c10::time_t now = c10::getTime();

  const std::lock_guard lock(recorder->mutex_);
  if (!id_) return {};
  const std::size_t slot = recorder->next_;
  if (slot == recorder->entries_.size()) recorder->entries_.emplace_back();
  recorder->next_ = slot + 1 < recorder->max_entries_ ? slot + 1 : 0;
  TorchRecorder::Entry& entry = recorder->entries_[slot];
  entry.id_ = recorder->id_++;
  entry.reset_epoch_ = recorder->reset_epoch_;
  if (std::exchange(entry.pg_id_, *id_) != *id_) entry.pg_name_ = names_;
  entry.collective_seq_id_ = sequence;
  entry.p2p_seq_id_ = isMessage ? ++messages_ : messages_;
  entry.op_id_ = calls_++;
  // The analyser warns of each entry whose library it does not know. This is its name for any.
  entry.profiling_name_.assign("c10d:").append(call.name);
  entry.traceback_ = trace ? trace : *kNoTrace;
  entry.start_ = entry.end_ = nullptr;
  entry.time_created_ = now;
  entry.timeout_ms_ = timeout.count();
  entry.isP2P_ = isMessage;
  entry.duration_.reset();
  entry.time_discovered_started_ = entry.time_discovered_completed_ = std::nullopt;
  entry.sizes_.clear();
  addTensors(call.inputs, entry.input_dims_, entry.input_dtypes_, entry.sizes_);
  addTensors(call.outputs, entry.output_dims_, entry.output_dtypes_, entry.sizes_);
  entry.thread_id_ = std::this_thread::get_id();
  if (entry.thread_name_ != kThreadName) entry.thread_name_ = kThreadName;
  entry.retired_ = false;
  recorder->all_pg_status_.at(*id_)->lastEnqueuedSeq = static_cast<std::int64_t>(entry.op_id_);
  return {slot, entry.id_, entry.reset_epoch_};
}

}  // namespace wigwag::python
