#pragma once

#include <wigwag/array.h>
#include <wigwag/buffer.h>
#include <wigwag/collective_op.h>
#include <wigwag/export.h>
#include <wigwag/options.h>
#include <wigwag/reduction.h>
#include <wigwag/request.h>
#include <wigwag/status.h>
#include <wigwag/store.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace wigwag::detail::communicator {
class Group;
}

namespace wigwag {

/// As the source of a receive: whichever rank sends first.
inline constexpr int kAnySource = -1;

/// As the colour of a split: this rank joins no group.
inline constexpr int kNoColour = -1;

/// Keeps a buffer registered with this rank's RDMA devices. Destroy it before the buffer is freed.
/// It may outlive its communicator.
class [[nodiscard]] Registration {
 public:
  Registration() = default;
  Registration(Registration&&) noexcept = default;
  Registration& operator=(Registration&&) noexcept = default;

 private:
  friend class Communicator;
  std::shared_ptr<void> ticket_;
};

/// One rank's handle on a group of ranks, for collectives and messages on host buffers.
///
/// All ranks make the same collective calls in the same order. Each call has an `Async` form, which
/// returns at once and copies its counts. Any thread may call. Inputs are never modified, and may
/// overlap an output only in the ways that a call names as in place.
///
/// An `ArgumentError` leaves the communicator usable. So does a message to or from a rank that has
/// left. Any other `Error` is final: later calls throw it again, and only `shrink` recovers. A call
/// never returns or throws while the library still uses its buffers. A rank's death fails the
/// communicator only once a call needs that rank.
class WIGWAG_API Communicator {
 public:
  /// Takes this rank's bytes and returns those of all ranks, in rank order.
  using Exchange = std::function<std::vector<std::string>(const std::string&)>;

  /// Finds the other ranks through `store`. A store can serve several communicators in turn.
  Communicator(std::shared_ptr<Store> store, int rank, int size,
               const Options& options = Options::fromEnvironment());

  /// Under mpirun or srun, or from RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
  static Communicator fromEnvironment(const Options& options = Options::fromEnvironment());

  /// Finds the other ranks through an allgather that you already have, as <wigwag/mpi.h> does.
  static Communicator fromExchange(const Exchange& exchange, int rank, int size,
                                   const Options& options = Options::fromEnvironment());

  /// Waits until a running group admits this process with `grow` at the same store, and returns
  /// that group. It needs the group's `Options::secret`, or else the same secret file. Throws
  /// `SetupError` if no group admits it within the timeout.
  static Communicator join(std::shared_ptr<Store> store,
                           const Options& options = Options::fromEnvironment());

  Communicator(Communicator&&) noexcept;
  Communicator& operator=(Communicator&&) noexcept;

  /// Finishes the calls in flight, delivers what was sent, and tells the others that this rank
  /// left.
  ~Communicator();

  int rank() const;
  int size() const;

  /// This rank in the whole job, which is how the text of an error and the job's status name it.
  int globalRank() const;
  /// What they call this group beside its ranks, in up to 200 bytes. It holds for this rank.
  void setName(std::string name);

  // Reductions. In place when there is one buffer, or when input and output are the same.

  /// Every rank gets the reduction of all ranks' elements, with the same bits.
  void allreduce(Buffer data, const Reduction& op = {});
  void allreduce(ConstBuffer input, Buffer output, const Reduction& op = {});
  Request allreduceAsync(Buffer data, const Reduction& op = {});
  Request allreduceAsync(ConstBuffer input, Buffer output, const Reduction& op = {});

  /// Reduces over several buffers of one length on each rank, and over the ranks. Every one of
  /// those buffers gets the result.
  void allreduceReplicas(std::span<const Buffer> replicas, const Reduction& op = {});
  Request allreduceReplicasAsync(std::span<const Buffer> replicas, const Reduction& op = {});

  /// One allreduce for each buffer of `batch`, with the small ones fused. All have one type.
  void allreduceBatch(std::span<const Buffer> batch, const Reduction& op = {});
  Request allreduceBatchAsync(std::span<const Buffer> batch, const Reduction& op = {});

