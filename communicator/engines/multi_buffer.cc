#include "communicator/engines/multi_buffer.h"

#include <algorithm>
#include <utility>

namespace wigwag::detail::engines {
namespace {

// Above this, copying a buffer twice costs more than a call of its own.
constexpr std::size_t kLargestFused = std::size_t{64} << 10;

}  // namespace

void MultiBufferOperation::start(const call::Call& call, std::uint64_t sequence) {
  call_ = &call;
  sequence_ = sequence;
  plainCall_ = call;
  plainCall_.presented = &call.shownSignature();
  rest_ = call.buffers;
  if (call.signature.form == call::Form::kBatch) {
    takeNextOfBatch();
  } else {
    reduceReplicasLocally();
  }
  plain_.start(plainCall_, sequence_);
}

progress::Progress MultiBufferOperation::advance() {
  const progress::Progress progress = plain_.advance();
  if (progress != progress::Progress::kDone) return progress;
  copyResultOut();
  if (rest_.empty()) return progress::Progress::kDone;
  takeNextOfBatch();
  plain_.start(plainCall_, sequence_);
  return progress::Progress::kMoved;
}

void MultiBufferOperation::reduceReplicasLocally() {
  current_ = std::exchange(rest_, {});
  const std::size_t count = call_->signature.count;
  if (count == 0) return;
  sources_.clear();
  for (const Buffer replica : current_) {
    if (call_->reducer.needsPreparing())
      call_->reducer.prepare(replica.data(), replica.data(), count);
    sources_.push_back(replica.data());
  }
  const auto reducerOf = [&](ReduceOp op, double contributions) {
    return reduce::Reducer(call_->signature.type, call_->elementSize, op, contributions);
  };
  if (const int divisor = divisorOfReplicas(call_->signature, sources_.size()); divisor != 1) {
    reducerOf(ReduceOp::kAverage, divisor)
        .combine(plainCall_.output, sources_, count, /*finishes=*/true);
    plainCall_.reducer =
        reducerOf(ReduceOp::kAverage, static_cast<double>(size_ * sources_.size()) / divisor);
    return;
  }
  call_->reducer.combine(plainCall_.output, sources_, count, /*finishes=*/false);
  if (call_->reducer.needsPreparing()) plainCall_.reducer = reducerOf(ReduceOp::kSum, size_);
}

// Takes one large buffer, or as many small ones as fit.
void MultiBufferOperation::takeNextOfBatch() {
  const std::size_t largest = std::min(kLargestFused, fusionBytes_);
  std::size_t taken = 1;
  std::size_t bytes = rest_[0].bytes();
  while (rest_[0].bytes() <= largest && taken < rest_.size() && rest_[taken].bytes() <= largest &&
         bytes + rest_[taken].bytes() <= fusionBytes_) {
    bytes += rest_[taken++].bytes();
  }
  current_ = rest_.first(taken);
  rest_ = rest_.subspan(taken);

  plainCall_.signature.count = bytes / call_->elementSize;
  plainCall_.input = plainCall_.output = static_cast<std::byte*>(current_[0].data());
  if (taken == 1) return;
  if (fused_.size() < bytes) fused_ = std::vector<std::byte>(bytes);
  plainCall_.input = plainCall_.output = fused_.data();
  std::byte* next = fused_.data();
  for (const Buffer buffer : current_) {
    call::copyBytes(next, buffer.data(), buffer.bytes());
    next += buffer.bytes();
  }
}

void MultiBufferOperation::copyResultOut() {
  const std::byte* next = plainCall_.output;
  for (const Buffer buffer : current_) {
    call::copyBytes(buffer.data(), next, buffer.bytes());
    if (call_->signature.form == call::Form::kBatch) next += buffer.bytes();
  }
}

}  // namespace wigwag::detail::engines
