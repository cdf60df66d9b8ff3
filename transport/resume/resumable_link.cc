#include "transport/resume/resumable_link.h"

#include <algorithm>
#include <new>
#include <utility>

namespace wigwag::detail::resume {
namespace {

// Takes the place of a link that was dropped.
class NoLink final : public transport::Link {
 public:
  std::size_t send(std::span<const transport::Bytes> /*buffers*/) override { return 0; }
  transport::Bytes peek(std::size_t /*wanted*/) override { return {}; }
  void consume(std::size_t /*bytes*/) override {}
  std::size_t receive(std::span<std::byte> /*target*/) override { return 0; }
  std::optional<pollfd> armForSleep(bool /*forRoom*/) override { return pollfd{-1, 0, 0}; }
  void disarm() noexcept override {}
  void close(Deadline /*deadline*/) noexcept override {}
};

}  // namespace

ResumableLink::ResumableLink(std::unique_ptr<Link> first, ResendPool& pool,
                             std::function<void()> wake)
    : wake_(std::move(wake)), maxFrameBytes_(first->maxFrameBytes()), writer_(pool) {
  writer_.restart(*first);
  reader_.restart(*first);
  link_ = std::move(first);
}

void ResumableLink::enter() {
  isLinkInUse_ = false;
  if (nextLink_) replaceLink();
}

void ResumableLink::enterToTransfer() {
  enter();
  if (isClosing_) throwClosed();
  if (!isDisconnected_) return;
  isDisconnected_ = false;
  isWanted_ = true;
  wake_();
}

template <class Call>
void ResumableLink::callUnlocked(const Call& call) {
  MutexLock lock(mutex_);
  enter();
  isLinkInUse_ = true;
  Link& link = *link_;
  lock.unlock();
  call(link);
  lock.lock();
  enter();
}

void ResumableLink::replaceLink() noexcept {
  link_ = std::move(nextLink_);
  maxFrameBytes_ = link_->maxFrameBytes();
  writer_.restart(*link_);
  writer_.oweAcknowledgement();  // so that the peer can skip what has arrived
  reader_.restart(*link_);
  resendTo_ = writer_.taken();
  whyBroken_.clear();
  isDisconnected_ = isWanted_ = false;
  canRead_ = true;
  isLinkFlushing_ = false;
  sleepersOnLink_ = 0;
  mustWakeUser_ = true;
  wake_();
}

void ResumableLink::markBroken(const std::string& why) {
  if (!whyBroken_.empty()) return;
  whyBroken_ = why;
  wake_();
}

void ResumableLink::wakeUser() {
  if (sleepers_ > 0 && !std::exchange(mustWakeUser_, true)) wake_();
}

// The thread that reads it need not be the one that sleeps until it comes.
void ResumableLink::noteAcknowledgement(std::uint64_t position) {
  const bool wasBlocked = writer_.isBlocked();
  writer_.acknowledge(position);
  if (wasBlocked && !writer_.isBlocked()) wakeUser();
}

void ResumableLink::write(const transport::GatherCursor& offered) {
  if (!whyBroken_.empty() || isClosed_) return;
  try {
    writer_.write(*link_, offered, reader_.received());
  } catch (const Error& error) {
    markBroken(error.what());
  }
}

void ResumableLink::writeBacklog() {
  if (reader_.takeAcknowledgementRequest()) writer_.oweAcknowledgement();
  if (writer_.hasBacklog()) write(transport::GatherCursor({}));
}

template <class Step>
void ResumableLink::tryToRead(const Step& step) {
  if (!canRead_ && reader_.checked().empty()) return;
  try {
    step();
  } catch (const Error& error) {
    canRead_ = false;
    markBroken(error.what());
  }
}

void ResumableLink::readFrames() {
  const std::uint64_t before = reader_.bytesStaged();
  tryToRead([this]() WIGWAG_REQUIRES(mutex_) {
    while (const std::optional<FrameHeader> header = reader_.next(*link_))
      noteAcknowledgement(header->acknowledged);
  });
  // Part of a frame shows the caller nothing. Yet its rest may come on another descriptor than the
  // one that a second thread sleeps on.
  if (reader_.bytesStaged() != before) wakeUser();
  writeBacklog();
}

bool ResumableLink::cannotSend() const {
  return isClosing_ || (isEnded_ && (!whyBroken_.empty() || writer_.isBlocked()));
}

// A peer may leave as soon as it has our bytes, and `send` must first get to report them.
bool ResumableLink::cannotReceive() const {
  return isClosing_ || (isEnded_ && !canRead_ && writer_.takeable(isEnded_) == 0);
}

void ResumableLink::throwClosed() const {
  throw transport::LinkClosed(whyBroken_.empty() ? "the link was closed" : whyBroken_);
}

std::size_t ResumableLink::send(std::span<const transport::Bytes> buffers) {
  const MutexLock lock(mutex_);
  enterToTransfer();
  const transport::GatherCursor offered(buffers);
  write(offered);
  // The peer may have had those bytes from an earlier link, and left.
  if (isEnded_ && writer_.isBorrowing()) {
    link_->releaseSource();
    markBroken("the peer has closed the link");
  }
  if (writer_.isBlocked()) {
    readFrames();
    if (!writer_.isBlocked()) write(offered);
  }
  const std::size_t taken = std::min(writer_.takeable(isEnded_), offered.size());
  if (taken == 0 && cannotSend()) throwClosed();
  writer_.markTaken(taken);
  return taken;
}

void ResumableLink::beginFlush() noexcept {
  const MutexLock lock(mutex_);
  flushTo_ = writer_.taken();
  isLinkFlushing_ = false;
}

bool ResumableLink::isFlushed() noexcept {
  const MutexLock lock(mutex_);
  enter();
  if (isEnded_ || writer_.acknowledged() >= flushTo_) return true;
  if (!whyBroken_.empty() || writer_.written() < flushTo_) return false;
  if (!std::exchange(isLinkFlushing_, true)) link_->beginFlush();
  return link_->isFlushed();
}

transport::Bytes ResumableLink::peek(std::size_t wanted) {
  const MutexLock lock(mutex_);
  enterToTransfer();
  readFrames();
  transport::Bytes view;
  tryToRead([&]() WIGWAG_REQUIRES(mutex_) { view = reader_.peek(*link_, wanted); });
  isLinkInUse_ = !view.empty() && reader_.checked().empty();
  if (view.empty() && cannotReceive()) throwClosed();
  return view;
}

void ResumableLink::consume(std::size_t bytes) {
  const MutexLock lock(mutex_);
  reader_.consume(*link_, bytes);
  enter();
  writeBacklog();
}

std::size_t ResumableLink::receive(std::span<std::byte> target) {
  if (target.empty()) return 0;
  const MutexLock lock(mutex_);
  enterToTransfer();
  readFrames();
  std::size_t bytes = 0;
  tryToRead([&]() WIGWAG_REQUIRES(mutex_) { bytes = reader_.receive(*link_, target); });
  writeBacklog();
  if (bytes == 0 && cannotReceive()) throwClosed();
  return bytes;
}

void ResumableLink::releaseSource() noexcept {
  callUnlocked([](Link& link) { link.releaseSource(); });
}

void ResumableLink::releaseTarget() noexcept {
  callUnlocked([](Link& link) { link.releaseTarget(); });
}

std::optional<pollfd> ResumableLink::armForSleep(bool forRoom) {
  const MutexLock lock(mutex_);
  enter();
  ++sleepers_;
  const bool hasInput = canRead_ ? reader_.hasUnread() : !reader_.checked().empty();
  if (hasInput || cannotReceive() || (forRoom && (writer_.takeable(isEnded_) > 0 || cannotSend())))
    return std::nullopt;
  if (!canRead_) return pollfd{-1, 0, 0};
  ++sleepersOnLink_;
  return link_->armForSleep(whyBroken_.empty() &&
                            (writer_.hasBacklog() || (forRoom && !writer_.isBlocked())));
}

void ResumableLink::disarm() noexcept {
  const MutexLock lock(mutex_);
  --sleepers_;
  if (sleepersOnLink_ == 0) return;
  --sleepersOnLink_;
  link_->disarm();
}

void ResumableLink::close(Deadline deadline) noexcept try {
  if (!closingSince_) {
    closingSince_ = Clock::now();
    releaseSource();
    releaseTarget();
  }
  while (!advanceClosing()) {
    if (Clock::now() >= deadline) return;
    Clock::sleepFor(timing::kMemoryPoll.after(Clock::now() - *closingSince_));
  }
  MutexLock lock(mutex_);
  if (!whyBroken_.empty()) deadline = Clock::now();
  lock.unlock();
  callUnlocked([deadline](Link& link) { link.close(deadline); });
} catch (const std::bad_alloc&) {
  return;
}

// Only the peer's own acknowledgement shows that the last frames were not damaged. A peer that is
// frozen gives none, so after a while its kernel's has to do.
bool ResumableLink::advanceClosing() {
  const MutexLock lock(mutex_);
  if (isClosed_) return true;
  if (!std::exchange(isClosing_, true)) {
    writer_.finish();
    stopWaitingAt_ = Clock::now() + timing::kLastAcknowledgementTimeout;
    wake_();
  }
  for (std::size_t dropped = 1; dropped > 0;) {
    readFrames();
    dropped = 0;
    tryToRead([&]() WIGWAG_REQUIRES(mutex_) {
      dropped = reader_.peek(*link_, kMostCopiedBytes).size();
      reader_.consume(*link_, dropped);
    });
  }
  if (!whyBroken_.empty() || writer_.written() < writer_.taken())
    stopWaitingAt_ = Clock::now() + timing::kLastAcknowledgementTimeout;
  isClosed_ =
      isEnded_ || writer_.acknowledged() >= writer_.taken() || Clock::now() >= stopWaitingAt_;
  if (isClosed_) wake_();
  return isClosed_;
}

void ResumableLink::attach(std::unique_ptr<Link> link) {
  const MutexLock lock(mutex_);
  if (isClosed_) return;
  nextLink_ = std::move(link);
  if (!isLinkInUse_) replaceLink();
}

void ResumableLink::suspend(const std::string& why) {
  const MutexLock lock(mutex_);
  markBroken(why);
}

bool ResumableLink::disconnect(const Status& seen) {
  const MutexLock lock(mutex_);
  if (isLinkInUse_ || nextLink_ || sleepers_ > 0 || isClosing_ || !isAllAcknowledged() ||
      reader_.received() != seen.received || writer_.acknowledged() != seen.acknowledged) {
    return false;
  }
  link_ = std::make_unique<NoLink>();
  reader_.restart(*link_);
  whyBroken_ = "it was closed while it was unused";
  canRead_ = false;
  isDisconnected_ = true;
  return true;
}

// Bytes may have been written that `send` has not reported yet.
bool ResumableLink::isAllAcknowledged() const {
  return writer_.acknowledged() == writer_.taken() && writer_.written() <= writer_.taken() &&
         !writer_.hasBacklog();
}

void ResumableLink::end() {
  const MutexLock lock(mutex_);
  isEnded_ = true;
  wakeUser();
}

void ResumableLink::acknowledge(std::uint64_t position) {
  const MutexLock lock(mutex_);
  noteAcknowledgement(position);
}

ResumableLink::Status ResumableLink::poll() {
  const MutexLock lock(mutex_);
  if (!isLinkInUse_) writeBacklog();
  return {.received = reader_.received(),
          .acknowledged = writer_.acknowledged(),
          .whyBroken = nextLink_ ? "" : whyBroken_,
          .isAllAcknowledged = isAllAcknowledged(),
          .isAwaited = sleepers_ > 0 || isWanted_,
          .isResending = writer_.acknowledged() < resendTo_ && whyBroken_.empty(),
          .isBlocked = writer_.isBlocked(),
          .isClosing = isClosing_,
          .isClosed = isClosed_,
          .mustWakeUser = std::exchange(mustWakeUser_, false)};
}

std::uint64_t ResumableLink::resentBytes() const {
  const MutexLock lock(mutex_);
  return writer_.resentBytes();
}

ReceiveRate ResumableLink::receiveRate() const {
  const MutexLock lock(mutex_);
  return reader_.rate();
}

void ResumableLink::checkPaths() {
  const MutexLock lock(mutex_);
  if (!whyBroken_.empty() || isLinkInUse_ || isClosed_) return;
  try {
    link_->checkPaths();
  } catch (const Error& error) {
    markBroken(error.what());
  }
}

std::vector<std::string> ResumableLink::paths() const {
  const MutexLock lock(mutex_);
  return (nextLink_ ? nextLink_ : link_)->paths();
}

}  // namespace wigwag::detail::resume
