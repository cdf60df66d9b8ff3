#include "python/backend/c10d/staging.h"

#include <ATen/EmptyTensor.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/where.h>
#include <c10/core/StreamGuard.h>

#include <array>
#include <bit>

#include "python/backend/common.h"
#include "python/backend/cuda/cuda_failures.h"

namespace wigwag::python {
namespace {

// The integers of 1, 2, 4 and 8 bytes, as which elements of any dtype can be moved.
constexpr std::array kWordTypes{at::kByte, at::kShort, at::kInt, at::kLong};

bool isDense(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested();
}

// Not so if it is lazily conjugated or negated.
bool holdsWhatItShows(const at::Tensor& tensor) { return !tensor.is_conj() && !tensor.is_neg(); }

bool isPlain(const at::Tensor& tensor) {
  return tensor.is_contiguous() && holdsWhatItShows(tensor);
}

bool lieBackToBack(at::TensorList tensors) {
  const at::Tensor& first = tensors.front();
  std::int64_t offset = first.storage_offset();
  for (const at::Tensor& tensor : tensors) {
    if (!isPlain(tensor) || !tensor.is_alias_of(first) || tensor.storage_offset() != offset) {
      return false;
    }
    offset += tensor.numel();
  }
  return first.numel() > 0 || tensors.size() == 1;  // an empty tensor has no address
}

bool mayBeWeight(const at::Tensor& tensor) { return tensor.is_cuda() && cuda::isUpdatingWeights; }

// `at::where` lacks some of the narrow dtypes.
void copyUnless(const at::Tensor& condition, const at::Tensor& to, const at::Tensor& from) {
  const at::ScalarType type = to.is_complex() || to.is_neg()
                                  ? to.scalar_type()
                                  : kWordTypes.at(std::countr_zero(to.itemsize()));
  at::Tensor words = to.scalar_type() == type ? to : to.view(type);
  at::where_out(words, condition, words, from.view(type));
}

}  // namespace

DataType dataTypeOf(at::ScalarType dtype) noexcept {
  switch (dtype) {
    case at::kBool:
      return DataType::kBool;
    case at::kChar:
      return DataType::kInt8;
    case at::kByte:
      return DataType::kUInt8;
    case at::kShort:
      return DataType::kInt16;
    case at::kUInt16:
      return DataType::kUInt16;
    case at::kInt:
      return DataType::kInt32;
    case at::kUInt32:
      return DataType::kUInt32;
    case at::kLong:
      return DataType::kInt64;
    case at::kUInt64:
      return DataType::kUInt64;
    case at::kFloat8_e4m3fn:
      return DataType::kFloat8E4M3;
    case at::kFloat8_e5m2:
      return DataType::kFloat8E5M2;
    case at::kHalf:
      return DataType::kFloat16;
    case at::kBFloat16:
      return DataType::kBFloat16;
    case at::kFloat:
      return DataType::kFloat32;
    case at::kDouble:
      return DataType::kFloat64;
    case at::kComplexFloat:
      return DataType::kComplex64;
    case at::kComplexDouble:
      return DataType::kComplex128;
    default:
      return DataType::kOpaque;
  }
}

std::size_t countOf(const at::Tensor& tensor) {
  const bool asBytes = dataTypeOf(tensor.scalar_type()) == DataType::kOpaque;
  return static_cast<std::size_t>(tensor.numel() * (asBytes ? tensor.element_size() : 1));
}

std::vector<std::size_t> countsOf(at::TensorList tensors) {
  std::vector<std::size_t> counts;
  counts.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) counts.push_back(countOf(tensor));
  return counts;
}

std::uint32_t typeLabelOf(const at::Tensor& tensor) {
  const at::ScalarType dtype = tensor.scalar_type();
  return dataTypeOf(dtype) == DataType::kOpaque ? static_cast<std::uint32_t>(dtype) : 0;
}

void Staging::hold(const at::Tensor& tensor) {
  WIGWAG_REQUIRE(isDense(tensor),
                 "wigwag takes dense tensors, and sparse COO tensors in all_reduce, but got a ",
                 tensor.toString());
  WIGWAG_REQUIRE(tensor.is_cpu() || tensor.is_cuda(),
                 "wigwag takes CPU and CUDA tensors, but got one on ", tensor.device());
  WIGWAG_REQUIRE(held_.empty() || tensor.device() == device(),
                 "the tensors of one call must be on one device, but got ", device(), " and ",
                 tensor.device());
  const std::size_t needed = at::detail::computeStorageNbytes(
      tensor.sizes(), tensor.strides(), tensor.itemsize(), tensor.storage_offset());
  WIGWAG_REQUIRE(needed <= tensor.storage().nbytes(), "a tensor of the shape ", tensor.sizes(),
                 " needs ", needed, " bytes, but its storage has ", tensor.storage().nbytes(),
                 ". Has the storage been freed?");
  held_.push_back(tensor);
  storages_.push_back(tensor.storage());
}

at::Tensor Staging::allocate(std::int64_t count, const at::TensorOptions& options) {
  if (!stream_ || stream_->device() != options.device()) {
    hold(at::empty({count}, options));
    return held_.back();
  }
  const c10::StreamGuard onStream(*stream_);
  return held_.emplace_back(at::empty({count}, options));
}

