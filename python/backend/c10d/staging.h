#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>
#include <wigwag/array.h>
#include <wigwag/buffer.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace wigwag::python {

// The integers of 1, 2, 4 and 8 bytes, as which elements of any dtype can be moved.
constexpr std::array kWordTypes{at::kByte, at::kShort, at::kInt, at::kLong};

// `kOpaque` for a dtype that the library has no arithmetic for. Its elements travel as bytes.
DataType dataTypeOf(at::ScalarType dtype) noexcept;

// The count of the buffer that stands for `tensor`.
std::size_t countOf(const at::Tensor& tensor);
std::vector<std::size_t> countsOf(at::TensorList tensors);

// Tells apart the dtypes that travel as bytes. 0 for the others.
std::uint32_t typeLabelOf(const at::Tensor& tensor);

// Turns the tensors of one call into buffers that hold their elements in row-major order, and keeps
// them alive. Tensors that already lie that way, back to back, are used where they are. Any others
// go through a copy, so ranks may differ in their strides and a view's neighbours are left alone.
// So do the outputs that may be weights (see `cuda::isUpdatingWeights`).
class Staging {
 public:
  // The call only reads this buffer, or only writes it, or does both.
  Buffer read(at::TensorList tensors) { return stage(tensors, /*load=*/true, /*store=*/false); }
  Buffer write(at::TensorList tensors) { return stage(tensors, /*load=*/false, /*store=*/true); }
  Buffer update(at::TensorList tensors) { return stage(tensors, /*load=*/true, /*store=*/true); }

  // For the calls that take strided arrays, which need no copy. A contiguous tensor needs no array,
  // and for some others none can stand.
  static bool canDescribe(const at::Tensor& tensor);
  ArrayDescriptor describe(const at::Tensor& tensor);

  // A buffer of the call's own, with the elements that `buffer` has now. With `isWrittenBack`, they
  // go back there afterwards.
  Buffer copyOf(ConstBuffer buffer, bool isWrittenBack);

  // Once the call is done, copies what it wrote to the tensors that were not used in place.
  void writeBack() const;

  // Whether it has outputs that a failed call must leave as they were. Then the next one serves.
  bool mayWriteWeights() const noexcept { return mayWriteWeights_; }
  void writeBackUnless(const at::Tensor& hasFailed) const;

  // Loads the kernels of `writeBackUnless`.
  static void loadKernels(at::Device device);

  // Takes over the tensors of another call on the same device.
  void merge(const Staging& other);

  // Every tensor that the call or `writeBack` touches.
  at::TensorList held() const noexcept { return held_; }

  // The memory that they had, which outlives a change such as `tensor.data = other`.
  c10::ArrayRef<c10::Storage> storages() const noexcept { return storages_; }

  // The device of all those tensors. The CPU if there are none.
  at::Device device() const { return storages_.empty() ? at::kCPU : storages_.front().device(); }

 private:
  Buffer stage(at::TensorList tensors, bool load, bool store);
  void hold(const at::Tensor& tensor);

  c10::SmallVector<at::Tensor, 2> held_;
  c10::SmallVector<c10::Storage, 2> storages_;
  std::vector<std::pair<at::Tensor, at::Tensor>> writeBacks_;  // to, from
  bool mayWriteWeights_ = false;
};

}  // namespace wigwag::python
