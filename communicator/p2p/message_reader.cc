#include "communicator/p2p/message_reader.h"

#include <algorithm>
#include <bit>
#include <cstring>

namespace wigwag::detail::p2p {

MessageReader::MessageReader(engines::PeerMappings& mappings, std::uint64_t peer, Settings settings)
    : mappings_(mappings), peer_(peer), settings_(settings) {}

// The sender may have been lost just before its buffer was mapped.
MessageReader::~MessageReader() {
  if (!reads_.empty()) mappings_.drop(peer_);
}

bool MessageReader::accept(const UnexpectedMessage& offered, const P2pRequestPtr& receive) {
  Read read{receive, offered.number, offered.bytes, {}};
  const MessageOffer& offer = read.offer;
  std::memcpy(&read.offer, offered.payload.data(), sizeof offer);
  const auto isShared = static_cast<bool>(offer.shared);
  if (receive->array || !offer.process.sharesPidsWith(self_) ||
      !(isShared || settings_.canReadPrivate))
    return false;

  engines::SingleCopyTuner& tuner = tuners_[{isShared, std::bit_width(read.bytes)}];
  if (timed_.receive == nullptr) timed_ = {receive.get(), &tuner, read.bytes, Clock::now()};
  if (!tuner.choosesSingleCopy()) return false;
  if (isShared) {
    read.mapping = mappings_.find(peer_, offer.process, offer.shared.file);
    if (!read.mapping || offer.shared.offset + read.bytes > read.mapping->size()) {
      tuner.noteRefusal();
      return false;
    }
  }
  const auto added = reads_.insert(reads_.end(), std::move(read));
  if (current_ == reads_.end()) current_ = added;
  return true;
}

void MessageReader::noteEnd(const P2pRequest& request) {
  if (timed_.receive != &request) return;
  timed_.tuner->record(secondsOf(Clock::now() - timed_.since) / static_cast<double>(timed_.bytes));
  timed_ = {};
}

bool MessageReader::readSlice() {
  Read& read = *current_;
  std::byte* const target = read.receive->target().pointer() + read.bytesRead;
  const std::size_t bytes = std::min(MessageOffer::kSliceBytes, read.bytes - read.bytesRead);
  if (read.mapping) {
    call::copyAt(target, read.mapping->data() + read.offer.shared.offset + read.bytesRead, bytes,
                 read.bytes >= settings_.cacheBytes);
  } else if (!settings_.canReadPrivate ||
             !read.offer.process.read(target, read.offer.address + read.bytesRead, bytes)) {
    settings_.canReadPrivate = false;  // the kernel may log each refusal
    return false;
  }
  read.bytesRead += bytes;
  if (read.bytesRead == read.bytes) ++current_;
  return true;
}

// Confirmations come in the order of the reports. Some may be for a message that was dropped.
P2pRequestPtr MessageReader::confirm(std::uint64_t number, std::size_t bytes) {
  if (reads_.empty() || reads_.front().number != number) return nullptr;
  Read& read = reads_.front();
  read.bytesConfirmed = std::min(bytes, read.bytesRead);
  if (read.bytesConfirmed < read.bytes) return nullptr;
  P2pRequestPtr receive = std::move(read.receive);
  reads_.pop_front();
  noteEnd(*receive);
  return receive;
}

void MessageReader::appendRequests(std::vector<P2pRequestPtr>& requests) const {
  for (const Read& read : reads_) requests.push_back(read.receive);
}

}  // namespace wigwag::detail::p2p
