#include "communicator/call/call.h"

#include <fmt/core.h>
#include <wigwag/error.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "core/data_type.h"
#include "core/names.h"

namespace wigwag::detail::call {
namespace {

// More than any address space holds, and it fits the header of a message.
constexpr std::size_t kMostBytes = std::size_t{1} << 47;

// The addresses that a buffer takes up.
struct ByteSpan {
  std::uintptr_t start = 0;
  std::size_t bytes = 0;
};

ByteSpan spanOf(const ConstBuffer& buffer) {
  return {reinterpret_cast<std::uintptr_t>(buffer.data()), buffer.bytes()};
}

bool overlap(ByteSpan a, ByteSpan b) {
  return a.bytes > 0 && b.bytes > 0 && a.start < b.start + b.bytes && b.start < a.start + a.bytes;
}

// What keeps `buffer` from being real memory, or null.
const char* problemWith(const ConstBuffer& buffer) noexcept {
  std::size_t bytes = 0;
  if (__builtin_mul_overflow(buffer.count(), buffer.elementSize(), &bytes) || bytes > kMostBytes)
    return "is larger than memory can be";
  if (!isValid(buffer.type())) return "has no valid type";
  if (buffer.type() == DataType::kOpaque ? buffer.elementSize() == 0
                                         : buffer.elementSize() != sizeOf(buffer.type())) {
    return "has an element size that its type cannot have";
  }
  return buffer.data() == nullptr && buffer.count() > 0 ? "is a null pointer" : nullptr;
}

// Fills in one call, and refuses a bad argument with an error that says what was expected. It works
// in place, since a copy of a call that has just been written stalls on each of its fields.
class ArgumentCheck {
 public:
  // `model` is the buffer that gives the call its type.
  ArgumentCheck(Call& call, Collective collective, int rank, int size, int globalRank,
                const ConstBuffer& model)
      : call_(call), rank_(rank), size_(size), globalRank_(globalRank) {
    call_.signature.collective = collective;
    call_.signature.type = model.type();
    call_.signature.count = model.count();
    if (model.type() == DataType::kOpaque) call_.signature.shape = mix(0, model.elementSize());
    call_.signature.label = CallLabel::current();
    call_.elementSize = model.elementSize();
  }

  template <class... Args>
  [[noreturn, gnu::noinline, gnu::cold]] void refuse(fmt::format_string<Args...> format,
                                                     Args&&... args) const {
    throw ArgumentError(fmt::format("{} on rank {}: {}", nameOf(call_.signature.collective),
                                    globalRank_, fmt::format(format, std::forward<Args>(args)...)));
  }

  void expect(std::string_view role, const ConstBuffer& buffer, std::size_t count) const {
    if (problemWith(buffer) != nullptr)
      checkBuffer(nameOf(call_.signature.collective), globalRank_, role, buffer);
    if (buffer.count() != count) {
      refuse("the {} has {} elements, but must have {}", role, buffer.count(), count);
    }
    if (count > 0 &&
        (buffer.type() != call_.signature.type || buffer.elementSize() != call_.elementSize)) {
      refuse("the {} holds {} of {} bytes, but the other buffer {} of {}", role,
             nameOf(buffer.type()), buffer.elementSize(), nameOf(call_.signature.type),
             call_.elementSize);
    }
  }

  void takeInput(const ConstBuffer& input, std::size_t count) {
    expect("input", input, count);
    input_ = spanOf(input);
    call_.input = static_cast<const std::byte*>(input.data());
  }

  void takeOutput(const Buffer& output, std::size_t count) {
    expect("output", output, count);
    output_ = spanOf(output);
    call_.output = static_cast<std::byte*>(output.data());
  }

  void takeRoot(int root) {
    if (root < 0 || root >= size_)
      refuse("the root is {}, but must be from 0 to {}", root, size_ - 1);
    call_.signature.root = root;
  }

  void takeReduction(const Reduction& op, int contributions) {
    try {
      std::construct_at(&call_.reducer, call_.signature.type, call_.elementSize, op, contributions);
    } catch (const ArgumentError& error) {
      refuse("{}", error.what());
    }
    call_.signature.op = op.op();
    call_.reduction = &op;
  }

  std::size_t sumOf(Counts counts) const {
    if (counts.size() != static_cast<std::size_t>(size_)) {
      refuse("there are {} counts for {} ranks", counts.size(), size_);
    }
    std::size_t sum = 0;
    for (const std::size_t count : counts) {
      if (count > kMostBytes - sum) refuse("the counts add up to more than memory can hold");
      sum += count;
    }
    return sum;
  }

  // This rank's part of the whole buffer, in elements.
  struct Part {
    std::size_t first;
    std::size_t count;
  };

