#pragma once

// The front of the torch backend. `Backend` is what torch calls. Each of its methods turns tensors
// into buffers (`Staging`) and describes the library's calls on them (`TorchOp`), in collectives.cc
// and sparse.cc. `submit` hands that to the `DeviceBackend` of the tensors' device, in host/ or
// cuda/, and a `TorchGroup` owns those two. work.h and future.h have what an asynchronous call
// returns, and membership.cc makes one backend from another. All of this runs on the caller's
// thread, usually without the GIL.

#include <torch/headeronly/version.h>

#include <atomic>
#include <chrono>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <thread>
#include <torch/csrc/distributed/c10d/Backend.hpp>
#include <utility>
#include <vector>

#include "python/backend/c10d/torch_group.h"

namespace wigwag::python {

// One rank's end of a torch process group, for CPU and CUDA tensors.
class Backend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using TensorLists = std::vector<Tensors>;
  using StorePtr = c10::intrusive_ptr<c10d::Store>;

  // Connects to the other ranks through `store`.
  static c10::intrusive_ptr<Backend> create(const StorePtr& store, int rank, int size,
                                            std::chrono::milliseconds timeout,
                                            const GroupIdentity& identity);

  Backend(Communicator communicator, StorePtr store, std::chrono::milliseconds timeout,
          const GroupIdentity& identity = {});

  // One that is not connected until `reconfigure`.
  Backend(StorePtr store, int rank, int size, std::chrono::milliseconds timeout,
          const GroupIdentity& identity);

  // Tells the library and the flight recorder what the group is called.
  void setIdentity(const GroupIdentity& identity);
  GroupIdentity identity();

  // A collective that connects the ranks' GPUs if it is plain which each will use. `device` is this
  // rank's current one if it has started CUDA, and `deviceCount` the number that it can see.
  void connectChosenDevices(std::optional<int> device, int deviceCount);

  // Aborts every group of this process, and gives the backend of this one's survivors and the ranks
  // that they go on without. Like the next, it does not use a store, which may have died.
  using Shrunk = std::pair<c10::intrusive_ptr<Backend>, std::vector<int>>;
  Shrunk shrinkToSurvivors();

  // The backend of `ranks`, which alone call this.
  c10::intrusive_ptr<Backend> subgroup(const StorePtr& store, const std::vector<int>& ranks,
                                       std::chrono::milliseconds timeout,
                                       const GroupIdentity& identity);

  // Finishes the calls of every group of this process, and gives the backend of this one's ranks
  // and `count` newcomers. Rank 0's `settings`, a short text, come with it on all of them.
  using Grown = std::pair<c10::intrusive_ptr<Backend>, std::string>;
  Grown grow(const StorePtr& store, int count, std::string settings);

  // The newcomer's side of `grow`.
  static Grown join(const StorePtr& store, std::chrono::milliseconds timeout);

  // Numbers of collectives on CPU tensors. The second is set on the result of `shrinkToSurvivors`.
  std::uint64_t finishedCalls();
  std::optional<std::uint64_t> finishedBeforeShrink() const { return finishedBeforeShrink_; }

  // For people to read: this rank's latest collectives on CPU tensors.
  std::string recentCalls();

  // Collectives.

  WorkPtr broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override;
  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override;
  WorkPtr allreduce_coalesced(Tensors& tensors,
                              const c10d::AllreduceCoalescedOptions& options) override;
  WorkPtr reduce(Tensors& tensors, const c10d::ReduceOptions& options) override;
  WorkPtr allgather(TensorLists& outputs, Tensors& inputs,
                    const c10d::AllgatherOptions& options) override;
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_coalesced(TensorLists& outputs, Tensors& inputs,
                              const c10d::AllgatherOptions& options) override;
  WorkPtr allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::AllgatherOptions& options) override;
  WorkPtr gather(TensorLists& outputs, Tensors& inputs,
                 const c10d::GatherOptions& options) override;
#if TORCH_VERSION_MAJOR > 2 || TORCH_VERSION_MINOR >= 14
  WorkPtr gather_into_tensor(at::Tensor& output, at::Tensor& input,
                             const c10d::GatherOptions& options) override;
