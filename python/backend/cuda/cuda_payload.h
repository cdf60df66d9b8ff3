#pragma once

#include <ATen/core/Tensor.h>
#include <wigwag/buffer.h>

#include <functional>

#include "python/backend/c10d/torch_op.h"

namespace wigwag::python::cuda {

// The elements of one message in GPU memory, to be copied to or from a row of pinned bytes on the
// current stream. An array is packed or unpacked a slice at a time.
class CudaPayload {
 public:
  // Throws if `op` is a receive into an array that overlaps itself.
  CudaPayload(const P2pOp& op, at::Device device);

  // Loads the kernels that pack arrays.
  static void loadKernels(at::Device device);

  // The count and type of the elements, with no address.
  ConstBuffer shape() const noexcept { return shape_; }

  void copyTo(const at::Tensor& pinned) const;

  // `first` runs before any copy is enqueued, and after all that might block behind a held stream.
  void copyFrom(const at::Tensor& pinned, const std::function<void()>& first) const;

 private:
  bool isRow() const { return words_.dim() == 1; }
  at::Tensor scratch() const;

  ConstBuffer shape_;
  at::Tensor words_;  // an array as integers, or else a row of bytes; undefined if empty
};

}  // namespace wigwag::python::cuda
