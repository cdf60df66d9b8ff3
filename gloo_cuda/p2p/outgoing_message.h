#pragma once

#include <array>
#include <atomic>
#include <deque>
#include <memory>
#include <utility>

#include "gloo_cuda/p2p/message.h"

namespace wigwag::detail::gpu::p2p {

class OutgoingMessage final : public Message {
 public:
  // Enqueues the packing.
  OutgoingMessage(const Endpoint& endpoint, const api::DeviceArray& array, int destination,
                  std::int64_t tag, devices::Stream stream, CudaP2p::OnEnd onEnd);

  std::size_t bytes() const { return header_.bytes; }
  // Messages with the same one are matched in order.
  std::pair<int, std::int64_t> channel() const { return {destination_, tag_}; }
  bool isPacked() const { return loadWord(packedFlag()) != 0; }

  // A send is timed until it is matched. Its receiver may then take its time, unless the program
  // waits for the send's end, and says so with this. It gives true the first time.
  bool markAwaited() { return !isAwaited_.exchange(true); }

  // Only once it is packed, or the group has failed. Its first call posts the message.
  Awaited advance(const Endpoint& endpoint) noexcept override;
  // After the last `advance`, if the message is not over.
  void close() noexcept;

 private:
  Word& packedFlag() const { return *reinterpret_cast<Word*>(memory_->flags.onHost.get()); }
  std::byte* allocate(Peers& peers);
  void post(const Endpoint& endpoint);
  void end();

  Context& context_;
  const CudaFailureDomain::Epoch epoch_ = context_.domain.epoch();
  const int destination_;
  const std::int64_t tag_;
  const std::size_t elementSize_;
  CudaP2p::OnEnd onEnd_;
  const std::shared_ptr<MessageMemory> memory_ = std::make_shared<MessageMemory>();
  std::shared_ptr<StagingMemory> staging_;  // null unless it is staged
  Header header_;
  std::array<RankInfo, 2> replies_;
  std::atomic<bool> isAwaited_ = false;
  bool isTimed_ = false;
  bool isPosted_ = false;
  std::exception_ptr error_;
  std::deque<HostMessage> parts_;
};

}  // namespace wigwag::detail::gpu::p2p
