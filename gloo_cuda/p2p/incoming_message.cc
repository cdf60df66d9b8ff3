#include "gloo_cuda/p2p/incoming_message.h"

#include <wigwag/error.h>

#include <algorithm>
#include <cstring>
#include <new>
#include <span>
#include <vector>

#include "core/call_labels.h"
#include "core/data_type.h"

namespace wigwag::detail::gpu::p2p {

using protocol::MessageCopy;
using protocol::ReceiveFlags;

IncomingMessage::IncomingMessage(std::shared_ptr<Context> context, communicator::Group& group,
                                 const api::DeviceArray& array, int source, std::int64_t tag)
    : context_(std::move(context)),
      shape_{array.view().count(), array.view().type(), CallLabel::current().type},
      tag_(tag),
      timeout_(group.health().timeout()),
      copy_(context_->copyOf(array)) {
  memory_->flags = context_->allocate(sizeof(ReceiveFlags));
  memory_->payload = context_->allocate(pinnedBytes());
  new (memory_->flags.onHost.get()) ReceiveFlags{};
  copy_.flags = reinterpret_cast<ReceiveFlags*>(memory_->flags.onDevice);
  copy_.packed = memory_->payload.onDevice;

  const ScopedCallLabel label(isLarge() ? kGpuHeaderLabel : CallLabel::current());
  const Buffer matched = isLarge() ? std::as_writable_bytes(std::span(&header_, 1))
                                   : Buffer(memory_->payload.onHost.get(), shape_.count,
                                            shape_.type, array.view().elementSize());
  detail::p2p::TagMatcher& matcher = group.tagMatcher();
  completion_ = matcher.receive(matched, std::array{source}, {tag, TagSpace::kGpu});
  match_ = matcher.start(completion_);
  match_.onDone([this](const std::exception_ptr& error) { onMatch(error); });
}

std::size_t IncomingMessage::pinnedBytes() const {
  return std::min(copy_.bytes, MessageCopy::kRingChunks * copy_.chunkBytes);
}

ReceiveFlags& IncomingMessage::flags() const {
  return *reinterpret_cast<ReceiveFlags*>(memory_->flags.onHost.get());
}

bool IncomingMessage::isUnderWay() const {
  return isEnqueued_ && (waitsInStream_ || hasHeader_ || match_.isDone()) && !error();
}

bool IncomingMessage::isUnfinished() const {
  return isUnderWay() && loadWord(flags().consumed) != ReceiveFlags::kWhole;
}

std::exception_ptr IncomingMessage::error() const {
  const MutexLock lock(mutex_);
  return error_;
}

// A copy engine needs no turn on a shared GPU, but only a kernel can learn its source late.
void IncomingMessage::enqueue(cudaStream_t stream, Waiting waiting, std::uint64_t* hasFailed) {
  context_->requireUsable(stream);
  const MutexLock launches(context_->launches);
  MessageCopy copy = copy_;
  copy.hasFailed = hasFailed;
  {
    const MutexLock lock(mutex_);
    if (isEnqueued_.exchange(true)) throw ArgumentError("this receive has been enqueued already");
    waitsInStream_ = waiting == Waiting::kInStream;
    if (!isReleased()) ++context_->awaitedReceives;
    copy.takesAllChunks = waiting == Waiting::kInKernel && !isReleased();
  }
  context_->keepUntil(memory_, flags().consumed, ReceiveFlags::kWhole);
  if (isLarge()) context_->wake();
  if (copy.takesAllChunks) return context_->device->copyMessage(copy, 1, stream);
  enqueueChunks(copy,
                protocol::isStrided(copy.array) || hasFailed != nullptr ||
                    (isLarge() && context_->readsStaging),
                stream);
}

void IncomingMessage::enqueueChunks(MessageCopy copy, bool usesKernel,
                                    devices::Stream stream) const {
  using enum devices::WordOperation::Kind;
  devices::Device& device = *context_->device;
  std::vector<devices::WordOperation> words;
  for (std::size_t& index = copy.firstChunk; index < copy.chunks(); ++index) {
    if (loadWord(flags().arrived) < copy.countAfter(index))
      words.push_back({kAwaitAtLeast, &copy.flags->arrived, copy.countAfter(index)});
    if (!words.empty()) device.runOnWords(words, stream);
    const schedule::Extent chunk = copy.chunk(index);
    usesKernel ? device.copyMessage(copy, context_->blocksFor(chunk.bytes), stream)
               : device.copy(copy.array + chunk.offset, copy.packed + copy.offsetInRing(index),
                             chunk.bytes, stream);
    words.assign(1, {kWrite, &copy.flags->consumed, copy.countAfter(index)});
  }
  device.runOnWords(words, stream);
}

void IncomingMessage::relyOn(CudaP2p::OnEnd onEnd) {
  MutexLock lock(mutex_);
  if (epoch_) return;
  epoch_ = context_->domain.epoch();
  if (error_) context_->domain.fail(*epoch_, error_);
  if (!hasEnded_) onEnd_ = std::exchange(onEnd, nullptr);
  const std::exception_ptr error = error_;
  lock.unlock();
  if (onEnd) onEnd(error);
  match_.setTimeout(timeout_);
}

void IncomingMessage::onMatch(const std::exception_ptr& error) {
  if (error || !isLarge()) {
    end(error);
    release();
  }
  (isLarge() ? hasHeader_ : isOver) = true;
  if (isLarge()) context_->wake();
}

Awaited IncomingMessage::advance(const Endpoint& endpoint) noexcept {
  if (!hasHeader_) return Awaited::kWake;
  try {
    if (!isMatched_) takeHeader(endpoint);
    if (!hasEnded_) {
      if (const Awaited awaited = receiveChunks(endpoint); !hasEnded_) return awaited;
    }
  } catch (...) {
    endpoint.group.health().abort(std::current_exception());
    end(std::current_exception());
  }
  if (!error()) return finish(endpoint);
  // The ring is filled only when the stream has nothing left to read in it.
  if (!isReleased() && loadWord(flags().consumed) < loadWord(flags().arrived)) return awaitStream();
  release();
  return firstReply_.isPending() ? Awaited::kWake : Awaited::kNothing;
}

void IncomingMessage::takeHeader(const Endpoint& endpoint) {
  fault::GroupHealth& health = endpoint.group.health();
  source_ = completion_->received().source;
  if (header_.shape != shape_ || header_.bytes != copy_.bytes) {
    health.fail(messageMismatch(health.roster(), source_, tag_, header_.shape, shape_,
                                header_.bytes < copy_.bytes));
    std::rethrow_exception(health.error("receive"));
  }
  endpoint.peers.learn(source_, header_.sender);
  reply_ = endpoint.peers.infoFor(source_);
  reply(endpoint, firstReply_);
  if (header_.offsetInStaging != Header::kNotStaged) {
    memory_->staging = endpoint.peers.stagingOf(source_, header_.sender.stagingId);
    for (ReceiveFlags::Source& source : flags().sources)
      source.address = reinterpret_cast<Word>(memory_->staging.get() + header_.offsetInStaging);
    end(nullptr);
    release();
  }
  isMatched_ = true;
}

// One at a time: the stream takes a chunk much faster than the host can bring the next.
Awaited IncomingMessage::receiveChunks(const Endpoint& endpoint) {
  while (!part_.isPending()) {
    if (part_.error()) std::rethrow_exception(part_.error());
    if (postedChunks_ == copy_.chunks()) {
      end(nullptr);
      release();
      break;
    }
    storeWord(flags().arrived, postedChunks_ * copy_.chunkBytes);
    endpoint.group.health().check("receive");
    if (postedChunks_ >= loadWord(flags().consumed) / copy_.chunkBytes + MessageCopy::kRingChunks)
      return awaitStream();
    const ScopedCallLabel label(kGpuHeaderLabel);
    part_.receive(endpoint,
                  std::span(memory_->payload.onHost.get() + copy_.offsetInRing(postedChunks_),
                            copy_.chunk(postedChunks_).bytes),
                  source_, {header_.number, TagSpace::kGpuPayload, {}, tag_});
    part_.startTimeout(endpoint);
    ++postedChunks_;
  }
  return Awaited::kWake;
}

// An error of a reply is the sender's, or else shows in the next chunk.
void IncomingMessage::reply(const Endpoint& endpoint, HostMessage& message) try {
  const ScopedCallLabel label(kGpuHeaderLabel);
  message.send(endpoint, std::as_bytes(std::span(&reply_, 1)), source_,
               {header_.number, TagSpace::kGpuReply, {}, tag_});
  message.startTimeout(endpoint);
} catch (...) {
  endpoint.group.health().abort(std::current_exception());
}

Awaited IncomingMessage::finish(const Endpoint& endpoint) {
  if (memory_->staging && !isConsumed_ && !endpoint.group.health().hasFailed()) {
    isConsumed_ = loadWord(flags().consumed) == ReceiveFlags::kWhole;
    if (!isConsumed_) return awaitStream();
    reply(endpoint, part_);
  }
  return firstReply_.isPending() || part_.isPending() ? Awaited::kWake : Awaited::kNothing;
}

void IncomingMessage::close() noexcept {
  completion_->abandon();
  firstReply_.close();
  part_.close();
  if (!hasEnded_)
    end(std::make_exception_ptr(AbortError("receive: its group was closed before it had ended")));
  release();
}

void IncomingMessage::end(const std::exception_ptr& error) {
  MutexLock lock(mutex_);
  error_ = error;
  if (error && epoch_) context_->domain.fail(*epoch_, error);
  hasEnded_ = isMatched_ = true;
  const CudaP2p::OnEnd onEnd = std::exchange(onEnd_, nullptr);
  lock.unlock();
  if (onEnd) onEnd(error);
}

// Lets the stream run to the end. As a collective does, a failure leaves NaN in floats, and zeros
// in what may serve as indices.
void IncomingMessage::release() {
  const MutexLock lock(mutex_);
  if (isReleased()) return;
  if (error_ && copy_.bytes > 0)
    std::memset(memory_->payload.onHost.get(), isFloating(shape_.type) ? 0xff : 0, pinnedBytes());
  storeWord(flags().hasFailed, error_ ? 1 : 0);
  // Pairs with a stream's wait, or with the load in runMessageCopy.
  storeWord(flags().arrived, ReceiveFlags::kWhole);
  if (isEnqueued_) --context_->awaitedReceives;
}

}  // namespace wigwag::detail::gpu::p2p
