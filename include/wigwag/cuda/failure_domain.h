#pragma once

#include <wigwag/export.h>

#include <cstdint>
#include <exception>
#include <memory>

namespace wigwag::detail::gpu::group {
class CudaGroup;
class FailureDomain;
}  // namespace wigwag::detail::gpu::group

namespace wigwag {

/// The `CudaCommunicator`s of one rank whose calls take each other's outputs as inputs.
///
/// A stream runs on after a failed call, so the next call could hand its output to healthy peers.
/// In a domain, a call that starts on the GPU after a failed one fails too, and with it its
/// communicator, on every rank.
///
/// Each call belongs to the *epoch* in which it was enqueued or captured, and is failed only by
/// calls of that epoch. Once the program knows of a failure, it starts the next epoch, in which the
/// communicators that have not failed work as before. A graph from an earlier epoch fails whenever
/// it is launched, and that counts as a failure of the current epoch.
///
/// Copies refer to the same domain. Any thread may call, and only `failureFlag` calls CUDA.
class WIGWAG_API CudaFailureDomain {
 public:
  using Epoch = std::uint64_t;

  CudaFailureDomain();

  /// The current one. They count from 0.
  Epoch epoch() const noexcept;

  /// How many epochs have failed: all before the current one, and perhaps that one. A failed call
  /// is counted before any later work on its stream runs.
  std::uint64_t failedEpochs() const noexcept;

  /// A device address for your kernels: not 0 in the work that follows a failed call of `epoch` on
  /// its stream. The first call pins memory, so it must come before any capture.
  const std::uint64_t* failureFlag(Epoch epoch) const;

  /// The first error of the latest epoch that has failed, or null. May wait up to a second for the
  /// ranks to agree on the cause.
  std::exception_ptr error() const;

  /// Fails the calls of `epoch` that have not started, for a fault that the program found itself.
  void fail(Epoch epoch, std::exception_ptr error) const;

  /// Starts the next epoch, if `epoch` is the current one and has failed.
  void advanceFrom(Epoch epoch) const;

  /// True if every call has ended, and no graph holds one.
  bool isIdle() const;

 private:
  friend class detail::gpu::group::CudaGroup;

  std::shared_ptr<detail::gpu::group::FailureDomain> state_;
};

}  // namespace wigwag
