#pragma once

#include <wigwag/array.h>
#include <wigwag/buffer.h>
#include <wigwag/call_label.h>
#include <wigwag/communicator.h>
#include <wigwag/cuda/device_pointer.h>
#include <wigwag/cuda/failure_domain.h>
#include <wigwag/export.h>
#include <wigwag/reduction.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <type_traits>
#include <vector>

namespace wigwag::detail::gpu::group {
class CudaGroup;
}

namespace wigwag {

namespace detail {

template <class List>
concept CudaPointerList =
    std::is_base_of_v<CudaPointerBase, typename std::remove_reference_t<List>::value_type>;
}  // namespace detail

/// One message of `CudaCommunicator::sendReceive`. Its two sides must have the same `typeLabel`.
struct CudaSend {
  ConstBuffer data;
  int destination = 0;
  std::uint32_t typeLabel = CallLabel::current().type;
};

struct CudaReceive {
  Buffer data;
  int source = 0;
  std::uint32_t typeLabel = CallLabel::current().type;
};

/// One rank's handle on a group of ranks, for collectives and messages on GPU buffers.
///
/// Each call does what `Communicator`'s call of that name does, but only enqueues the work on a
/// stream and returns. All can be captured in a CUDA graph. All ranks make the same collective
/// calls in the same order, and they run in that order, also on different streams. Any thread may
/// call. Ranks that are threads on one GPU may wait a few ms for each other, to launch in turn.
///
/// An `ArgumentError` leaves the communicator usable. After any other failure the streams run on,
/// floating-point outputs hold NaN and others zeros, and `check`, `waitAsync` and the next call
/// throw the error. Where NCCL moves the data, outputs are filled only in graphs.
class WIGWAG_API CudaCommunicator {
 public:
  /// A collective over `world`, which need not outlive the result. Uses the current device.
  explicit CudaCommunicator(Communicator& world);

  /// The same, for a communicator whose calls fail once any call of `domain` has.
  CudaCommunicator(Communicator& world, const CudaFailureDomain& domain);

  /// The same for a rank with host buffers, which needs no GPU. Its calls ignore their stream,
  /// block until they are done, and throw their own error.
  static CudaCommunicator onHost(Communicator& world);

  CudaCommunicator(CudaCommunicator&&) noexcept;
  CudaCommunicator& operator=(CudaCommunicator&&) noexcept;

  /// Waits for the calls in flight, and prints the error of a failed one if it was never thrown.
  /// Graphs that hold its calls keep what they need.
  ~CudaCommunicator();

  int rank() const;
  int size() const;
  /// -1 for a rank with host buffers.
  int getDeviceID() const;
  /// Whether NCCL moves the data. The same on all ranks.
  bool usesNccl() const;

  // In place, on the buffer's own stream.

  template <class T>
  void allreduce(CudaDevicePointer<T>& data, const Reduction& op = {}) {
    allreduce(data.view(), data.getStream(), op);
    track(data);
  }

  template <class T>
  void broadcast(CudaDevicePointer<T>& data, int root) {
    broadcast(data.view(), root, data.getStream());
    track(data);
  }

  // The same on a vector, array or span of up to 32 like buffers, each in the order of its own
  // stream. They may lie on several GPUs, but at least one is on this rank's.

  /// Reduces over the buffers and over the ranks; all get the result.
  template <detail::CudaPointerList Buffers>
  void allreduce(Buffers&& buffers, const Reduction& op = {}) {
    allreduceList(listOf(buffers), op);
  }

  /// All get the elements of the root's buffer number `source`.
  template <detail::CudaPointerList Buffers>
  void broadcast(Buffers&& buffers, int root, std::size_t source = 0) {
    broadcastList(listOf(buffers), root, source);
  }

  // On any memory that this device can reach, and any of its streams.

  void allreduce(Buffer data, cudaStream_t stream, const Reduction& op = {});
  void allreduce(ConstBuffer input, Buffer output, cudaStream_t stream, const Reduction& op = {});

  void reduce(Buffer data, int root, cudaStream_t stream, const Reduction& op = {});
  void reduce(ConstBuffer input, Buffer output, int root, cudaStream_t stream,
              const Reduction& op = {});

  void reduceScatter(ConstBuffer input, Buffer output, cudaStream_t stream,
                     const Reduction& op = {});
  void reduceScatterv(ConstBuffer input, Counts counts, Buffer output, cudaStream_t stream,
                      const Reduction& op = {});

  void broadcast(Buffer data, int root, cudaStream_t stream);
  void broadcast(ConstBuffer input, Buffer output, int root, cudaStream_t stream);

