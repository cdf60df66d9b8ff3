#pragma once

#include <cstddef>
#include <cstdint>
#include <list>
#include <map>
#include <utility>
#include <vector>

#include "communicator/engines/peer_mappings.h"
#include "communicator/engines/single_copy_tuner.h"
#include "communicator/p2p/p2p_request.h"

namespace wigwag::detail::p2p {

// The receiver's side of the `MessageOffer`s of one peer. It chooses which to accept, and reads
// those in order. Its endpoint carries the reports and the confirmations.
class MessageReader {
 public:
  struct Settings {
    bool canReadPrivate = true;         // the user allows it, and the kernel has never refused
    std::size_t cacheBytes = SIZE_MAX;  // a message this large bypasses the caches
  };

  // An accepted message.
  struct Read {
    P2pRequestPtr receive;
    std::uint64_t number = 0;
    std::size_t bytes = 0;
    MessageOffer offer;
    engines::PeerMappings::Mapping mapping{};  // null if the kernel copies
    std::size_t bytesRead = 0;
    std::size_t bytesConfirmed = 0;
  };

  // `peer` is the identity of the sender's mesh.
  MessageReader(engines::PeerMappings& mappings, std::uint64_t peer, Settings settings);
  MessageReader(const MessageReader&) = delete;
  MessageReader& operator=(const MessageReader&) = delete;
  ~MessageReader();

  const os::PeerProcess& self() const { return self_; }

  // False if the message should come over the link. Call `noteEnd` once it has.
  bool accept(const UnexpectedMessage& offered, const P2pRequestPtr& receive);
  void noteEnd(const P2pRequest& request);

  bool canRead() const {
    return current_ != reads_.end() &&
           current_->bytesRead < current_->bytesConfirmed + MessageOffer::kWindowBytes;
  }
  // These three need `canRead`. If the slice cannot be read, the caller asks for the message over
  // the link, and then drops it here.
  const Read& current() const { return *current_; }
  bool readSlice();
  void dropCurrent() { current_ = reads_.erase(current_); }

  // The receive that this confirmation ends, if any.
  P2pRequestPtr confirm(std::uint64_t number, std::size_t bytes);

  void appendRequests(std::vector<P2pRequestPtr>& requests) const;
  P2pRequestPtr anyRequest() const { return reads_.empty() ? nullptr : reads_.front().receive; }

 private:
  engines::PeerMappings& mappings_;
  const std::uint64_t peer_;
  const os::PeerProcess self_ = os::PeerProcess::self();
  Settings settings_;
  std::list<Read> reads_;
  // Those before it are read, and await their last confirmation.
  std::list<Read>::iterator current_ = reads_.end();

  // By whether the message is in a shared buffer, and the logarithm of its size.
  std::map<std::pair<bool, int>, engines::SingleCopyTuner> tuners_;
  // One message is timed at a time, since those behind it wait for it.
  struct {
    const P2pRequest* receive = nullptr;
    engines::SingleCopyTuner* tuner = nullptr;
    std::size_t bytes = 0;
    Clock::time_point since;
  } timed_;
};

}  // namespace wigwag::detail::p2p
