#pragma once

#include <cuda_runtime_api.h>
#include <wigwag/array.h>
#include <wigwag/communicator.h>
#include <wigwag/cuda/failure_domain.h>
#include <wigwag/export.h>

#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>

namespace wigwag {

/// Tagged messages between GPU buffers, for frameworks. They are matched on the host, so an
/// unmatched one holds up nothing, and no third rank takes part. They cannot be captured.
///
/// A message must have the count, the type and the `CallLabel::type` of its receive. It never
/// matches a message on host buffers. Any thread may call, and no call waits for a peer.
class WIGWAG_API CudaP2p {
 public:
  /// Gives pinned memory, and should keep it for reuse. It is asked once or twice for each message.
  using PinnedAllocator = std::function<std::shared_ptr<std::byte>(std::size_t bytes)>;

  /// Runs once when a message has ended, with its error or null. It must not block or call CUDA.
  using OnEnd = std::function<void(const std::exception_ptr&)>;

  /// A receive that has been posted. It may outlive its `CudaP2p`.
  class Receive {
   public:
    enum class Waiting : std::uint8_t {
      kInStream,  ///< leaves the GPU to others, but holds up the stream's hardware queue
      kInKernel,  ///< the other way round
    };

    virtual ~Receive() = default;

    /// Enqueues the wait for the message, and its copy to the receive's array. Call it once. After
    /// a failure, what has not arrived is filled with NaN or zeros, and the word at `hasFailed`, a
    /// device address or null, is set to 1 in place of 0.
    virtual void enqueue(cudaStream_t stream, Waiting waiting, std::uint64_t* hasFailed) = 0;

    /// Says that the program counts on the message. That starts its timeout, and makes its failure
    /// one of the domain's current epoch. `onEnd` runs after that failure has been counted, and
    /// before the stream goes on. Only the first call has an effect.
    virtual void relyOn(OnEnd onEnd) = 0;

    /// The host's request that meets the sender. Wait for it, or ask it for the source.
    virtual const Request& match() const = 0;

    /// Whether it has met its sender, or has failed.
    virtual bool isMatched() const noexcept = 0;

    /// Whether all of it is within the GPU's reach, or it has failed. A large one from another GPU
    /// gets so far only after `enqueue`.
    virtual bool hasEnded() const noexcept = 0;

    virtual std::exception_ptr error() const = 0;
  };

  /// Sends to ranks on the same GPU share this much of its memory. Those that find no room in it
  /// go through the host.
  static constexpr std::size_t kStagingBytes = std::size_t{256} << 20;

  /// On the current device. No other rank takes part. `world` must outlive the result, and can have
  /// no other.
  static std::unique_ptr<CudaP2p> create(Communicator& world, const CudaFailureDomain& domain,
                                         PinnedAllocator allocatePinned);

  /// Withdraws the receives that have met no message. Enqueue the others first, or their senders
  /// may fail. `pollUntilIdle` must then have given true, or `world` have failed.
  virtual ~CudaP2p() = default;

  /// Enqueues a copy of `data`, after which the stream goes on. The message leaves later, unless
  /// the domain's current epoch has failed by then. Its own failure is one of that epoch.
  virtual void send(const ConstArrayDescriptor& data, int destination, std::int64_t tag,
                    cudaStream_t stream, OnEnd onEnd) = 0;

  /// `source` may be `kAnySource`.
  virtual std::shared_ptr<Receive> receive(const ArrayDescriptor& data, int source,
                                           std::int64_t tag) = 0;

  /// The bytes that are held for the sends, and for the receives, that have not ended.
  virtual std::size_t bytesOfSends() = 0;
  virtual std::size_t bytesOfReceives() = 0;

  /// Whether all sends have ended, and all receives that have been enqueued. It does not count one
  /// that waits in a kernel and has met no message.
  virtual bool isIdle() = 0;

  /// The same, for a program that waits until it is true, and then also that no peer needs a reply.
  /// A send's timeout stops when it is matched, and this starts it again for the sends so far. It
  /// also fails `world` if the CUDA context has failed.
  virtual bool pollUntilIdle() = 0;
};

}  // namespace wigwag