  void allgather(Buffer data, cudaStream_t stream);
  void allgather(ConstBuffer input, Buffer output, cudaStream_t stream);
  void allgatherv(ConstBuffer input, Buffer output, Counts counts, cudaStream_t stream);

  void gather(ConstBuffer input, Buffer output, int root, cudaStream_t stream);
  void gatherv(ConstBuffer input, Buffer output, Counts counts, int root, cudaStream_t stream);

  void scatter(ConstBuffer input, Buffer output, int root, cudaStream_t stream);
  void scatterv(ConstBuffer input, Counts counts, Buffer output, int root, cudaStream_t stream);

  void alltoall(ConstBuffer input, Buffer output, cudaStream_t stream);
  void alltoallv(ConstBuffer input, Counts inputCounts, Buffer output, Counts outputCounts,
                 cudaStream_t stream);

  /// Holds the stream until every rank's stream has come this far.
  void barrier(cudaStream_t stream);

  /// Any of the collectives, chosen at run time. A batch is one allreduce for each of its buffers.
  void run(const CollectiveOp& op, cudaStream_t stream);

  /// Collectives that do not use each other's outputs. NCCL runs them as one group, so all ranks
  /// pass the same list.
  void runTogether(std::span<const CollectiveOp> ops, cudaStream_t stream);

  // Messages. Only their two ranks call, and they take their place in each one's order of calls.
  // They have no tags: those from one rank to another match in order, and both sides pass the same
  // number of bytes.

  /// May hold the stream until the receiver's stream has come to the matching receive.
  void send(ConstBuffer data, int destination, cudaStream_t stream);
  void receive(Buffer data, int source, cudaStream_t stream);

  /// Messages that move on together, so ranks that send to each other cannot deadlock. Each peer
  /// passes its side of them in one call too.
  void sendReceive(std::span<const CudaSend> sends, std::span<const CudaReceive> receives,
                   cudaStream_t stream);

  // Strided arrays, whose elements this device can reach. Other ranks may match these with the
  // plain calls. One that is to be written must not overlap itself. The descriptor is copied.

  void allreduceArray(const ArrayDescriptor& data, cudaStream_t stream, const Reduction& op = {});
  void broadcastArray(const ArrayDescriptor& data, int root, cudaStream_t stream);
  void sendArray(const ConstArrayDescriptor& data, int destination, cudaStream_t stream);
  void receiveArray(const ArrayDescriptor& data, int source, cudaStream_t stream);

  // Making another stream wait for the calls. An event does that too, and is the usual way. But
  // where processes take turns on a GPU, a stream that waits for an event keeps the GPU for its
  // whole turn, about 2 ms, while the call behind the event needs the peer's turn. There, take a
  // `ticket` where you would record the event, and `await` it where you would wait for the event.

  /// Whether any rank shares its GPU with a rank in another process. The same on all ranks.
  bool isTimeSliced() const;

  /// Stands for this rank's calls on this communicator so far, those in graphs aside. It enqueues
  /// nothing, and can be awaited any number of times. A later ticket is never less.
  std::uint64_t ticket() const;

  /// Holds `stream` until the calls of `ticket` have ended, well or not, and returns at once. It
  /// works on every path. Throws `ArgumentError` during a capture, or for a ticket not given out.
  void await(std::uint64_t ticket, cudaStream_t stream);

  // Failure.

  /// Fails this communicator on every rank, and releases their streams.
  void abort(std::string_view reason) noexcept;

  /// Throws the communicator's error, if it has failed. Does not wait for calls in flight.
  void check() const;

  /// True if every call has ended, and no graph holds one.
  bool isIdle() const;

  /// A device address for your kernels: not 0 in the work that follows a failed call on its stream.
  const std::uint64_t* failureFlag() const;

  /// Changes `Options::timeout` for this rank's GPU calls, captured ones too.
  void setTimeout(std::chrono::milliseconds timeout);

 private:
  friend class detail::gpu::group::CudaGroup;

  struct List {
    std::vector<detail::CudaPointerBase*> owners;
    std::vector<Buffer> views;
  };

  template <class Buffers>
  static List listOf(Buffers& buffers) {
    List list;
    for (auto& buffer : buffers) {
      list.owners.push_back(&buffer);
      list.views.push_back(buffer.view());
    }
    return list;
  }

  explicit CudaCommunicator(std::shared_ptr<detail::gpu::group::CudaGroup> group) noexcept;
  void track(detail::CudaPointerBase& buffer);
  void allreduceList(const List& list, const Reduction& op);
  void broadcastList(const List& list, int root, std::size_t source);
  void runOnList(std::string_view what, const List& list,
                 const std::function<void(std::size_t, cudaStream_t)>& run);

  std::shared_ptr<detail::gpu::group::CudaGroup> group_;
};

}  // namespace wigwag
