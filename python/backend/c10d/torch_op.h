#pragma once

#include <c10/util/SmallVector.h>
#include <wigwag/call_label.h>
#include <wigwag/collective_op.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <torch/csrc/distributed/c10d/Types.hpp>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "python/backend/c10d/recorder.h"
#include "python/backend/c10d/staging.h"
#include "python/backend/host/callback.h"

namespace wigwag::python {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

// A CollectiveOp that owns what it would borrow. All of that is on the heap, so it can be moved.
class OwnedCollectiveOp : public CollectiveOp {
 public:
  explicit OwnedCollectiveOp(Collective which) : CollectiveOp{.collective = which} {}

  void setCounts(std::vector<std::size_t> values) { counts = counts_ = std::move(values); }
  void setOutputCounts(std::vector<std::size_t> values) {
    outputCounts = outputCounts_ = std::move(values);
  }
  void setArray(const ArrayDescriptor& value) {
    array_ = std::make_unique<ArrayDescriptor>(value);
    array = array_.get();
  }
  void addToBatch(Buffer buffer) {
    batch_.push_back(buffer);
    batch = batch_;
  }
  std::span<Buffer> mutableBatch() { return batch_; }

  CallLabel label;

 private:
  std::vector<std::size_t> counts_;
  std::vector<std::size_t> outputCounts_;
  std::vector<Buffer> batch_;
  std::unique_ptr<ArrayDescriptor> array_;
};

// A send or a receive.
struct P2pOp {
  bool isSend = false;
  int peer = 0;  // may be kAnySource
  std::int64_t tag = 0;
  CallLabel label{};
  at::ScalarType dtype = at::ScalarType::Undefined;
  Buffer buffer{};
  std::optional<ArrayDescriptor> array{};  // if set, it stands for the buffer

  // Copies the tensor if it is not contiguous.
  void stageBuffer(Staging& staging, const at::Tensor& tensor) {
    buffer = isSend ? staging.read(tensor) : staging.write(tensor);
  }
};

// What one method of c10d::Backend asks for, whichever device its tensors are on: one or more of
// the library's calls, which are all collectives or all messages.
struct TorchOp {
  // Asynchronous, as torch treats all messages.
  TorchOp(const char* name, c10d::OpType type) : name(name), type(type) {}

  template <class TorchOptions>
  TorchOp(const char* name, c10d::OpType type, const TorchOptions& options)
      : name(name), type(type), async(options.asyncOp), timeout(options.timeout) {}

  bool isMessage() const { return !messages.empty(); }
  bool isReceive() const { return isMessage() && !messages.front().isSend; }
  bool hasOwnTimeout() const { return timeout.count() > 0; }
  std::size_t callCount() const { return collectives.size() + messages.size(); }

  // For collectives that start at once, even if a callback makes them.
  void carryOriginOfCallback() {
    if (const std::shared_ptr<host::Callback>& callback = host::Callback::current()) {
      for (OwnedCollectiveOp& op : collectives) op.label.origin = callback->origin();
    }
  }

  // The library refuses buffers that overlap, except as its in-place calls have them. torch does
  // not, so this gives the collectives copies of those that they could not use where they are.
  void separateBuffers(int rank);

  const char* name;  // as torch's profiler shows it
  c10d::OpType type;
  bool async = true;
  std::chrono::milliseconds timeout = c10d::kUnsetTimeout;
  std::uint64_t sequence = 0;
  RecordedCall recorded;
  Staging staging;
  c10::SmallVector<OwnedCollectiveOp, 1> collectives;
  std::vector<P2pOp> messages;              // more than one only in a batch on the GPU
  c10::SmallVector<at::Tensor, 1> results;  // the value of the future
};

}  // namespace wigwag::python
