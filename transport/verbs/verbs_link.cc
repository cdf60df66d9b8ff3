#include "transport/verbs/verbs_link.h"

#include <sys/epoll.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "core/wait.h"
#include "transport/verbs/direct.h"

namespace wigwag::detail::verbs {
namespace {

class VerbsLink final : public transport::Link {
 public:
  VerbsLink(std::unique_ptr<RdmaRing> ring, const std::shared_ptr<MemoryRegistry>& registry,
            ConnectThreads& threads)
      : ring_(std::move(ring)),
        sender_(*ring_, registry, threads),
        receiver_(*ring_, registry, threads),
        events_(os::FileDescriptor::open("cannot open an epoll descriptor",
                                         [] { return epoll_create1(EPOLL_CLOEXEC); })) {
    watch(ring_->event()->descriptor());
    for (const Rail& rail : ring_->rails()) watch(rail.completions->descriptor());
  }

  // The ring may be reading from memory that the sender has pinned.
  ~VerbsLink() override { ring_->fail("it was closed"); }

  std::size_t send(std::span<const transport::Bytes> buffers) override {
    if (sender_.isBusy() || !ring_->hasRoom() || ring_->event()->isPeerLost()) advance();
    if (sender_.isBusy()) return 0;
    if (isClosing_ || (ring_->isOver() && !sender_.hasSent())) throwClosed();

    std::size_t taken = 0;
    for (transport::Bytes buffer : buffers) {
      const std::size_t sent = sender_.takeSent(buffer.size());
      taken += sent;
      buffer = buffer.subspan(sent);
      if (buffer.size() >= kLeastDirectBytes && leftToCopy_ == 0) {
        ring_->flush();
        if (!ring_->hasRoom() || sender_.offer(buffer)) break;
        leftToCopy_ = buffer.size();
      }
      const std::size_t copied = ring_->append(buffer);
      taken += copied;
      leftToCopy_ -= std::min(leftToCopy_, copied);
      if (copied < buffer.size()) break;
    }
    ring_->flush();
    return taken;
  }

  // The end of a process destroys its queue pairs, and the writes that they have not finished.
  void beginFlush() noexcept override { ring_->beginFlush(); }
  bool isFlushed() noexcept override {
    advance();
    return ring_->isFlushed();
  }

  transport::Bytes peek(std::size_t /*wanted*/) override { return nextBytes({}); }

  void consume(std::size_t bytes) override {
    if (bytes == 0) return;
    if (receiver_.arrived().empty()) {
      ring_->consume(bytes);
    } else {
      receiver_.consume(bytes);
    }
  }

  std::size_t receive(std::span<std::byte> target) override {
    if (target.empty()) return 0;
    std::size_t moved = 0;
    for (transport::Bytes view = nextBytes(target); !view.empty() && moved < target.size();
         view = arrived()) {
      const std::size_t bytes = std::min(view.size(), target.size() - moved);
      if (view.data() != &target[moved]) std::memmove(&target[moved], view.data(), bytes);
      consume(bytes);
      moved += bytes;
    }
    return moved;
  }

  std::optional<std::size_t> leastZeroCopyBytes() const noexcept override {
    return kLeastDirectBytes;
  }
  void releaseSource() noexcept override { sender_.release(); }
  void releaseTarget() noexcept override { receiver_.release(); }

  // An event stays until a sleep begins that nobody else is in, so every sleeper sees it.
  std::optional<pollfd> armForSleep(bool forRoom) override {
    if (sleepers_ == 0) ring_->event()->clear();
    for (Rail& rail : ring_->rails()) {
      if (sleepers_ == 0) rail.completions->clearEvents();
      rail.completions->arm();
    }
    ++sleepers_;
    advance();
    const bool canSend = sender_.hasSent() || ring_->isOver() || ring_->hasRoom();
    if (hasEnded() || !arrived().empty() || receiver_.isAsked() ||
        (forRoom && !sender_.isBusy() && canSend)) {
      return std::nullopt;
    }
    return pollfd{events_.get(), POLLIN, 0};
  }

  void disarm() noexcept override { --sleepers_; }

  void close(Deadline deadline) noexcept override {
    if (!std::exchange(isClosing_, true)) {
      sender_.release();
      receiver_.release();
      ring_->sendRecord(RdmaRing::Kind::kEnd);
    }
    const auto isDone = [this] {
      ring_->poll();
      return ring_->isDelivered() || ring_->isOver();
    };
    waitUntil(isDone, deadline);
  }

  void checkPaths() override {
    for (const Rail& rail : ring_->rails()) {
      if (const char* fault = rail.fault())
        throw transport::LinkClosed(fault + (" on " + rail.name));
    }
    if (const Rail* silent = ring_->findSilentRail(sender_.isBusy()))
      throw transport::LinkClosed("nothing is acknowledged on " + silent->name);
    if (ring_->isBroken()) throwClosed();
  }

  std::vector<std::string> paths() const override {
    std::vector<std::string> names;
    for (const Rail& rail : ring_->rails()) names.push_back(rail.name);
    return names;
  }

 private:
  void watch(int descriptor) {
    epoll_event event{EPOLLIN, {}};
    if (epoll_ctl(events_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0) {
      os::throwSystemError("cannot watch a completion channel");
    }
  }

  void advance() noexcept {
    ring_->poll();
    sender_.advance();
    receiver_.advance();
  }

  transport::Bytes arrived() const noexcept {
    if (const transport::Bytes placed = receiver_.arrived(); !placed.empty()) return placed;
    const RdmaRing::Record* front = ring_->record();
    return front != nullptr && front->kind == RdmaRing::Kind::kData ? front->bytes
                                                                    : transport::Bytes();
  }

  // Answers an offer if one is next. Bytes can go straight to `target`, if there is one.
  transport::Bytes nextBytes(std::span<std::byte> target) {
    if (isClosing_ || isExhausted_) throwClosed();
    if (const transport::Bytes view = arrived(); !view.empty()) return view;
    advance();
    if (receiver_.isAsked()) receiver_.answer(target);
    const transport::Bytes view = arrived();
    // A peer may leave as soon as it has our bytes, and `send` must first get to report them.
    if (!view.empty() || !hasEnded() || sender_.hasSent()) return view;
    isExhausted_ = true;
    receiver_.release();
    throwClosed();
  }

  bool hasEnded() const noexcept {
    const RdmaRing::Record* front = ring_->record();
    return isClosing_ || ring_->isBroken() ||
           (front != nullptr && front->kind == RdmaRing::Kind::kEnd);
  }

  [[noreturn]] void throwClosed() const {
    throw closedBy(ring_->isBroken() ? ring_->failure() : "the RDMA link has ended");
  }

  std::unique_ptr<RdmaRing> ring_;
  DirectSender sender_;
  DirectReceiver receiver_;
  os::FileDescriptor events_;
  std::size_t leftToCopy_ = 0;  // of a large buffer that could not be pinned
  int sleepers_ = 0;
  bool isClosing_ = false;
  bool isExhausted_ = false;
};

}  // namespace

std::unique_ptr<transport::Link> makeVerbsLink(std::unique_ptr<RdmaRing> ring,
                                               const std::shared_ptr<MemoryRegistry>& registry,
                                               ConnectThreads& threads) {
  return std::make_unique<VerbsLink>(std::move(ring), registry, threads);
}

}  // namespace wigwag::detail::verbs