  /// Only `root` gets the reduction. The other ranks' outputs are ignored.
  void reduce(Buffer data, int root, const Reduction& op = {});
  void reduce(ConstBuffer input, Buffer output, int root, const Reduction& op = {});
  Request reduceAsync(Buffer data, int root, const Reduction& op = {});
  Request reduceAsync(ConstBuffer input, Buffer output, int root, const Reduction& op = {});

  /// Rank r gets part r of the reduction. In place when `output` is that part of `input`.
  void reduceScatter(ConstBuffer input, Buffer output, const Reduction& op = {});
  void reduceScatterv(ConstBuffer input, Counts counts, Buffer output, const Reduction& op = {});
  Request reduceScatterAsync(ConstBuffer input, Buffer output, const Reduction& op = {});
  Request reduceScattervAsync(ConstBuffer input, Counts counts, Buffer output,
                              const Reduction& op = {});

  // Moving data. Every rank passes the same `counts`, also where only the root needs them.

  /// Every rank gets the root's elements. The other ranks' inputs are ignored.
  void broadcast(Buffer data, int root);
  void broadcast(ConstBuffer input, Buffer output, int root);
  Request broadcastAsync(Buffer data, int root);
  Request broadcastAsync(ConstBuffer input, Buffer output, int root);

  /// Part r of every `output` becomes rank r's `input`. In place when `input` is this rank's part
  /// of `output`, which is what the form with one buffer assumes.
  void allgather(Buffer data);
  void allgather(ConstBuffer input, Buffer output);
  void allgatherv(ConstBuffer input, Buffer output, Counts counts);
  Request allgatherAsync(Buffer data);
  Request allgatherAsync(ConstBuffer input, Buffer output);
  Request allgathervAsync(ConstBuffer input, Buffer output, Counts counts);

  /// Like `allgather`, but only `root` gets the parts. The other ranks' outputs are ignored.
  void gather(ConstBuffer input, Buffer output, int root);
  void gatherv(ConstBuffer input, Buffer output, Counts counts, int root);
  Request gatherAsync(ConstBuffer input, Buffer output, int root);
  Request gathervAsync(ConstBuffer input, Buffer output, Counts counts, int root);

  /// Rank r gets part r of the root's `input`. The other ranks' inputs are ignored. In place when
  /// the root's `output` is its own part of `input`.
  void scatter(ConstBuffer input, Buffer output, int root);
  void scatterv(ConstBuffer input, Counts counts, Buffer output, int root);
  Request scatterAsync(ConstBuffer input, Buffer output, int root);
  Request scattervAsync(ConstBuffer input, Counts counts, Buffer output, int root);

  /// Part r of `input` goes to rank r, and part r of `output` comes from it. Never in place.
  /// Here each rank passes counts of its own.
  void alltoall(ConstBuffer input, Buffer output);
  void alltoallv(ConstBuffer input, Counts inputCounts, Buffer output, Counts outputCounts);
  Request alltoallAsync(ConstBuffer input, Buffer output);
  Request alltoallvAsync(ConstBuffer input, Counts inputCounts, Buffer output, Counts outputCounts);

  /// Ends once every rank has called it.
  void barrier();
  Request barrierAsync();

  /// Any of the collectives, chosen at run time.
  void run(const CollectiveOp& op);
  Request runAsync(const CollectiveOp& op);

  /// For a framework's own collectives, which it makes before its user's. They take no number, and
  /// errors call them "set-up".
  void runForSetUp(const CollectiveOp& op);

  // Point-to-point messages. They are not ordered with the collectives, but those with one source
  // and tag arrive in order.

  /// Ends when `data` may be reused and the message would outlive this process. A large message
  /// waits for its receiver.
  void send(ConstBuffer data, int destination, std::int64_t tag = 0);
  Request sendAsync(ConstBuffer data, int destination, std::int64_t tag = 0);

  /// Takes the first message with `tag` from `source`, which may be `kAnySource`, or from
  /// `sources`.
  Received receive(Buffer data, int source, std::int64_t tag = 0);
  Received receive(Buffer data, std::span<const int> sources, std::int64_t tag = 0);
  Request receiveAsync(Buffer data, int source, std::int64_t tag = 0);
  Request receiveAsync(Buffer data, std::span<const int> sources, std::int64_t tag = 0);