#endif
  WorkPtr scatter(Tensors& outputs, TensorLists& inputs,
                  const c10d::ScatterOptions& options) override;
  WorkPtr reduce_scatter(Tensors& outputs, TensorLists& inputs,
                         const c10d::ReduceScatterOptions& options) override;
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override;
  WorkPtr reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs,
                                          const c10d::ReduceScatterOptions& options) override;
  WorkPtr alltoall_base(at::Tensor& output, at::Tensor& input, std::vector<int64_t>& outputSplits,
                        std::vector<int64_t>& inputSplits,
                        const c10d::AllToAllOptions& options) override;
  WorkPtr alltoall(Tensors& outputs, Tensors& inputs,
                   const c10d::AllToAllOptions& options) override;
  WorkPtr barrier(const c10d::BarrierOptions& options) override;
  void monitoredBarrier(const c10d::BarrierOptions& options, bool waitAllRanks) override;

  // A blocking step of `allreduce_sparse`. Errors and the flight recorder name the whole.
  void allgatherForSparse(at::TensorList outputs, const at::Tensor& input,
                          std::chrono::milliseconds timeout);

  // Messages.

  WorkPtr send(Tensors& tensors, int destination, int tag) override;
  WorkPtr recv(Tensors& tensors, int source, int tag) override;
  WorkPtr recvAnysource(Tensors& tensors, int tag) override;

  // torch then gives a batch of messages one work. Only in a CUDA graph and over NCCL must they
  // move together. torch does not say for which batch it asks, so the package notes that
  // beforehand.
  bool supportsCoalescing() const override;
  static void noteBatch(bool hasUntaggedCudaMessage);
  void startCoalescing() override;
  WorkPtr endCoalescing() override;

  // Groups.

  bool supportsSplitting() const override { return true; }
  bool supportsShrinking() const override { return true; }
  c10::intrusive_ptr<c10d::Backend> split(const StorePtr& store, const std::vector<int>& ranks,
                                          const c10::intrusive_ptr<Options>& options) override;
  c10::intrusive_ptr<c10d::Backend> merge(const StorePtr& store,
                                          const c10::intrusive_ptr<Options>& options,
                                          const int& rank, const int& size) override;
  c10::intrusive_ptr<c10d::Backend> shrink(const std::vector<int64_t>& excluded, int flags,
                                           const c10::intrusive_ptr<Options>& options) override;
  void eagerConnectSingleDevice(at::Device device) override;
#ifdef C10D_BACKEND_HAS_RECONFIGURE
  bool supportsReconfigure() const override { return true; }
  c10d::ReconfigureHandle get_reconfigure_handle() const override { return handle_; }
  WorkPtr reconfigure(const c10d::ReconfigureOptions& options) override;
#endif

  const std::string getBackendName() const override { return "wigwag"; }
  c10::intrusive_ptr<Options> getBackendOptions() override;
  void setSequenceNumberForGroup() override {}  // every rank starts at 0
  std::uint64_t getSequenceNumberForGroup() override { return sequence_; }
  void setTimeout(std::chrono::milliseconds timeout) override;
  c10d::ErrorType getError() override;
  void waitForPendingWorks() override;
  void abort() override;
  void shutdown() override;

 private:
  // Null after `shutdown`, and while there is no connection. `group` throws then.
  std::shared_ptr<TorchGroup> groupIfOpen() const;
  std::shared_ptr<TorchGroup> group();

  static std::string makeHandle(int rank, const GroupIdentity& identity);

  // No call may run beside these two.
  void attach(Communicator communicator);
  void leave();

  template <class TorchOptions>
  TorchOp makeOp(const char* name, c10d::OpType type, const TorchOptions& options);
  WorkPtr submit(TorchOp&& operation, const CallSummary& summary);
  RecordedCall record(const CallSummary& summary, bool isMessage, std::uint64_t sequence);
  WorkPtr coalesce(WorkPtr work);
  WorkPtr submitMessage(const std::function<WorkPtr()>& submit);
  std::optional<at::Device> ncclDevice() const;
  void finishCudaCollectives(std::chrono::milliseconds timeout);
  int checkedRank(std::int64_t rank, const char* role) const;

  const StorePtr store_;
  const std::string handle_;          // names this backend in `reconfigure`
  std::set<std::int64_t> usedUuids_;  // by `reconfigure`
  std::atomic<std::chrono::milliseconds> timeout_;
  std::vector<int> originalRanks_;  // what each rank was before any `shrinkToSurvivors`
  std::optional<std::uint64_t> finishedBeforeShrink_;
  std::atomic<std::uint64_t> sequence_ = 0;
  GroupRecorder recorder_;
  std::once_flag firstCall_;
  mutable Mutex mutex_;
  GroupIdentity identity_ WIGWAG_GUARDED_BY(mutex_);
  std::shared_ptr<TorchGroup> group_ WIGWAG_GUARDED_BY(mutex_);
  bool isDestroyed_ WIGWAG_GUARDED_BY(mutex_) = false;
  // Set between startCoalescing and endCoalescing.
  std::optional<std::vector<WorkPtr>> coalesced_ WIGWAG_GUARDED_BY(mutex_);
  std::thread::id coalescer_ WIGWAG_GUARDED_BY(mutex_);
  std::exception_ptr coalescedError_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::python
