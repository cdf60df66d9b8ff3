#include "python/backend/c10d/torch_op.h"

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

#include "core/collective.h"

namespace wigwag::python {
namespace {

std::uintptr_t startOf(ConstBuffer buffer) {
  return reinterpret_cast<std::uintptr_t>(buffer.data());
}
std::uintptr_t endOf(ConstBuffer buffer) { return startOf(buffer) + buffer.bytes(); }

bool overlap(ConstBuffer a, ConstBuffer b) {
  return std::max(startOf(a), startOf(b)) < std::min(endOf(a), endOf(b));
}

// Whether `part` is where part `rank` of `whole` lies. With no `counts`, the parts are even.
bool isOwnPart(ConstBuffer part, ConstBuffer whole, std::optional<Counts> counts, int rank) {
  const std::size_t before =
      counts ? std::accumulate(counts->begin(), counts->begin() + rank, std::size_t{0})
             : rank * part.count();
  return startOf(part) == startOf(whole) + before * part.elementSize();
}

bool isInPlace(const CollectiveOp& op, int rank) {
  const detail::CollectiveTraits traits = detail::traitsOf(op.collective);
  if (traits.gathers()) return isOwnPart(op.input, op.output, op.counts, rank);
  if (traits.scatters()) return isOwnPart(op.output, op.input, op.counts, rank);
  return !traits.exchanges() && op.input.data() == op.output.data();
}

// Each buffer is reduced from the values that it had before the call, so where two overlap they get
// the same result.
void separateBatches(TorchOp& operation) {
  std::vector<Buffer*> byAddress;
  for (OwnedCollectiveOp& op : operation.collectives) {
    for (Buffer& buffer : op.mutableBatch()) {
      if (buffer.count() > 0) byAddress.push_back(&buffer);
    }
  }
  std::ranges::sort(byAddress, {}, [](const Buffer* buffer) { return startOf(*buffer); });
  std::uintptr_t usedUpTo = 0;
  for (Buffer* const buffer : byAddress) {
    if (startOf(*buffer) < usedUpTo) {
      *buffer = operation.staging.copyOf(*buffer, /*isWrittenBack=*/true);
    } else {
      usedUpTo = endOf(*buffer);
    }
  }
}

}  // namespace

// The calls run one after the other, so no later one's output can overwrite an input.
void TorchOp::separateBuffers(int rank) {
  if (!collectives.empty() && collectives.front().batch) return separateBatches(*this);
  for (OwnedCollectiveOp& op : collectives) {
    const auto overwritesInput = [&](const OwnedCollectiveOp& writer) {
      return overlap(op.input, writer.output) && (&writer != &op || !isInPlace(op, rank));
    };
    if (std::any_of(collectives.begin(), &op + 1, overwritesInput)) {
      op.input = staging.copyOf(op.input, /*isWrittenBack=*/false);
    }
  }
}

}  // namespace wigwag::python
