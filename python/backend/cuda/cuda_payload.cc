#include "python/backend/cuda/cuda_payload.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>

#include <algorithm>
#include <bit>
#include <span>
#include <vector>

#include "python/backend/common.h"

namespace wigwag::python::cuda {
namespace {

constexpr std::int64_t kSliceBytes = std::int64_t{4} << 20;

at::Tensor wordsOf(const ConstArrayDescriptor& array, at::Device device) {
  const std::size_t wordBytes = std::min(array.elementSize, sizeof(std::int64_t));
  std::vector<std::int64_t> sizes;
  std::vector<std::int64_t> strides;
  for (const auto [extent, stride] : std::span(array.dimensions, array.dimensionCount)) {
    sizes.push_back(static_cast<std::int64_t>(extent));
    strides.push_back(stride / static_cast<std::int64_t>(wordBytes));
  }
  sizes.push_back(static_cast<std::int64_t>(array.elementSize / wordBytes));
  strides.push_back(1);
  return at::for_blob(const_cast<void*>(array.base), sizes)
      .strides(strides)
      .options(at::TensorOptions(kWordTypes.at(std::countr_zero(wordBytes))).device(device))
      .target_device(device)
      .make_tensor();
}

// Visits views that make up `words` in row-major order, none of more than kSliceBytes. Each comes
// with its bytes of `row`, and with a packed tensor of its shape in `scratch`.
template <class Visit>
void forEachSlice(const at::Tensor& words, const at::Tensor& row, const at::Tensor& scratch,
                  const Visit& visit) {
  const std::int64_t bytes = row.numel();
  if (bytes <= kSliceBytes) {
    const auto likeWords = [&](const at::Tensor& flat) {
      return flat.narrow(0, 0, bytes).view(words.scalar_type()).view(words.sizes());
    };
    return visit(words, likeWords(row), likeWords(scratch));
  }
  const std::int64_t extent = words.size(0);
  if (extent == 1) return forEachSlice(words[0], row, scratch, visit);
  const std::int64_t bytesPerIndex = bytes / extent;
  const std::int64_t step = std::max<std::int64_t>(kSliceBytes / bytesPerIndex, 1);
  for (std::int64_t first = 0; first < extent; first += step) {
    const std::int64_t count = std::min(step, extent - first);
    forEachSlice(words.narrow(0, first, count),
                 row.narrow(0, first * bytesPerIndex, count * bytesPerIndex), scratch, visit);
  }
}

}  // namespace

CudaPayload::CudaPayload(const P2pOp& op, at::Device device) {
  if (!op.array) {
    shape_ = {nullptr, op.buffer.count(), op.buffer.type()};
    if (shape_.bytes() == 0) return;
    const auto* const bytes = static_cast<const std::byte*>(op.buffer.data());
    words_ = wordsOf(ConstArrayDescriptor::of(bytes, {{shape_.bytes(), 1}}), device).flatten();
    return;
  }
  words_ = wordsOf(*op.array, device);
  shape_ = {nullptr, words_.nbytes() / op.array->elementSize, op.array->type};
  WIGWAG_REQUIRE(op.isSend || at::has_internal_overlap(words_) != at::MemOverlap::Yes,
                 "a tensor is to be written, but overlaps itself, as an expanded one does");
}

void CudaPayload::loadKernels(at::Device device) {
  for (const at::ScalarType type : kWordTypes) {
    const at::Tensor square = at::empty({2, 2}, at::TensorOptions(type).device(device));
    square.select(1, 0).copy_(at::empty({2}, square.options()));
  }
}

at::Tensor CudaPayload::scratch() const {
  return at::empty({std::min(static_cast<std::int64_t>(shape_.bytes()), kSliceBytes)},
                   words_.options().dtype(at::kByte));
}

void CudaPayload::copyTo(const at::Tensor& pinned) const {
  if (!words_.defined()) return;
  if (isRow()) {
    pinned.copy_(words_, /*non_blocking=*/true);
    return;
  }
  forEachSlice(words_, pinned, scratch(),
               [](const at::Tensor& slice, const at::Tensor& onHost, const at::Tensor& packed) {
                 onHost.copy_(packed.copy_(slice), /*non_blocking=*/true);
               });
}

void CudaPayload::copyFrom(const at::Tensor& pinned, const std::function<void()>& first) const {
  if (!words_.defined()) return first();
  const at::Tensor onDevice = isRow() ? at::Tensor() : scratch();
  first();
  if (isRow()) {
    words_.copy_(pinned, /*non_blocking=*/true);
    return;
  }
  forEachSlice(words_, pinned, onDevice,
               [](const at::Tensor& slice, const at::Tensor& onHost, const at::Tensor& packed) {
                 slice.copy_(packed.copy_(onHost, /*non_blocking=*/true));
               });
}

}  // namespace wigwag::python::cuda