void Staging::addLoad(const at::Tensor& to, const at::Tensor& from) {
  if (to.is_cpu()) {
    to.copy_(from);
  } else {
    loads_.emplace_back(to, from);
  }
}

void Staging::load() const {
  if (loads_.empty()) return;
  const at::AutoDispatchBelowADInplaceOrView noAutograd;
  for (const auto& [to, from] : loads_) to.copy_(from);
}

Buffer Staging::stage(at::TensorList tensors, bool load, bool store) {
  const at::Tensor& first = tensors.front();
  std::int64_t numel = 0;
  std::size_t count = 0;
  for (const at::Tensor& tensor : tensors) {
    WIGWAG_REQUIRE(tensor.dtype() == first.dtype(),
                   "the tensors of a list must have one dtype, but got ", first.dtype(), " and ",
                   tensor.dtype());
    hold(tensor);
    numel += tensor.numel();
    count += countOf(tensor);
  }
  const DataType type = dataTypeOf(first.scalar_type());
  const bool writesWeights = store && mayBeWeight(first);
  if (!writesWeights && lieBackToBack(tensors)) return {first.data_ptr(), count, type};
  mayWriteWeights_ |= writesWeights;

  const at::AutoDispatchBelowADInplaceOrView noAutograd;
  const at::Tensor flat = allocate(numel, first.options());
  std::int64_t offset = 0;
  for (const at::Tensor& tensor : tensors) {
    const at::Tensor part = flat.narrow(0, offset, tensor.numel()).view(tensor.sizes());
    offset += tensor.numel();
    if (load) addLoad(part, tensor);
    if (store) {
      // `writeBack` would refuse it too, but only once the other ranks have their results.
      WIGWAG_REQUIRE(at::has_internal_overlap(tensor) != at::MemOverlap::Yes,
                     "a tensor is to be written, but overlaps itself, as an expanded one does");
      writeBacks_.emplace_back(tensor.alias(), part);
    }
  }
  return {flat.data_ptr(), count, type};
}

bool Staging::canDescribe(const at::Tensor& tensor) {
  return isDense(tensor) && !tensor.is_contiguous() && holdsWhatItShows(tensor) &&
         tensor.dim() < kMaxDimensions && !mayBeWeight(tensor);
}

ArrayDescriptor Staging::describe(const at::Tensor& tensor) {
  hold(tensor);
  const DataType type = dataTypeOf(tensor.scalar_type());
  const std::size_t elementBytes = type == DataType::kOpaque ? 1 : tensor.itemsize();
  ArrayDescriptor array{tensor.data_ptr(), elementBytes, type, 0, {}};
  for (std::int64_t i = 0; i < tensor.dim(); ++i) {
    array.dimensions[array.dimensionCount++] = {static_cast<std::size_t>(tensor.size(i)),
                                                tensor.stride(i) * tensor.element_size()};
  }
  array.dimensions[array.dimensionCount++] = {tensor.itemsize() / elementBytes, 1};
  return array;
}

Buffer Staging::copyOf(ConstBuffer buffer, bool isWrittenBack) {
  const at::AutoDispatchBelowADInplaceOrView noAutograd;
  const at::Tensor bytes =
      at::for_blob(const_cast<void*>(buffer.data()), {static_cast<std::int64_t>(buffer.bytes())})
          .options(at::TensorOptions(at::kByte).device(device()))
          .target_device(device())
          .make_tensor();
  const at::Tensor copy = allocate(bytes.numel(), bytes.options());
  addLoad(copy, bytes);
  if (isWrittenBack) writeBacks_.emplace_back(bytes, copy);
  return {copy.data_ptr(), buffer.count(), buffer.type(), buffer.elementSize()};
}

void Staging::writeBack() const {
  if (writeBacks_.empty()) return;
  const at::AutoDispatchBelowADInplaceOrView noAutograd;
  for (const auto& [to, from] : writeBacks_) to.copy_(from);
}

void Staging::writeBackOnGpu(c10::function_ref<at::Tensor()> hasFailed) const {
  if (!mayWriteWeights_) return writeBack();
  const at::Tensor condition = hasFailed();
  const at::AutoDispatchBelowADInplaceOrView noAutograd;
  for (const auto& [to, from] : writeBacks_) copyUnless(condition, to, from);
}

void Staging::loadKernels(at::Device device) {
  const at::Tensor condition = at::empty({}, at::TensorOptions(at::kBool).device(device));
  const auto loadFor = [&](at::ScalarType type) {
    const at::Tensor pair = at::empty({2, 16}, condition.options().dtype(type));
    copyUnless(condition, pair[0], pair[1]);
    copyUnless(condition, pair[0][0], pair[1][0]);  // a single element has a kernel of its own
  };
  for (const at::ScalarType type : kWordTypes) loadFor(type);
  for (const at::ScalarType type : {at::kComplexFloat, at::kComplexDouble}) loadFor(type);
}

void Staging::merge(const Staging& other) {
  mayWriteWeights_ |= other.mayWriteWeights_;
  for (const at::Tensor& tensor : other.held_) hold(tensor);
  loads_.insert(loads_.end(), other.loads_.begin(), other.loads_.end());
  writeBacks_.insert(writeBacks_.end(), other.writeBacks_.begin(), other.writeBacks_.end());
}

}  // namespace wigwag::python
