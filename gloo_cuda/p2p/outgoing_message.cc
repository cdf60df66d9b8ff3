#include "gloo_cuda/p2p/outgoing_message.h"

#include <wigwag/error.h>

#include <algorithm>
#include <span>

#include "core/call_labels.h"

namespace wigwag::detail::gpu::p2p {
namespace {

std::atomic<std::int64_t> largeMessagesSent = 0;

}  // namespace

OutgoingMessage::OutgoingMessage(const Endpoint& endpoint, const api::DeviceArray& array,
                                 int destination, std::int64_t tag, devices::Stream stream,
                                 CudaP2p::OnEnd onEnd)
    : context_(endpoint.context),
      destination_(destination),
      tag_(tag),
      elementSize_(array.view().elementSize()),
      onEnd_(std::move(onEnd)),
      header_{.shape = {array.view().count(), array.view().type(), CallLabel::current().type},
              .bytes = array.view().bytes()} {
  memory_->flags = context_.allocate(sizeof(Word));
  storeWord(packedFlag(), 0);
  protocol::MessageCopy copy = context_.copyOf(array);
  copy.packed = allocate(endpoint.peers);
  copy.isPackedOnHost = !staging_;
  context_.keepUntil(memory_, packedFlag(), 1);
  devices::Device& device = *context_.device;
  array.layout().empty() ? device.copy(copy.packed, copy.array, copy.bytes, stream)
                         : device.copyMessage(copy, context_.blocksFor(copy.bytes), stream);
  const devices::WordOperation raise{devices::WordOperation::Kind::kWrite,
                                     reinterpret_cast<Word*>(memory_->flags.onDevice), 1};
  device.runOnWords({&raise, 1}, stream);
}

// Gives the device's address of the packed bytes.
std::byte* OutgoingMessage::allocate(Peers& peers) {
  const auto staging =
      bytes() >= context_.sizes.leastLarge ? peers.ownStagingFor(destination_) : nullptr;
  const std::optional<std::size_t> offset = staging ? staging->take(bytes()) : std::nullopt;
  if (!offset) {
    memory_->payload = context_.allocate(bytes());
    return memory_->payload.onDevice;
  }
  staging_ = staging;
  memory_->staging = staging->memory();
  header_.offsetInStaging = *offset;
  return staging->memory().get() + *offset;
}

void OutgoingMessage::post(const Endpoint& endpoint) {
  endpoint.group.health().check("send");
  if (context_.domain.failedEpochs() > epoch_) {
    throw AbortError(
        "a send on the GPU came after a failed call, and may have had that one's output as its "
        "input");
  }
  const std::byte* const packed = memory_->payload.onHost.get();
  const bool isLarge = bytes() >= context_.sizes.leastLarge;
  const ScopedCallLabel label(isLarge ? kGpuHeaderLabel : CallLabel{header_.shape.typeLabel});
  const auto send = [&](ConstBuffer data, Tag tag) {
    parts_.emplace_back().send(endpoint, data, destination_, tag);
  };
  const auto receiveReply = [&](RankInfo& reply) {
    parts_.emplace_back().receive(endpoint, std::as_writable_bytes(std::span(&reply, 1)),
                                  destination_, {header_.number, TagSpace::kGpuReply, {}, tag_});
  };
  if (!isLarge) {
    send({packed, header_.shape.count, header_.shape.type, elementSize_}, {tag_, TagSpace::kGpu});
    return parts_.back().startTimeout(endpoint);
  }
  header_.number = ++largeMessagesSent;
  header_.sender = endpoint.peers.infoFor(destination_);
  send(std::as_bytes(std::span(&header_, 1)), {tag_, TagSpace::kGpu});
  receiveReply(replies_[0]);
  parts_.back().startTimeout(endpoint);
  if (staging_) return receiveReply(replies_[1]);
  for (std::size_t done = 0; done < bytes(); done += context_.sizes.chunk) {
    send(std::span(packed + done, std::min(context_.sizes.chunk, bytes() - done)),
         {header_.number, TagSpace::kGpuPayload, {}, tag_});
  }
}

Awaited OutgoingMessage::advance(const Endpoint& endpoint) noexcept {
  try {
    if (!std::exchange(isPosted_, true)) post(endpoint);
    if (isAwaited_ && !std::exchange(isTimed_, true)) {
      for (const HostMessage& part : parts_) part.startTimeout(endpoint);
    }
  } catch (const std::exception& error) {
    endpoint.group.health().abort(error.what());
    error_ = std::current_exception();
  }
  if (std::ranges::any_of(parts_, &HostMessage::isPending)) return Awaited::kWake;
  if (replies_[0].context != 0) endpoint.peers.learn(destination_, replies_[0]);
  end();
  return Awaited::kNothing;
}

void OutgoingMessage::close() noexcept {
  for (HostMessage& part : parts_) part.close();
  if (!isPosted_)
    error_ = std::make_exception_ptr(AbortError("send: its group was closed before it had left"));
  end();
}

void OutgoingMessage::end() {
  for (const HostMessage& part : parts_) error_ = error_ ? error_ : part.error();
  if (staging_) error_ ? staging_->noteFailure() : staging_->giveBack(header_.offsetInStaging);
  if (error_) context_.domain.fail(epoch_, error_);
  if (onEnd_) std::exchange(onEnd_, nullptr)(error_);
}

}  // namespace wigwag::detail::gpu::p2p
