#include "python/binding/array.h"

#include <nanobind/stl/pair.h>
#include <wigwag/error.h>

#include <bit>
#include <optional>
#include <string_view>

#include "python/binding/open_communicator.h"

namespace wigwag::binding {
namespace {

constexpr const char* kReadOnly = "is read-only, but the call writes to it. Pass a writable copy.";

std::string textOf(nb::handle object) { return nb::str(object).c_str(); }

DataType integerType(bool isSigned, std::size_t size) {
  using enum DataType;
  switch (size) {
    case 1:
      return isSigned ? kInt8 : kUInt8;
    case 2:
      return isSigned ? kInt16 : kUInt16;
    case 4:
      return isSigned ? kInt32 : kUInt32;
    case 8:
      return isSigned ? kInt64 : kUInt64;
    default:
      return kOpaque;
  }
}

// The names of a structure's fields stand between colons.
bool hasObjects(std::string_view format) {
  bool isInName = false;
  for (const char code : format) {
    if (code == ':') isInName = !isInName;
    if (code == 'O' && !isInName) return true;
  }
  return false;
}

// `format` is as in Python's module `struct`.
DataType typeOfFormat(std::string_view format, std::size_t size, const Argument& argument) {
  static_assert(std::endian::native == std::endian::little);
  const bool isBigEndian = format.starts_with('>') || format.starts_with('!');
  if (isBigEndian && size > 1)
    argument.refuse("is big-endian. Convert it to this machine's byte order.");
  if (isBigEndian || format.find_first_of("@=<^") == 0) format.remove_prefix(1);

  using enum DataType;
  if (format == "f") return kFloat32;
  if (format == "d") return kFloat64;
  if (format == "e") return kFloat16;
  if (format == "?") return kBool;
  if (format == "Zf") return kComplex64;
  if (format == "Zd") return kComplex128;
  if (format == "B" && size != 1) return kOpaque;  // a union or a packed structure of ctypes
  if (format.size() == 1 && format.find_first_of("bhilqn") == 0) return integerType(true, size);
  if (format.size() == 1 && format.find_first_of("BHILQNc") == 0) return integerType(false, size);
  if (hasObjects(format))
    argument.refuse("holds Python objects, which mean nothing to another process. Pickle them.");
  return kOpaque;
}

DataType typeOfDlpack(nb::dlpack::dtype type) {
  using Code = nb::dlpack::dtype_code;
  using enum DataType;
  const auto is = [type](Code code, int bits) {
    return static_cast<Code>(type.code) == code && type.bits == bits;
  };
  if (type.lanes != 1) return kOpaque;
  if (is(Code::Int, type.bits)) return integerType(true, type.bits / 8U);
  if (is(Code::UInt, type.bits)) return integerType(false, type.bits / 8U);
  if (is(Code::Bool, 8)) return kBool;
  if (is(Code::Float8_E4M3FN, 8)) return kFloat8E4M3;
  if (is(Code::Float8_E5M2, 8)) return kFloat8E5M2;
  if (is(Code::Bfloat, 16)) return kBFloat16;
  if (is(Code::Float, 16)) return kFloat16;
  if (is(Code::Float, 32)) return kFloat32;
  if (is(Code::Float, 64)) return kFloat64;
  if (is(Code::Complex, 64)) return kComplex64;
  if (is(Code::Complex, 128)) return kComplex128;
  return kOpaque;
}

// The types that the package ml_dtypes adds to NumPy.
std::optional<DataType> narrowFloatNamed(std::string_view name) {
  if (name == "bfloat16") return DataType::kBFloat16;
  if (name == "float8_e4m3fn") return DataType::kFloat8E4M3;
  if (name == "float8_e5m2") return DataType::kFloat8E5M2;
  return std::nullopt;
}

// Before DLPack 1.0, `__dlpack__` took only the stream.
nb::object capsuleOf(nb::handle object, nb::handle stream) {
  nb::dict arguments;
  if (!stream.is_none()) arguments["stream"] = stream;
  try {
    return object.attr("__dlpack__")(nb::arg("max_version") = nb::make_tuple(1, 1),
                                     nb::arg("copy") = false, **arguments);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return object.attr("__dlpack__")(**arguments);
}

}  // namespace

void Argument::refuse(const std::string& complaint) const {
  throw ArgumentError(std::string(call) + " on rank " + std::to_string(rank) + ": `" + name + "` " +
                      complaint);
}

// On the host the buffer protocol comes first: it is several times as fast, and always tells what
// is read-only. But CuPy may lend managed memory through it, with no regard to streams.
Array::Array(nb::handle object, Access access, const Argument& argument, OpenCommunicator* user)
    : argument_(argument) {
  try {
    if (const std::optional<int> device = gpuHolding(object)) {
      if (user == nullptr) argument_.refuse("is in the memory of a GPU, but must be on the host");
      isOnGpu_ = true;
      borrowDlpack(object, access, nb::int_(user->gpuFor(*device, argument_).stream()));
    } else if (PyObject_CheckBuffer(object.ptr()) != 0) {
      borrowBuffer(object, access);
    } else {
      borrowDlpack(object, access);
    }
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    argument_.refuse("does not lend its memory: " + textOf(error.value()));
  }
}

Buffer Array::buffer() const {
  if (!isContiguous_) {
    argument_.refuse(
        "is not contiguous in C order. Pass a contiguous copy, as numpy.ascontiguousarray makes.");
  }
  return {descriptor_.base, count_, descriptor_.type, descriptor_.elementSize};
}

void Array::borrowBuffer(nb::handle object, Access access) {
  Py_buffer& view = exported_.view;
  if (PyObject_GetBuffer(object.ptr(), &view, PyBUF_RECORDS_RO) == 0) {
    descriptor_.type = typeOfFormat(view.format != nullptr ? view.format : "B",
                                    static_cast<std::size_t>(view.itemsize), argument_);
  } else {
    view.obj = nullptr;
    const nb::python_error refusal;
    if (!borrowBufferOfNarrowFloats(object)) {
      // Not for writing: DLPack before 1.0 cannot say that an array is immutable, as JAX's are.
      if (access == Access::kRead && nb::hasattr(object, "__dlpack__"))
        return borrowDlpack(object, access);
      throw nb::python_error(refusal);
    }
  }
  if (access == Access::kWrite && view.readonly != 0) argument_.refuse(kReadOnly);
  descriptor_.base = view.buf;
  descriptor_.elementSize = static_cast<std::size_t>(view.itemsize);
  if (view.itemsize == 0) argument_.refuse("has elements of no size");
  if (view.strides == nullptr) {  // ctypes gives none
    count_ = static_cast<std::size_t>(view.len / view.itemsize);
    return;
  }
  setLayout(view.ndim, [&view](int i) {
    return Dimension{static_cast<std::size_t>(view.shape[i]), view.strides[i]};
  });
}

// NumPy has no format for these types, but lends the memory to a caller that asks for none.
bool Array::borrowBufferOfNarrowFloats(nb::handle object) {
  const auto type = narrowFloatNamed(textOf(nb::getattr(object, "dtype", nb::none())));
  if (!type) return false;
  if (PyObject_GetBuffer(object.ptr(), &exported_.view, PyBUF_STRIDES) != 0) {
    exported_.view.obj = nullptr;
    PyErr_Clear();
    return false;
  }
  descriptor_.type = *type;
  return true;
}

std::optional<int> Array::gpuHolding(nb::handle object) const {
  // Asking NumPy would take a good part of a small call's time.
  if (std::string_view(Py_TYPE(object.ptr())->tp_name) == "numpy.ndarray") return std::nullopt;
  if (!nb::hasattr(object, "__dlpack_device__")) {
    if (!nb::hasattr(object, "__cuda_array_interface__")) return std::nullopt;
    argument_.refuse("is in the memory of a GPU, but has no DLPack. Pass cupy.asarray of it.");
  }
  const nb::object device = object.attr("__dlpack_device__")();
  const nb::int_ kind(device[0]);  // may be an IntEnum
  const auto is = [&kind](int value) { return kind.equal(nb::int_(value)); };
  if (is(nb::device::cpu::value) || is(nb::device::cuda_host::value)) return std::nullopt;
  if (is(nb::device::cuda::value) || is(nb::device::cuda_managed::value))
    return static_cast<int>(nb::int_(device[1]));
  argument_.refuse("is on a device of DLPack's type " + textOf(kind) +
                   ", which is neither the host nor a CUDA GPU. Copy it to one of those.");
}

void Array::borrowDlpack(nb::handle object, Access access, nb::handle stream) {
  if (!nb::hasattr(object, "__dlpack__") || !nb::hasattr(object, "__dlpack_device__")) {
    argument_.refuse("is of type " + textOf(nb::inst_name(object)) +
                     ", which has neither the buffer protocol nor DLPack. Pass an array.");
  }
  // torch exports such a tensor without its sign.
  if (nb::hasattr(object, "is_neg") && nb::bool_(object.attr("is_neg")()))
    argument_.refuse("is a negated view of its memory. Pass its resolve_neg().");
  const nb::object capsule = capsuleOf(object, stream);
  // DLPack before 1.0 cannot say that an array is immutable, as JAX's are.
  if (isOnGpu_ && access == Access::kWrite && PyCapsule_IsValid(capsule.ptr(), "dltensor") != 0) {
    const nb::object other = nb::getattr(object, "__cuda_array_interface__", nb::none());
    if (!other.is_none() && nb::bool_(other["data"][1])) argument_.refuse(kReadOnly);
  }
  if (nb::ndarray<> writable; nb::try_cast(capsule, writable, /*convert=*/false)) {
    tensor_ = nb::ndarray<nb::ro>(writable);
  } else if (!nb::try_cast(capsule, tensor_, /*convert=*/false)) {
    argument_.refuse("gave no DLPack tensor from its __dlpack__");
  } else if (access == Access::kWrite) {
    argument_.refuse(kReadOnly);
  }

  const nb::dlpack::dtype type = tensor_.dtype();
  if (type.bits == 0 || type.lanes == 0 || type.bits % 8 != 0)
    argument_.refuse("has elements that are not whole bytes. View it as bytes.");
  const int size = type.bits / 8 * type.lanes;
  descriptor_.base = const_cast<void*>(static_cast<const void*>(tensor_.data()));
  descriptor_.elementSize = static_cast<std::size_t>(size);
  descriptor_.type = typeOfDlpack(type);
  // Unsigned, since CuPy may have divided a negative stride as an unsigned number.
  setLayout(static_cast<int>(tensor_.ndim()), [&](int i) {
    const std::size_t stride =
        static_cast<std::size_t>(tensor_.stride(i)) * descriptor_.elementSize;
    return Dimension{tensor_.shape(i), static_cast<std::ptrdiff_t>(stride)};
  });
}

template <class DimensionAt>
void Array::setLayout(int dimensionCount, DimensionAt dimensionAt) {
  for (int i = dimensionCount - 1; i >= 0; --i) {
    const Dimension dimension = dimensionAt(i);
    const auto denseStride = static_cast<std::ptrdiff_t>(count_ * descriptor_.elementSize);
    if (dimension.extent > 1 && dimension.stride != denseStride) isContiguous_ = false;
    count_ *= dimension.extent;
  }
  if (count_ == 0) isContiguous_ = true;
  if (isContiguous_) return;
  if (dimensionCount > kMaxDimensions) {
    argument_.refuse("is not contiguous, and has more than " + std::to_string(kMaxDimensions) +
                     " dimensions. Pass a contiguous copy.");
  }
  descriptor_.dimensionCount = dimensionCount;
  for (int i = 0; i < kMaxDimensions; ++i)
    descriptor_.dimensions[i] = i < dimensionCount ? dimensionAt(i) : Dimension{};
}

}  // namespace wigwag::binding
