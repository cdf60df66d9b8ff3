#pragma once

// resume/ makes one stream of bytes out of a succession of links that break.
//
// A `ResumableLink` lies over a provider's link. It sends numbered frames with checksums (frame.h),
// and keeps their bytes until the peer has acknowledged them. When the provider's link breaks, or a
// frame arrives damaged, the mesh makes another link. Each side then sends again from the last
// acknowledgement that it has, and the other drops what it had already. The user sees only a pause.
//
// No thread runs here. Besides the user's thread, the mesh's calls in: it attaches links, and
// resends for a user whose calls have ended.

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/mutex.h"
#include "transport/link.h"
#include "transport/resume/frame_reader.h"
#include "transport/resume/frame_writer.h"

namespace wigwag::detail::resume {

// Thread-safe. Its mutex is taken after the multiplexer's and the mesh's.
class ResumableLink final : public transport::Link {
 public:
  // What the mesh needs to know.
  struct Status {
    std::uint64_t received = 0;
    std::uint64_t acknowledged = 0;
    std::string whyBroken;  // empty while the provider's link works
    bool isAllAcknowledged = true;
    bool isAwaited = false;     // the user sleeps on it, or has used it since `disconnect`
    bool isResending = false;   // `poll` must be called again soon, and the peer must read
    bool isBlocked = false;     // the user waits for the peer to read and acknowledge
    bool isClosing = false;     // likewise
    bool isClosed = false;      // nothing more will be sent, or sent again
    bool mustWakeUser = false;  // true once when a user should no longer sleep on what it does
  };

  // `wake` has the mesh's thread call `poll` soon. It must take no lock.
  ResumableLink(std::unique_ptr<Link> first, ResendPool& pool, std::function<void()> wake);

  // For the user.
  std::size_t send(std::span<const transport::Bytes> buffers) override;
  void beginFlush() noexcept override;
  bool isFlushed() noexcept override;
  std::size_t maxFrameBytes() const noexcept override { return maxFrameBytes_; }
  transport::Bytes peek(std::size_t wanted) override;
  void consume(std::size_t bytes) override;
  std::size_t receive(std::span<std::byte> target) override;
  void releaseSource() noexcept override;
  void releaseTarget() noexcept override;
  std::optional<pollfd> armForSleep(bool forRoom) override;
  void disarm() noexcept override;
  void close(Deadline deadline) noexcept override;

  // For the mesh.

  // Goes on over `link`, whether or not the present one has broken. Unless this is closed.
  void attach(std::unique_ptr<Link> link);
  // Stops writing to the present link. What has arrived on it stays readable, since the peer may
  // turn out to have died.
  void suspend(const std::string& why);
  // Drops the present link, if nothing has happened since `seen` and nothing is under way.
  bool disconnect(const Status& seen);
  // No other link will come. The user gets LinkClosed once the present one has ended.
  void end();
  // The peer's acknowledgement has come by another way. Throws LinkClosed if it makes no sense.
  void acknowledge(std::uint64_t position);
  // Writes what is left to resend.
  Status poll();
  std::uint64_t resentBytes() const;
  ReceiveRate receiveRate() const;

  // Suspends the link instead of throwing.
  void checkPaths() override;
  std::vector<std::string> paths() const override;

 private:
  // Every call of the user's starts with this, since it ends the life of the last view.
  void enter() WIGWAG_REQUIRES(mutex_);
  // The same, for one that moves bytes.
  void enterToTransfer() WIGWAG_REQUIRES(mutex_);
  // Makes a call of `link_` that may block, without holding up the mesh's thread.
  template <class Call>
  void callUnlocked(const Call& call) WIGWAG_EXCLUDES(mutex_);
  void replaceLink() noexcept WIGWAG_REQUIRES(mutex_);
  void markBroken(const std::string& why) WIGWAG_REQUIRES(mutex_);
  void wakeUser() WIGWAG_REQUIRES(mutex_);
  void noteAcknowledgement(std::uint64_t position) WIGWAG_REQUIRES(mutex_);

  void write(const transport::GatherCursor& offered) WIGWAG_REQUIRES(mutex_);
  void writeBacklog() WIGWAG_REQUIRES(mutex_);
  // Runs a step of the reader's, if there is anything left to read. An error breaks the link.
  template <class Step>
  void tryToRead(const Step& step) WIGWAG_REQUIRES(mutex_);
  // Takes in frames until one has bytes for the user.
  void readFrames() WIGWAG_REQUIRES(mutex_);
  bool isAllAcknowledged() const WIGWAG_REQUIRES(mutex_);
  bool cannotSend() const WIGWAG_REQUIRES(mutex_);
  bool cannotReceive() const WIGWAG_REQUIRES(mutex_);
  [[noreturn]] void throwClosed() const WIGWAG_REQUIRES(mutex_);
  // Whether there is nothing more to wait for.
  bool advanceClosing() WIGWAG_EXCLUDES(mutex_);

  const std::function<void()> wake_;
  std::atomic<std::size_t> maxFrameBytes_{0};

  mutable Mutex mutex_;
  FrameWriter writer_ WIGWAG_GUARDED_BY(mutex_);
  FrameReader reader_ WIGWAG_GUARDED_BY(mutex_);
  std::unique_ptr<Link> link_ WIGWAG_GUARDED_BY(mutex_);
  // Takes the place of `link_` once that is not in use.
  std::unique_ptr<Link> nextLink_ WIGWAG_GUARDED_BY(mutex_);
  // The user has a view into `link_`, or is in a call of it that may block.
  bool isLinkInUse_ WIGWAG_GUARDED_BY(mutex_) = false;
  std::string whyBroken_ WIGWAG_GUARDED_BY(mutex_);  // unless it is empty, nothing is written
  bool canRead_ WIGWAG_GUARDED_BY(mutex_) = true;
  bool isDisconnected_ WIGWAG_GUARDED_BY(mutex_) = false;  // and not used since
  bool isWanted_ WIGWAG_GUARDED_BY(mutex_) = false;        // used since
  bool isEnded_ WIGWAG_GUARDED_BY(mutex_) = false;

  // What had been taken when the link was last replaced. The peer may have dropped any of it.
  std::uint64_t resendTo_ WIGWAG_GUARDED_BY(mutex_) = 0;
  std::uint64_t flushTo_ WIGWAG_GUARDED_BY(mutex_) = 0;
  bool isLinkFlushing_ WIGWAG_GUARDED_BY(mutex_) = false;

  int sleepers_ WIGWAG_GUARDED_BY(mutex_) = 0;
  int sleepersOnLink_ WIGWAG_GUARDED_BY(mutex_) = 0;
  bool mustWakeUser_ WIGWAG_GUARDED_BY(mutex_) = false;

  bool isClosing_ WIGWAG_GUARDED_BY(mutex_) = false;
  bool isClosed_ WIGWAG_GUARDED_BY(mutex_) = false;
  Deadline stopWaitingAt_ WIGWAG_GUARDED_BY(mutex_);
  std::optional<Clock::time_point> closingSince_;  // only the user's thread uses it
};

}  // namespace wigwag::detail::resume