  // Strided arrays. Other ranks may match these with the plain calls. An array is packed a small
  // slice at a time, and nothing between its elements is touched. One that is to be written must
  // not overlap itself. The descriptor is copied.

  void allreduceArray(const ArrayDescriptor& data, const Reduction& op = {});
  void broadcastArray(const ArrayDescriptor& data, int root);
  void sendArray(const ConstArrayDescriptor& data, int destination, std::int64_t tag = 0);
  Received receiveArray(const ArrayDescriptor& data, int source, std::int64_t tag = 0);
  Request allreduceArrayAsync(const ArrayDescriptor& data, const Reduction& op = {});
  Request broadcastArrayAsync(const ArrayDescriptor& data, int root);
  Request sendArrayAsync(const ConstArrayDescriptor& data, int destination, std::int64_t tag = 0);
  Request receiveArrayAsync(const ArrayDescriptor& data, int source, std::int64_t tag = 0);

  // Groups. They share this rank's connections, threads and memory limit, and may outlive it.

  /// A collective that makes one group for each colour, ranked by `key` and then by present rank.
  std::optional<Communicator> split(int colour, int key = 0);

  /// The group of `ranks`, ranked as listed. Only they call it, all with the same list.
  Communicator subgroup(std::span<const int> ranks);

  /// A collective that admits `count` processes which call `join` at `store`, and returns the group
  /// of all. Members keep their ranks and connections, and newcomers take the highest ranks. The
  /// result replaces this communicator, whose later calls throw. If a newcomer dies or does not
  /// come within the timeout, all members get a `SetupError`, and this communicator stays usable.
  Communicator grow(std::shared_ptr<Store> store, int count);

  /// Pins `data`, so that RDMA moves large parts of it with no copy, in all of this rank's groups.
  /// No other rank takes part, and it costs nothing where RDMA is not in use. Throws
  /// `ResourceError` if the limit on locked memory is too low; the communicator stays usable.
  Registration registerBuffer(ConstBuffer data);

  // Failure.

  /// Fails this communicator on every rank, with an `AbortError` that carries `reason`.
  void abort(std::string_view reason) noexcept;

  /// After a failure or a death, every survivor calls this once and gets a working communicator of
  /// them all, in their old order. They agree by themselves on who is left. A rank that is frozen
  /// or cut off is fenced out, and going on takes a majority of the ranks that are not proved dead,
  /// or half with the lowest. A rank that is left out or in the minority gets a `PeerError`.
  Communicator shrink();

  /// How many collectives have succeeded on this rank. They are numbered from 1 in each group.
  std::uint64_t finishedCalls() const;

  /// Of the result of `shrink`: the number of the last collective of the old group that succeeded
  /// on every survivor. A rank whose old group has more `finishedCalls` is ahead. Otherwise 0.
  std::uint64_t finishedBeforeShrink() const;

  /// Throws the communicator's error, if it has failed. The death of a rank that no call has needed
  /// is not a failure.
  void check() const;

  /// Changes `Options::timeout` for this rank.
  void setTimeout(std::chrono::milliseconds timeout);

  /// For a framework that cuts timeouts to `limit` as its program ends. Returns the shorter of that
  /// and the group's timeout. If that is `limit`, errors say from now on where it comes from.
  std::chrono::milliseconds beginExitTimeout(std::chrono::milliseconds limit);

  /// For a framework that finds that calls were paired wrongly. Fails the group on every rank with
  /// a `MismatchError` that names this rank and goes on with `what`, and throws the group's error
  /// as that of `call`.
  void failWithMismatch(std::string_view call, std::string_view what);

  /// This rank's latest collectives, oldest first, one a line: something to log with an error.
  std::string recentCalls() const;

  /// The whole job's status. It is no collective: any thread of any rank may ask at any time, also
  /// while others are blocked in calls, or after a failure.
  JobStatus status(StatusDetail detail = StatusDetail::kCounts) const;

 private:
  friend class detail::communicator::Group;
  explicit Communicator(std::unique_ptr<detail::communicator::Group> group) noexcept;

  std::unique_ptr<detail::communicator::Group> group_;
};

}  // namespace wigwag
