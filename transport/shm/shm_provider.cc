#include "transport/shm/shm_provider.h"

#include <fmt/core.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <utility>

#include "core/os/shared_memory.h"

namespace wigwag::detail::shm {
namespace {

// Progress is published this often, so that the reader can work while the writer goes on.
constexpr std::size_t kPublishBytes = std::size_t{32} << 10;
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
  alignas(kApart) std::array<std::byte, kShmRingBytes> bytes;
};

using Rings = std::array<Ring, 2>;

Ring& ringOf(const os::SharedMemory& memory, bool second) {
  if (memory.size() != sizeof(Rings)) throw Error("a shared-memory link has the wrong size");
  return (*reinterpret_cast<Rings*>(memory.data()))[second ? 1 : 0];
}

class ShmLink final : public transport::Link {
 public:
  ShmLink(const os::FileDescriptor& file, bool hasDialled, connect::FramedSocket& connection)
      : memory_(file),
        out_(ringOf(memory_, hasDialled)),
        in_(ringOf(memory_, !hasDialled)),
        socket_(connection.release()->release()) {}

  std::size_t send(std::span<const transport::Bytes> buffers) override {
    if (hasEnded()) throwClosed();
    const std::uint64_t start = written_;
    std::uint64_t published = start;
    for (transport::Bytes buffer : buffers) {
      while (!buffer.empty()) {
        const std::size_t offset = written_ % kShmRingBytes;
        std::size_t bytes = std::min({buffer.size(), kPublishBytes, kShmRingBytes - offset});
        bytes = std::min(bytes, room(bytes));
        if (bytes == 0) break;
        std::memcpy(&out_.bytes[offset], buffer.data(), bytes);
        buffer = buffer.subspan(bytes);
        written_ += bytes;
        if (written_ - published >= kPublishBytes) published = publish();
      }
      if (!buffer.empty()) break;
    }
    if (written_ != published) publish();
    return written_ - start;
  }

  bool canBreak() const noexcept override { return false; }
  void notePeerDied() noexcept override { ended_ = true; }

  transport::Bytes peek(std::size_t wanted) override {
    const transport::Bytes view = arrived(wanted);
    if (!view.empty() || !hasEnded()) return view;
    // The last bytes may have come between the two looks.
    if (const transport::Bytes last = arrived(wanted); !last.empty()) return last;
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
    for (transport::Bytes view = peek(target.size()); !view.empty();
         view = arrived(target.size() - moved)) {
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
    mayBeSignalled_ = true;
    return pollfd{socket_.get(), POLLIN, 0};
  }

  void disarm() noexcept override {
    // The socket stays readable until the last sleeper has seen it so.
    if (--sleepers_ > 0) return;
    in_.readerSleeps.store(false, std::memory_order_relaxed);
    out_.writerSleeps.store(false, std::memory_order_relaxed);
    if (!std::exchange(mayBeSignalled_, false)) return;
    std::array<char, 256> signals{};
    const ssize_t got = recv(socket_.get(), signals.data(), signals.size(), MSG_DONTWAIT);
    if (got == 0 || (got < 0 && errno == ECONNRESET)) ended_ = true;
  }

  // What was sent lies in memory that the other side has mapped, so there is nothing to wait for.
  void close(Deadline /*deadline*/) noexcept override {
    ended_ = true;
    out_.writerClosed.store(true);
    shutdown(socket_.get(), SHUT_RDWR);
  }

 private:
  [[noreturn]] static void throwClosed() {
    throw transport::LinkClosed("the shared-memory link has ended");
  }

  bool hasEnded() const { return ended_ || in_.writerClosed.load(); }

  // Both of these look at the other side's cache line only if the last look showed too little.
  std::size_t room(std::size_t wanted) {
    if (kShmRingBytes - (written_ - seenTaken_) < wanted) seenTaken_ = out_.taken.load();
    return kShmRingBytes - (written_ - seenTaken_);
  }

  transport::Bytes arrived(std::size_t wanted) {
    if (seenWritten_ - taken_ < std::clamp<std::size_t>(wanted, 1, kPublishBytes)) {
      seenWritten_ = in_.written.load();  // pairs with the store in publish
    }
    const std::size_t offset = taken_ % kShmRingBytes;
    return {&in_.bytes[offset], std::min<std::size_t>({seenWritten_ - taken_,
                                                       kShmRingBytes - offset, 2 * kPublishBytes})};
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

  os::SharedMemory memory_;
  Ring& out_;
  Ring& in_;
  os::FileDescriptor socket_;
  std::uint64_t written_ = 0;
  std::uint64_t seenTaken_ = 0;
  std::uint64_t taken_ = 0;
  std::uint64_t seenWritten_ = 0;
  int sleepers_ = 0;
  bool mayBeSignalled_ = false;
  bool ended_ = false;
};

// The side that accepts the socket makes the memory, and passes its descriptor with the answer.
class ShmConnector final : public transport::Connector {
 public:
  explicit ShmConnector(transport::ConnectorHooks hooks) : hooks_(std::move(hooks)) {}

  void start() override { hooks_.openSocket(/*needsTcp=*/false); }

  void accept(std::uint64_t /*index*/, connect::FramedSocket& connection) override {
    const os::FileDescriptor file = os::SharedMemory::createFile(sizeof(Rings));
    connection.sendFile(connect::FrameType::kAccepted, file);
    hooks_.onLink(std::make_unique<ShmLink>(file, /*hasDialled=*/false, connection));
  }

  void onDialled(connect::Dial::Result& result) override {
    hooks_.onLink(std::make_unique<ShmLink>(result.file, /*hasDialled=*/true, *result.connection));
  }

 private:
  const transport::ConnectorHooks hooks_;
};

class ShmProvider final : public transport::Provider {
 public:
  explicit ShmProvider(Transport wanted) : wanted_(wanted) {}

  std::string_view name() const override { return "shm"; }

  bool canReach(const connect::Endpoint& self, const connect::Endpoint& peer) const override {
    return wanted_ != Transport::kTcp && self.hostKey == peer.hostKey;
  }

  void checkMembers(const connect::Endpoint& self, Endpoints members) const override {
    for (std::size_t rank = 0; wanted_ == Transport::kShm && rank < members.size(); ++rank) {
      if (canReach(self, members[rank])) continue;
      throw SetupError(
          fmt::format(
              "WIGWAG_TRANSPORT is shm, but rank {} ({}, pid {}) shares no memory with this "
              "rank: its host, network namespace, user or WIGWAG_HOST_ID differs.",
              rank, members[rank].hostName, members[rank].pid),
          {static_cast<int>(rank)});
    }
  }

  std::unique_ptr<transport::Connector> makeConnector(transport::ConnectorHooks hooks) override {
    return std::make_unique<ShmConnector>(std::move(hooks));
  }

  transport::LinkEstimate estimate(const connect::Endpoint&, Endpoints) const override {
    return {kSharedMemoryCost};
  }

  transport::HostReport describeHost() const override try {
    const os::SharedMemory trial(os::SharedMemory::createFile(std::size_t{1} << 20));
    return {"Shared memory", {"works, with no use of /dev/shm"}};
  } catch (const Error& error) {
    return {"Shared memory", {error.what()}};
  }

 private:
  const Transport wanted_;
};

}  // namespace

std::unique_ptr<transport::Provider> makeProvider(const Options& options) {
  return std::make_unique<ShmProvider>(options.transport);
}

}  // namespace wigwag::detail::shm
