#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/SmallVector.h>
#include <wigwag/array.h>
#include <wigwag/buffer.h>

#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace wigwag::python {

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
  // The call will run on `stream`. Copies that are allocated there need not outlive this object, so
  // the next call can use their memory.
  void allocateOn(c10::Stream stream) { stream_ = stream; }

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

  // Enqueues the copies that fill the buffers on a GPU. They belong on the call's stream, since an
  // earlier call there may still be writing the tensors. Those on the CPU are filled already.
  void load() const;
  bool hasLoads() const noexcept { return !loads_.empty(); }

  // Once the call is done, copies what it wrote to the tensors that were not used in place.
  void writeBack() const;
  bool hasWriteBacks() const noexcept { return !writeBacks_.empty(); }

  // Whether it has outputs that a failed call must leave as they were.
  bool mayWriteWeights() const noexcept { return mayWriteWeights_; }
  // The same as `writeBack`, but such outputs stay where the result of `hasFailed` is true.
  void writeBackOnGpu(c10::function_ref<at::Tensor()> hasFailed) const;

  // Loads the kernels of `writeBackOnGpu`.
  static void loadKernels(at::Device device);

  // Takes over the tensors of another call on the same device.
  void merge(const Staging& other);

  // Every tensor that the call or `writeBack` touches.
  at::TensorList held() const noexcept { return held_; }

  // The memory that they had, which outlives a change such as `tensor.data = other`. It leaves out
  // what was allocated on the call's stream.
  c10::ArrayRef<c10::Storage> storages() const noexcept { return storages_; }

  // The device of all those tensors. The CPU if there are none.
  at::Device device() const { return storages_.empty() ? at::kCPU : storages_.front().device(); }

 private:
  Buffer stage(at::TensorList tensors, bool load, bool store);
  void hold(const at::Tensor& tensor);
  at::Tensor allocate(std::int64_t count, const at::TensorOptions& options);
  void addLoad(const at::Tensor& to, const at::Tensor& from);

  std::optional<c10::Stream> stream_;
  c10::SmallVector<at::Tensor, 2> held_;
  c10::SmallVector<c10::Storage, 2> storages_;
  std::vector<std::pair<at::Tensor, at::Tensor>> loads_;       // to, from
  std::vector<std::pair<at::Tensor, at::Tensor>> writeBacks_;  // likewise
  bool mayWriteWeights_ = false;
};

}  // namespace wigwag::python
