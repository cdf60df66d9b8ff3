#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "gloo_cuda/p2p/message.h"

namespace wigwag::detail::gpu::p2p {

// A small one is ended by the callback of its one host message. The thread moves a large one on.
class IncomingMessage final : public Message, public CudaP2p::Receive {
 public:
  // Posts the receive.
  IncomingMessage(std::shared_ptr<Context> context, communicator::Group& group,
                  const api::DeviceArray& array, int source, std::int64_t tag);

  bool isLarge() const { return copy_.bytes >= context_->sizes.leastLarge; }
  // Unless it is over: whether its stream or its sender counts on it, and whether its stream does.
  bool isUnderWay() const;
  bool isUnfinished() const;
  std::size_t pinnedBytes() const;

  void enqueue(cudaStream_t stream, Waiting waiting, std::uint64_t* hasFailed) override;
  void relyOn(CudaP2p::OnEnd onEnd) override;
  const Request& match() const override { return match_; }
  bool isMatched() const noexcept override { return isMatched_; }
  bool hasEnded() const noexcept override { return hasEnded_; }
  std::exception_ptr error() const override;

  Awaited advance(const Endpoint& endpoint) noexcept override;
  // After the last `advance`, if the message is not over. Ends it, and releases its stream.
  void close() noexcept;

 private:
  protocol::ReceiveFlags& flags() const;
  bool isReleased() const { return loadWord(flags().arrived) == protocol::ReceiveFlags::kWhole; }
  Awaited awaitStream() const { return isEnqueued_ ? Awaited::kStream : Awaited::kWake; }

  void enqueueChunks(protocol::MessageCopy copy, bool usesKernel, devices::Stream stream) const;
  void onMatch(const std::exception_ptr& error);
  void takeHeader(const Endpoint& endpoint);
  Awaited receiveChunks(const Endpoint& endpoint);
  Awaited finish(const Endpoint& endpoint);
  void reply(const Endpoint& endpoint, HostMessage& message);
  void end(const std::exception_ptr& error);
  void release();

  const std::shared_ptr<Context> context_;
  const MessageShape shape_;
  const std::int64_t tag_;
  const std::chrono::milliseconds timeout_;
  const std::shared_ptr<MessageMemory> memory_ = std::make_shared<MessageMemory>();
  protocol::MessageCopy copy_;

  std::atomic<bool> hasHeader_ = false;
  std::atomic<bool> isMatched_ = false;
  std::atomic<bool> hasEnded_ = false;
  std::atomic<bool> isEnqueued_ = false;  // written under the mutex
  std::atomic<bool> waitsInStream_ = false;
  mutable Mutex mutex_;
  std::optional<CudaFailureDomain::Epoch> epoch_ WIGWAG_GUARDED_BY(mutex_);
  CudaP2p::OnEnd onEnd_ WIGWAG_GUARDED_BY(mutex_);
  std::exception_ptr error_ WIGWAG_GUARDED_BY(mutex_);

  // The thread's own, once it has the header.
  Header header_;
  RankInfo reply_;
  int source_ = 0;
  std::size_t postedChunks_ = 0;
  bool isConsumed_ = false;
  HostMessage firstReply_;
  HostMessage part_;  // the chunk that is on its way, or the second reply

  std::shared_ptr<progress::Completion> completion_;  // of `match_`
  Request match_;  // last, since its destructor runs the callback
};

}  // namespace wigwag::detail::gpu::p2p
