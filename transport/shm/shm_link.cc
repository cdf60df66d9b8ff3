#include "transport/shm/shm_link.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <utility>

#include "core/shared_memory.h"

namespace wigwag::detail {
namespace {

constexpr std::size_t kRingBytes = std::size_t{256} << 10;
// Progress is published this often, so that the reader works on one piece while the next is
// written.
constexpr std::size_t kPieceBytes = std::size_t{32} << 10;
// Two cache lines, since processors fetch them in pairs.
constexpr std::size_t kApart = 128;

// The counts only grow. The flags are rarely written, so both sides keep them in cache.
//
// A sleeper raises its flag and then looks at the other side's count; the other side stores its
// count and then looks at the flag. All four are sequentially consistent, so at least one of the
// two sees the other, and no wake-up is lost.
struct Ring {
  alignas(kApart) std::atomic<std::uint64_t> written;
  alignas(kApart) std::atomic<std::uint64_t> taken;
  alignas(kApart) std::atomic<bool> readerSleeps;
  std::atomic<bool> writerSleeps;
  std::atomic<bool> writerClosed;
  alignas(kApart) std::array<std::byte, kRingBytes> bytes;
};

using Rings = std::array<Ring, 2>;

Ring& ringOf(const SharedMemory& memory, bool second) {
  if (memory.size() != sizeof(Rings)) throw Error("a shared-memory link has the wrong size");
  return (*reinterpret_cast<Rings*>(memory.data()))[second ? 1 : 0];
}

class ShmLink final : public Link {
 public:
  ShmLink(const FileDescriptor& file, ShmSide side, FileDescriptor socket)
      : memory_(file),
        out_(ringOf(memory_, side == ShmSide::kTaker)),
        in_(ringOf(memory_, side == ShmSide::kMaker)),
        socket_(std::move(socket)) {}

  std::size_t send(std::span<const Bytes> pieces) override {
    if (hasEnded()) throwClosed();
    const std::uint64_t start = written_;
    std::uint64_t published = start;
    for (Bytes piece : pieces) {
      while (!piece.empty()) {
        const std::size_t offset = written_ % kRingBytes;
        std::size_t bytes = std::min({piece.size(), kPieceBytes, kRingBytes - offset});
        bytes = std::min(bytes, room(bytes));
        if (bytes == 0) break;
        std::memcpy(&out_.bytes[offset], piece.data(), bytes);
        piece = piece.subspan(bytes);
        written_ += bytes;
        if (written_ - published >= kPieceBytes) published = publish();
      }
      if (!piece.empty()) break;
    }
    if (written_ != published) publish();
    return written_ - start;
  }

  Bytes peek(std::size_t wanted) override {
    const Bytes view = arrived(wanted);
    if (!view.empty() || !hasEnded()) return view;
    // The last bytes may have come between the two looks.
    if (const Bytes last = arrived(wanted); !last.empty()) return last;
    throwClosed();
  }

  void consume(std::size_t bytes) override {
    taken_ += bytes;
    in_.taken.store(taken_);
    wakeIf(in_.writerSleeps);
  }

  std::size_t receive(std::span<std::byte> target) override {
    if (target.empty()) return 0;
    std::size_t moved = 0;
    for (Bytes view = peek(target.size()); !view.empty(); view = arrived(target.size() - moved)) {
      const std::size_t bytes = std::min(view.size(), target.size() - moved);
      std::memcpy(&target[moved], view.data(), bytes);
      consume(bytes);
      moved += bytes;
      if (moved == target.size()) break;
    }
    return moved;
  }

  std::optional<pollfd> armForSleep(bool forRoom) override {
    ++sleepers_;
    in_.readerSleeps.store(true);
    if (forRoom) out_.writerSleeps.store(true);
    if (hasEnded() || !arrived(1).empty() || (forRoom && room(1) > 0)) return std::nullopt;
    mayHaveRung_ = true;
    return pollfd{socket_.get(), POLLIN, 0};
  }

  void disarm() noexcept override {
    // The socket stays readable until the last sleeper has seen it so.
    if (--sleepers_ > 0) return;
    in_.readerSleeps.store(false, std::memory_order_relaxed);
    out_.writerSleeps.store(false, std::memory_order_relaxed);
    if (!std::exchange(mayHaveRung_, false)) return;
    std::array<char, 256> rings{};
    const ssize_t got = recv(socket_.get(), rings.data(), rings.size(), MSG_DONTWAIT);
    if (got == 0 || (got < 0 && errno == ECONNRESET)) ended_ = true;
  }

  // What was sent lies in memory that the other side has mapped, so there is nothing to wait for.
  void close(Deadline /*deadline*/) noexcept override {
    ended_ = true;
    out_.writerClosed.store(true);
    shutdown(socket_.get(), SHUT_RDWR);
  }

 private:
  [[noreturn]] static void throwClosed() { throw LinkClosed("the shared-memory link has ended"); }

  bool hasEnded() const { return ended_ || in_.writerClosed.load(); }

  // Both of these look at the other side's cache line only if the last look showed too little.
  std::size_t room(std::size_t wanted) {
    if (kRingBytes - (written_ - seenTaken_) < wanted) seenTaken_ = out_.taken.load();
    return kRingBytes - (written_ - seenTaken_);
  }

  Bytes arrived(std::size_t wanted) {
    if (seenWritten_ - taken_ < std::clamp<std::size_t>(wanted, 1, kPieceBytes)) {
      seenWritten_ = in_.written.load();  // pairs with the store in publish
    }
    const std::size_t offset = taken_ % kRingBytes;
    return {&in_.bytes[offset],
            std::min<std::size_t>({seenWritten_ - taken_, kRingBytes - offset, 2 * kPieceBytes})};
  }

  std::uint64_t publish() {
    out_.written.store(written_);
    wakeIf(out_.readerSleeps);
    return written_;
  }

  // A socket that is too full to take the byte is readable already.
  void wakeIf(std::atomic<bool>& sleeps) {
    if (sleeps.load() && sleeps.exchange(false)) {
      ::send(socket_.get(), "!", 1, MSG_DONTWAIT | MSG_NOSIGNAL);
    }
  }

  SharedMemory memory_;
  Ring& out_;
  Ring& in_;
  FileDescriptor socket_;
  std::uint64_t written_ = 0;
  std::uint64_t seenTaken_ = 0;
  std::uint64_t taken_ = 0;
  std::uint64_t seenWritten_ = 0;
  int sleepers_ = 0;
  bool mayHaveRung_ = false;
  bool ended_ = false;
};

}  // namespace

FileDescriptor createShmLinkFile() { return SharedMemory::createFile(sizeof(Rings)); }

std::unique_ptr<Link> makeShmLink(const FileDescriptor& file, ShmSide side, FileDescriptor socket) {
  return std::make_unique<ShmLink>(file, side, std::move(socket));
}

}  // namespace wigwag::detail
