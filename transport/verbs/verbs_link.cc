#include "transport/verbs/verbs_link.h"

#include <sys/epoll.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "transport/verbs/direct.h"

namespace wigwag::detail::verbs {
namespace {

class VerbsLink final : public Link {
 public:
  VerbsLink(std::unique_ptr<Wire> wire, const std::shared_ptr<Pins>& pins)
      : wire_(std::move(wire)),
        sender_(*wire_, pins),
        receiver_(*wire_, pins),
        events_(FileDescriptor::open("cannot open an epoll descriptor",
                                     [] { return epoll_create1(EPOLL_CLOEXEC); })) {
    watch(wire_->alarm().descriptor());
    for (const Rail& rail : wire_->rails()) watch(rail.completions->descriptor());
  }

  // The wire may be reading from memory that the sender has pinned.
  ~VerbsLink() override { wire_->fail("it was closed"); }

  std::size_t send(std::span<const Bytes> pieces) override {
    if (sender_.isBusy() || !wire_->hasRoom() || wire_->alarm().isRaised()) advance();
    if (sender_.isBusy()) return 0;
    if (isClosing_ || (wire_->isOver() && !sender_.hasSent())) throwClosed();

    std::size_t taken = 0;
    for (Bytes piece : pieces) {
      const std::size_t sent = sender_.takeSent(piece.size());
      taken += sent;
      piece = piece.subspan(sent);
      if (piece.size() >= kLeastDirectBytes && leftToCopy_ == 0) {
        wire_->flush();
        if (!wire_->hasRoom() || sender_.offer(piece)) break;
        leftToCopy_ = piece.size();
      }
      const std::size_t copied = wire_->append(piece);
      taken += copied;
      leftToCopy_ -= std::min(leftToCopy_, copied);
      if (copied < piece.size()) break;
    }
    wire_->flush();
    return taken;
  }

  Bytes peek(std::size_t /*wanted*/) override { return look({}); }

  void consume(std::size_t bytes) override {
    if (bytes == 0) return;
    if (receiver_.arrived().empty()) {
      wire_->consume(bytes);
    } else {
      receiver_.consume(bytes);
    }
  }

  std::size_t receive(std::span<std::byte> target) override {
    if (target.empty()) return 0;
    std::size_t moved = 0;
    for (Bytes view = look(target); !view.empty() && moved < target.size(); view = arrived()) {
      const std::size_t bytes = std::min(view.size(), target.size() - moved);
      if (view.data() != &target[moved]) std::memmove(&target[moved], view.data(), bytes);
      consume(bytes);
      moved += bytes;
    }
    return moved;
  }

  void releaseSource() noexcept override { sender_.release(); }
  void releaseTarget() noexcept override { receiver_.release(); }

  // An event stays until a sleep begins that nobody else is in, so every sleeper sees it.
  std::optional<pollfd> armForSleep(bool forRoom) override {
    for (Rail& rail : wire_->rails()) {
      if (sleepers_ == 0) rail.completions->clearEvents();
      rail.completions->arm();
    }
    ++sleepers_;
    advance();
    const bool canSend = sender_.hasSent() || wire_->isOver() || wire_->hasRoom();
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
      wire_->sendRecord(Wire::Kind::kEnd);
    }
    for (wire_->poll(); !wire_->isDelivered() && !wire_->isOver() && Clock::now() < deadline;
         wire_->poll()) {
      ::poll(nullptr, 0, 1);
    }
  }

 private:
  void watch(int descriptor) {
    epoll_event event{EPOLLIN, {}};
    if (epoll_ctl(events_.get(), EPOLL_CTL_ADD, descriptor, &event) != 0) {
      throwSystemError("cannot watch a completion channel");
    }
  }

  void advance() noexcept {
    wire_->poll();
    sender_.advance();
    receiver_.advance();
  }

  Bytes arrived() const noexcept {
    if (const Bytes placed = receiver_.arrived(); !placed.empty()) return placed;
    const Wire::Record* front = wire_->record();
    return front != nullptr && front->kind == Wire::Kind::kData ? front->bytes : Bytes();
  }

  // Answers an offer if one is next. Bytes can go straight to `target`, if there is one.
  Bytes look(std::span<std::byte> target) {
    if (isClosing_ || isExhausted_) throwClosed();
    if (const Bytes view = arrived(); !view.empty()) return view;
    advance();
    if (receiver_.isAsked()) receiver_.answer(target);
    const Bytes view = arrived();
    // A peer may leave as soon as it has our bytes, and `send` must first get to report them.
    if (!view.empty() || !hasEnded() || sender_.hasSent()) return view;
    isExhausted_ = true;
    receiver_.release();
    throwClosed();
  }

  bool hasEnded() const noexcept {
    const Wire::Record* front = wire_->record();
    return isClosing_ || wire_->isBroken() || (front != nullptr && front->kind == Wire::Kind::kEnd);
  }

  [[noreturn]] void throwClosed() const {
    throw LinkClosed("the RDMA link has ended" +
                     (wire_->isBroken() ? ": " + wire_->failure() : ""));
  }

  std::unique_ptr<Wire> wire_;
  DirectSender sender_;
  DirectReceiver receiver_;
  FileDescriptor events_;
  std::size_t leftToCopy_ = 0;  // of a large piece that could not be pinned
  int sleepers_ = 0;
  bool isClosing_ = false;
  bool isExhausted_ = false;
};

}  // namespace

std::unique_ptr<Link> makeVerbsLink(std::unique_ptr<Wire> wire, const std::shared_ptr<Pins>& pins) {
  return std::make_unique<VerbsLink>(std::move(wire), pins);
}

}  // namespace wigwag::detail::verbs
