#include "communicator/mux/stream.h"

#include <wigwag/error.h>

#include <algorithm>
#include <cstring>

namespace wigwag::detail::mux {
namespace {

constexpr std::size_t kHeaderBytes = sizeof(TransferHeader);
constexpr std::size_t kMostBuffers = 64;
constexpr std::size_t kEarlyBytesKept = 8192;
constexpr std::size_t kMostPacked = std::size_t{64} << 10;

// Whether what arrives can go into the target as it is.
bool isPlain(const Transfer& receive) {
  return receive.reducer == nullptr && !receive.target.isStrided();
}

}  // namespace

void OutStream::post(Transfer& transfer) {
  // Here, as `gather` may run on a thread that serves another group, and must not throw.
  if (transfer.source.isStrided()) packed_.reserve(kMostPacked);
  queue_.push(transfer);
}

std::size_t OutStream::gather(std::vector<transport::Bytes>& buffers, std::size_t limit) {
  std::size_t total = 0;
  const auto add = [&](transport::Bytes buffer) {
    buffer = buffer.first(std::min(buffer.size(), limit - total));
    if (!buffer.empty()) buffers.push_back(buffer);
    total += buffer.size();
  };
  for (const Transfer* transfer = queue_.front();
       transfer != nullptr && total < limit && buffers.size() + 2 <= kMostBuffers;
       transfer = transfer->next) {
    if (transfer->source.isStrided() && transfer != queue_.front()) break;
    const std::size_t ofHeader = std::min(transfer->moved, kHeaderBytes);
    add(std::as_bytes(std::span(&transfer->header, 1)).subspan(ofHeader));
    const std::size_t ofPayload = transfer->moved - ofHeader;
    if (transfer->source.isStrided()) {
      add(packNext(*transfer, ofPayload));
      break;
    }
    add(transport::Bytes(transfer->source.pointer(), transfer->header.bytes).subspan(ofPayload));
  }
  return total;
}

transport::Bytes OutStream::packNext(const Transfer& transfer, std::size_t offset) {
  if (offset == packedEnd_) {
    packed_.resize(std::min<std::size_t>(kMostPacked, transfer.header.bytes - offset));
    call::copyAt(packed_.data(), transfer.source + offset, packed_.size());
    packedEnd_ += packed_.size();
  }
  return transport::Bytes(packed_).last(packedEnd_ - offset);
}

void OutStream::markSent(std::size_t bytes) {
  sent_ += bytes;
  while (bytes > 0) {
    Transfer& transfer = *queue_.front();
    const std::size_t taken = std::min(bytes, transfer.total() - transfer.moved);
    transfer.moved += taken;
    bytes -= taken;
    if (transfer.moved < transfer.total()) continue;
    queue_.pop();
    ++finished_;
    packedEnd_ = 0;
  }
}

void OutStream::trim() noexcept {
  if (pending() == 0) packed_ = std::vector<std::byte>();
}

void InStream::trim() noexcept {
  if (early_.empty()) early_ = std::vector<std::byte>();
  if (pending() == 0) reduceState_.reset();
}

void InStream::post(Transfer& transfer) {
  queue_.push(transfer);
  owed_ += transfer.total();
  if (early_.empty()) return;
  earlyTaken_ += deliver(transport::Bytes(early_).subspan(earlyTaken_));
  if (earlyTaken_ < early_.size()) return;
  earlyTaken_ = 0;
  early_.clear();
  if (early_.capacity() > kEarlyBytesKept) early_.shrink_to_fit();
}

bool InStream::isReducing() const {
  for (const Transfer* transfer = queue_.front(); transfer != nullptr; transfer = transfer->next) {
    if (transfer->reducer != nullptr) return true;
  }
  return false;
}

void InStream::accept(transport::Bytes bytes) {
  bytes = bytes.subspan(deliver(bytes));
  if (bytes.empty()) return;
  try {
    if (early_.size() - earlyTaken_ + bytes.size() > kLaneCreditBytes) {
      throw Error("a peer sent more than its credit allows");
    }
    if (early_.size() + bytes.size() > early_.capacity()) {
      early_.erase(early_.begin(), early_.begin() + static_cast<std::ptrdiff_t>(earlyTaken_));
      earlyTaken_ = 0;
    }
    early_.insert(early_.end(), bytes.begin(), bytes.end());
  } catch (...) {
    error_ = std::current_exception();
  }
}

std::span<std::byte> InStream::directTarget() const {
  const Transfer* transfer = queue_.front();
  if (transfer == nullptr || !isPlain(*transfer) || transfer->moved < kHeaderBytes || error_) {
    return {};
  }
  return std::span(transfer->target.pointer(), transfer->header.bytes)
      .subspan(transfer->moved - kHeaderBytes);
}

void InStream::markPlaced(std::size_t bytes) {
  Transfer& transfer = *queue_.front();
  transfer.moved += bytes;
  delivered_ += bytes;
  if (transfer.moved == transfer.total()) queue_.pop();
}

std::size_t InStream::wanted() const {
  const Transfer* transfer = queue_.front();
  if (transfer == nullptr) return kLaneCreditBytes;
  const bool goesDirect = isPlain(*transfer) && transfer->moved < kHeaderBytes;
  return (goesDirect ? kHeaderBytes : transfer->total()) - transfer->moved;
}

// Returns how many bytes the posted receives took. It may run on a thread that serves another
// group, so what a user's reduction throws is kept for this stream's owner.
std::size_t InStream::deliver(transport::Bytes bytes) noexcept {
  const std::size_t offered = bytes.size();
  try {
    while (!unexpected_ && !error_) {
      if (bytes.empty() || queue_.front() == nullptr) return offered - bytes.size();
      Transfer& transfer = *queue_.front();
      const bool inHeader = transfer.moved < kHeaderBytes;
      const transport::Bytes next = bytes.first(
          std::min(bytes.size(), (inHeader ? kHeaderBytes : transfer.total()) - transfer.moved));
      if (inHeader) {
        std::memcpy(header_.data() + transfer.moved, next.data(), next.size());
        if (transfer.moved + next.size() == kHeaderBytes) {
          TransferHeader arrived;
          std::memcpy(static_cast<void*>(&arrived), header_.data(), kHeaderBytes);
          if (arrived != transfer.header) {
            unexpected_ = arrived;
            break;
          }
        }
      } else if (transfer.reducer != nullptr) {
        reduce(transfer, next);
      } else {
        call::copyAt(transfer.target + (transfer.moved - kHeaderBytes), next.data(), next.size());
      }
      markPlaced(next.size());
      bytes = bytes.subspan(next.size());
    }
  } catch (...) {
    error_ = std::current_exception();
  }
  return offered;
}

void InStream::reduce(Transfer& transfer, transport::Bytes bytes) {
  if (!reduceState_) reduceState_ = std::make_unique<ReduceState>();
  auto& partial = reduceState_->partial;
  call::Combiner& combiner = reduceState_->combiner;
  const std::size_t elementSize = transfer.reducer->elementSize();
  const auto combine = [&](std::size_t offset, const std::byte* arrived, std::size_t count) {
    combiner.begin();
    combiner.add(transfer.source + offset);
    combiner.add(arrived);
    combiner.combine(*transfer.reducer, transfer.target + offset, count * elementSize,
                     transfer.finishes);
  };
  std::size_t offset = transfer.moved - kHeaderBytes;
  if (const std::size_t begun = offset % elementSize; begun != 0) {
    const std::size_t more = std::min(bytes.size(), elementSize - begun);
    std::memcpy(partial.data() + begun, bytes.data(), more);
    if (begun + more < elementSize) return;
    combine(offset - begun, partial.data(), 1);
    offset += more;
    bytes = bytes.subspan(more);
  }
  const std::size_t count = bytes.size() / elementSize;
  if (count > 0) combine(offset, bytes.data(), count);
  const transport::Bytes rest = bytes.subspan(count * elementSize);
  std::ranges::copy(rest, partial.begin());
}

}  // namespace wigwag::detail::mux
