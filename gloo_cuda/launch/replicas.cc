#include "gloo_cuda/launch/replicas.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <array>
#include <bit>
#include <utility>

#include "gloo_cuda/launch/planner.h"

namespace wigwag::detail::gpu::launch {

Replicas::Replicas(std::span<const Buffer> buffers, devices::Device& device,
                   KernelLauncher& launcher, std::span<std::byte> scratch)
    : buffers_(buffers), launcher_(launcher), scratch_(scratch) {
  if (buffers.size() > protocol::kMaxSources) {
    throw ArgumentError(fmt::format("the list has {} buffers, but may have {}", buffers.size(),
                                    protocol::kMaxSources));
  }
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (buffers[i].count() != buffers[0].count()) {
      throw ArgumentError(fmt::format("buffer {} of the list has {} elements, but the first has {}",
                                      i, buffers[i].count(), buffers[0].count()));
    }
    if (buffers[i].count() == 0) continue;
    const devices::Device::Reach reach = device.reach(buffers[i].data());
    if (reach == devices::Device::Reach::kDirect) continue;
    if (reach == devices::Device::Reach::kNone || scratch.empty()) {
      throw ArgumentError(fmt::format("buffer {} of the list is not in GPU memory", i));
    }
    foreign_ |= Word{1} << i;
  }
}

// A buffer on another GPU comes over a slice at a time, which needs no peer access.
void Replicas::fold(const KernelPlan& plan, int divisor) const {
  const schedule::DeviceSlicing slicing{plan.elementSize};
  const std::size_t sliceBytes =
      foreign_ == 0 ? plan.partBytes : slicing.aligned(scratch_.size() / std::popcount(foreign_));
  std::array<Word, protocol::kMaxSources> sources{};
  for (std::size_t start = 0; start < plan.partBytes; start += sliceBytes) {
    const std::size_t bytes = std::min(plan.partBytes - start, sliceBytes);
    std::byte* staging = scratch_.data();
    for (std::size_t i = 0; i < buffers_.size(); ++i) {
      std::byte* source = static_cast<std::byte*>(buffers_[i].data()) + start;
      if ((foreign_ >> i & 1) != 0) {
        launcher_.copy(staging, source, bytes);
        source = std::exchange(staging, staging + sliceBytes);
      }
      if (plan.premultiplies()) launcher_.run(Planner::local(plan, source, source, bytes));
      sources[i] = reinterpret_cast<Word>(source);
    }
    launcher_.setTable(std::span(sources).first(buffers_.size()));
    launcher_.run(Planner::fold(plan, static_cast<int>(buffers_.size()), divisor,
                                plan.output + start, bytes));
  }
}

void Replicas::spreadFrom(const std::byte* result) const {
  for (const Buffer buffer : buffers_) launcher_.copy(buffer.data(), result, buffer.bytes());
  launcher_.run(Planner::local({}, nullptr, nullptr, 0));  // its ticket covers the copies
}

}  // namespace wigwag::detail::gpu::launch