  // Sets the whole's count, from `counts` or else from even parts of `ownCount` elements.
  Part takeParts(const std::optional<Counts>& counts, std::size_t ownCount) {
    const auto rank = static_cast<std::size_t>(rank_);
    if (!counts) {
      call_.signature.count = ownCount * static_cast<std::size_t>(size_);
      return {rank * ownCount, ownCount};
    }
    call_.signature.count = sumOf(*counts);
    if (!std::ranges::all_of(*counts,
                             [&](std::size_t count) { return count == counts->front(); })) {
      call_.signature.form = Form::kUneven;
      for (const std::size_t count : *counts)
        call_.signature.shape = mix(call_.signature.shape, count);
      call_.counts = *counts;
    }
    Part part{0, (*counts)[rank]};
    for (const std::size_t count : counts->first(rank)) part.first += count;
    return part;
  }

  std::size_t evenPartOf(std::size_t count) const {
    if (count % static_cast<std::size_t>(size_) != 0)
      refuse("{} elements do not divide among {} ranks", count, size_);
    return count / static_cast<std::size_t>(size_);
  }

  void takeOwnCounts(Counts inputCounts, Counts outputCounts) {
    const auto rank = static_cast<std::size_t>(rank_);
    if (inputCounts[rank] != outputCounts[rank]) {
      refuse("it sends {} elements to itself, but expects {}", inputCounts[rank],
             outputCounts[rank]);
    }
    call_.signature.count = 0;
    call_.counts = inputCounts;
    call_.outputCounts = outputCounts;
  }

  // In place means that the input lies `inputAt` elements after the output's start.
  void checkOverlap(std::optional<std::ptrdiff_t> inputAt) const {
    if (!overlap(input_, output_)) return;
    if (!inputAt) refuse("the input and the output overlap");
    if (input_.start - output_.start != static_cast<std::size_t>(*inputAt) * call_.elementSize) {
      refuse("the input and the output overlap, but not as an in-place call has them");
    }
  }

  void takeBuffers(std::span<const Buffer> buffers) {
    call_.buffers = buffers;
    thread_local std::vector<ByteSpan> sorted;
    sorted.clear();
    for (const Buffer& buffer : buffers) {
      if (buffer.count() > 0) sorted.push_back(spanOf(buffer));
    }
    std::ranges::sort(sorted, {}, &ByteSpan::start);
    if (std::ranges::adjacent_find(sorted, overlap) != sorted.end())
      refuse("two of the buffers overlap");
  }

 private:
  Call& call_;
  int rank_;
  int size_;
  int globalRank_;
  ByteSpan input_;
  ByteSpan output_;
};

}  // namespace

void checkBuffer(std::string_view where, int rank, std::string_view role, ConstBuffer buffer) {
  const char* problem = problemWith(buffer);
  if (problem == nullptr) return;
  throw ArgumentError(fmt::format("{} on rank {}: the {}, of {} elements, {}", where, rank, role,
                                  buffer.count(), problem));
}

Call CallBuilder::build(const CollectiveOp& op) const {
  return op.batch ? buildBatch(op) : build(op, op.input, op.output);
}

Access CallBuilder::accessToArray(const CollectiveOp& op) const {
  if (op.batch ||
      (op.collective != Collective::kAllreduce && op.collective != Collective::kBroadcast)) {
    throw ArgumentError(
        fmt::format("{} on rank {}: only a single allreduce or a broadcast takes an array",
                    nameOf(op.collective), globalRank_));
  }
  return hasRoot(op.collective) && op.root == rank_ ? Access::kRead : Access::kWrite;
}

Call CallBuilder::buildInPlace(const CollectiveOp& op, Buffer data) const {
  return build(op, data, data);
}

// There is a copy of the checks for each collective, in which its traits are constants. That saves
// a small call a fifth of its time.
Call CallBuilder::build(const CollectiveOp& op, const ConstBuffer& input,
                        const Buffer& output) const {
  static constexpr auto kBuilders = []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{&CallBuilder::buildAs<kIndex>...};
  }(std::make_index_sequence<kCollectiveTraits.size()>());
  return (this->*kBuilders[indexOf(op.collective)])(op, input, output);
}

