#pragma once

#include <nanobind/ndarray.h>
#include <wigwag/array.h>
#include <wigwag/buffer.h>

#include <cstdint>
#include <optional>
#include <string>

#include "python/binding/gil.h"

namespace wigwag::binding {

// Names an argument in an error.
struct Argument {
  const char* call;
  int rank;
  const char* name;

  // Throws an ArgumentError such as "allreduce on rank 0: `data` " + `complaint`.
  [[noreturn]] void refuse(const std::string& complaint) const;
};

enum class Access : std::uint8_t { kRead, kWrite };

class OpenCommunicator;

// Borrows the memory of an object that has the buffer protocol or DLPack, with no copy, and keeps
// the object alive. That does not stop torch's `resize_` from freeing the memory.
class Array {
 public:
  // Throws ArgumentError. GPU memory needs a `user`, whose stream then waits for the work that the
  // object's library has enqueued.
  Array(nb::handle object, Access access, const Argument& argument,
        OpenCommunicator* user = nullptr);
  Array(const Array&) = delete;
  Array& operator=(const Array&) = delete;

  bool isOnGpu() const { return isOnGpu_; }
  std::size_t count() const { return count_; }

  // In C order.
  bool isContiguous() const { return isContiguous_; }

  // Throws ArgumentError unless the array is contiguous.
  Buffer buffer() const;

  // Only of an array that is not contiguous.
  const ArrayDescriptor& descriptor() const { return descriptor_; }

 private:
  struct BufferExport {
    ~BufferExport() { PyBuffer_Release(&view); }
    Py_buffer view{};
  };

  void borrowBuffer(nb::handle object, Access access);
  bool borrowBufferOfNarrowFloats(nb::handle object);
  void borrowDlpack(nb::handle object, Access access, nb::handle stream = nb::none());
  std::optional<int> gpuHolding(nb::handle object) const;
  template <class DimensionAt>
  void setLayout(int dimensionCount, DimensionAt dimensionAt);

  const Argument argument_;
  BufferExport exported_;
  nb::ndarray<nb::ro> tensor_;
  ArrayDescriptor descriptor_;
  std::size_t count_ = 1;
  bool isContiguous_ = true;
  bool isOnGpu_ = false;
};

}  // namespace wigwag::binding
