#pragma once

#include <bit>
#include <cstddef>
#include <span>
#include <vector>

#include "communicator/engines/operation.h"

namespace wigwag::detail::engines {

// What a rank divides the sum of its replicas by, so that it stays in the type's range. The average
// divides by the rest at the end. A power of two costs no precision, but with more than 8 replicas
// the quotient could round up so far that the end overflows.
constexpr int divisorOfReplicas(const call::Signature& signature, std::size_t replicas) {
  const bool hasShortRange = isNarrowFloat(signature.type) && signature.type != DataType::kBFloat16;
  if (signature.op != ReduceOp::kAverage || !hasShortRange) return 1;
  return static_cast<int>(replicas <= 8 ? std::bit_ceil(replicas) : replicas);
}

// An allreduce of several buffers, as one or more plain allreduces under one call number.
class MultiBufferOperation final : public Operation {
 public:
  // Small buffers of a batch are fused into one of up to `fusionBytes`, which all ranks agree on.
  MultiBufferOperation(Operation& plain, int size, std::size_t fusionBytes)
      : plain_(plain), size_(size), fusionBytes_(fusionBytes) {}

  void start(const call::Call& call, std::uint64_t sequence) override;
  progress::Progress advance() override;
  void arm(progress::SleepPlan& plan) override { plain_.arm(plan); }
  void disarm() noexcept override { plain_.disarm(); }
  std::vector<int> awaited() const override { return plain_.awaited(); }
  bool mayStillFinish() const override { return plain_.mayStillFinish(); }
  void cancel() noexcept override { plain_.cancel(); }

 private:
  void reduceReplicasLocally();
  void takeNextOfBatch();
  void copyResultOut();

  Operation& plain_;
  const int size_;
  const std::size_t fusionBytes_;
  std::vector<std::byte> fused_;
  std::vector<const void*> sources_;

  const call::Call* call_ = nullptr;
  std::uint64_t sequence_ = 0;
  call::Call plainCall_;
  std::span<const Buffer> current_;
  std::span<const Buffer> rest_;
};

}  // namespace wigwag::detail::engines