template <std::size_t kIndex>
Call CallBuilder::buildAs(const CollectiveOp& op, const ConstBuffer& input,
                          const Buffer& output) const {
  constexpr CollectiveTraits kTraits = kCollectiveTraits[kIndex];
  const bool isRoot = op.root == rank_;
  const bool hasInput = isRoot || kTraits.input != BufferShape::kWholeAtRoot;
  const bool hasOutput = isRoot || kTraits.output != BufferShape::kWholeAtRoot;

  // The call takes its type from a buffer that every rank has, and from the larger if all have
  // both. An empty buffer need not say its type, if the other one does.
  const bool isOutputFirst =
      kTraits.input == BufferShape::kWholeAtRoot || (kTraits.gathers() && !kTraits.hasRoot());
  const ConstBuffer first = isOutputFirst ? ConstBuffer(output) : input;
  const ConstBuffer second = isOutputFirst ? input : ConstBuffer(output);
  const bool isSecondModel = first.count() == 0 && second.count() > 0 && hasInput && hasOutput;

  Call call;
  ArgumentCheck check(call, op.collective, rank_, size_, globalRank_,
                      !kTraits.movesData() ? ConstBuffer()
                      : isSecondModel      ? second
                                           : first);
  if (!isValid(op.collective))
    check.refuse("{} is not a Collective", static_cast<int>(op.collective));
  if (op.counts && !kTraits.gathers() && !kTraits.scatters() && !kTraits.hasOwnCounts)
    check.refuse("it takes no counts");
  if (!kTraits.movesData()) return call;
  if (kTraits.hasRoot()) check.takeRoot(op.root);

  std::size_t inputCount = first.count();
  std::size_t outputCount = first.count();
  call.signature.count = first.count();
  std::optional<std::ptrdiff_t> inPlaceAt = 0;
  if (kTraits.gathers() || kTraits.scatters()) {
    const ArgumentCheck::Part own =
        check.takeParts(op.counts, kTraits.gathers() ? input.count() : output.count());
    inputCount = kTraits.gathers() ? own.count : call.signature.count;
    outputCount = kTraits.gathers() ? call.signature.count : own.count;
    inPlaceAt = static_cast<std::ptrdiff_t>(own.first) * (kTraits.gathers() ? 1 : -1);
  } else if (kTraits.hasOwnCounts) {
    if (!op.counts) check.refuse("it needs counts, one for each rank");
    inputCount = check.sumOf(*op.counts);
    outputCount = check.sumOf(op.outputCounts);
    check.takeOwnCounts(*op.counts, op.outputCounts);
  } else if (kTraits.exchanges()) {
    check.evenPartOf(inputCount);
  }

  if (hasInput) check.takeInput(input, inputCount);
  if (hasOutput) check.takeOutput(output, outputCount);
  if (kTraits.reduces) check.takeReduction(op.reduction, size_);
  check.checkOverlap(kTraits.exchanges() ? std::nullopt : inPlaceAt);
  return call;
}

ConstBuffer CallBuilder::ownPartOf(Buffer whole) const {
  Call call;
  const ArgumentCheck check(call, Collective::kAllgather, rank_, size_, globalRank_, whole);
  check.expect("buffer", whole, whole.count());
  const std::size_t count = check.evenPartOf(whole.count());
  return whole.slice(count * static_cast<std::size_t>(rank_), count);
}

Call CallBuilder::allreduceReplicas(std::span<const Buffer> replicas, const Reduction& op) const {
  Call call;
  ArgumentCheck check(call, Collective::kAllreduce, rank_, size_, globalRank_,
                      replicas.empty() ? Buffer() : replicas[0]);
  if (replicas.empty()) check.refuse("the list of replicas is empty");
  for (const Buffer replica : replicas) check.expect("replica", replica, replicas[0].count());
  check.takeBuffers(replicas);
  check.takeInput(replicas[0], replicas[0].count());
  check.takeOutput(replicas[0], replicas[0].count());
  check.takeReduction(op, size_ * static_cast<int>(replicas.size()));
  // Only an average needs all ranks to have equally many.
  if (op.op() == ReduceOp::kAverage && replicas.size() > 1) {
    call.signature.shape = mix(call.signature.shape, replicas.size());
  }
  return call;
}

Call CallBuilder::buildBatch(const CollectiveOp& op) const {
  const std::span<const Buffer> batch = *op.batch;
  Call call;
  ArgumentCheck check(call, op.collective, rank_, size_, globalRank_,
                      batch.empty() ? Buffer() : batch[0]);
  if (op.collective != Collective::kAllreduce) check.refuse("only an allreduce takes a batch");
  if (op.counts) check.refuse("it takes no counts");
  Signature& signature = call.signature;
  signature.form = Form::kBatch;
  signature.count = 0;
  for (const Buffer buffer : batch) {
    check.expect("buffer of the batch", buffer, buffer.count());
    signature.count += buffer.count();
    signature.shape = mix(signature.shape, buffer.count());
  }
  check.takeBuffers(batch);
  if (!batch.empty()) check.takeReduction(op.reduction, size_);
  return call;
}

}  // namespace wigwag::detail::call
