#pragma once

#include <poll.h>
#include <wigwag/error.h>

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/clock.h"

namespace wigwag::detail::transport {

using Bytes = std::span<const std::byte>;

// The link has ended. Receiving throws it only after every byte that arrived has been handed out.
class LinkClosed : public Error {
 public:
  using Error::Error;
};

// Ordered bytes to and from one peer. It knows no messages. Only `close` ever blocks, and one
// thread at a time uses it.
class Link {
 public:
  virtual ~Link() = default;

  // Takes as much from the front of `buffers` as there is room for, and returns the bytes taken.
  // They need no further call to reach the peer. Some of the rest may be on their way too: the next
  // calls must offer the same bytes, though from any memory and cut in any way.
  virtual std::size_t send(std::span<const Bytes> buffers) = 0;

  // Bytes that `send` has taken may still lie where the end of this process would destroy them. A
  // flush covers those taken so far, and replaces any earlier one. It is complete once they have
  // gone to the peer, which may need the peer to receive. No event tells of that. If a provider's
  // link breaks first it never is. The link that a Peer gives counts as flushed once that is lost.
  virtual void beginFlush() noexcept {}
  virtual bool isFlushed() noexcept { return true; }

  // The peer's process has ended. For a link that would otherwise see that only when it sleeps.
  virtual void notePeerDied() noexcept {}

  // The most that one stream should send in one frame, while others wait for their turn.
  virtual std::size_t maxFrameBytes() const noexcept { return std::size_t{1} << 20; }

  // Bytes that have arrived, where they lie, so that they can be reduced with no copy. Empty if
  // there are none. The view holds until the next call; it may be shorter or longer than `wanted`,
  // which only keeps a socket from reading far ahead into bytes that `receive` could place better.
  virtual Bytes peek(std::size_t wanted) = 0;

  // Drops `bytes` from the front of what `peek` showed.
  virtual void consume(std::size_t bytes) = 0;

  // Moves bytes that have arrived into `target`, and returns how many.
  virtual std::size_t receive(std::span<std::byte> target) = 0;

  // A link that does not copy may go on using large memory that `send` or `receive` was shown and
  // has not yet reported. The caller shows that memory again in its next call, or takes it back
  // with one of these. Then the bytes of the source must be offered from some other place, and
  // those that were on their way to the target read as zeros. They may wait for a device, but never
  // for the peer's process.
  virtual void releaseSource() noexcept {}
  virtual void releaseTarget() noexcept {}

  // The shortest buffer that such a link moves with no copy. Its device must check what arrives.
  virtual std::optional<std::size_t> leastZeroCopyBytes() const noexcept { return std::nullopt; }

  // What to poll in order to sleep until bytes arrive or, if `forRoom`, until `send` can take more.
  // Nothing if that is so already. Any call may follow, also before the sleeper has woken.
  // If the mesh has a part in ending the sleep, it calls MeshObserver::onConnected. The descriptor
  // may then be -1.
  virtual std::optional<pollfd> armForSleep(bool forRoom) = 0;

  // Follows every armForSleep, once the sleep is over.
  virtual void disarm() noexcept = 0;

  // Makes sure, until `deadline`, that what was sent outlives this process. Arrivals are dropped.
  virtual void close(Deadline deadline) noexcept = 0;

  // Whether it can end while both ranks live. The mesh then puts a resume::ResumableLink over it,
  // and replaces it when it does. The two calls below are for such links.
  virtual bool canBreak() const noexcept { return true; }
  // Called with every heartbeat. Throws LinkClosed if a path has ended, or passes nothing any more.
  virtual void checkPaths() {}
  // The interfaces or ports that it uses, in words for people. The same path has the same words.
  virtual std::vector<std::string> paths() const { return {}; }

  // "`what` on one path or another"
  LinkClosed closedBy(std::string what) const {
    for (const char* before = " on "; const std::string& path : paths())
      what.append(std::exchange(before, " or ")).append(path);
    return LinkClosed(what);
  }
};

}  // namespace wigwag::detail::transport
