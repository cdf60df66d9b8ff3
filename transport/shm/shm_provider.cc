#include "transport/shm/shm_provider.h"

#include <fmt/core.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <map>
#include <utility>
#include <vector>

#include "core/mutex.h"
#include "core/os/shared_memory.h"

namespace wigwag::detail::shm {
namespace {

// Progress is published this many times in a lap of the ring, so that the reader can work while the
// writer goes on.
constexpr std::size_t kPublishesPerLap = 8;
// A group's new peers take at most what is left of the memory limit over this.
constexpr std::size_t kBudgetDivisor = 4;
// Two cache lines, since processors fetch them in pairs.
constexpr std::size_t kApart = 128;

// The counts only grow. The flags are rarely written, so both sides keep them in cache.
//
// A sleeper raises its flag and then looks at the other side's count; the other side stores its
// count and then looks at the flag. All four are sequentially consistent, so at least one of the
// two sees the other, and no wake-up is lost.
struct Ring {
  alignas(kApart) std::atomic<std::uint64_t> written;
  std::atomic<std::uint64_t> capacity;  // how much of `bytes` is used. Set before the first write.
  alignas(kApart) std::atomic<std::uint64_t> taken;
  alignas(kApart) std::atomic<bool> readerSleeps;
  std::atomic<bool> writerSleeps;
  std::atomic<bool> writerClosed;
  alignas(kApart) std::array<std::byte, kShmRingBytes> bytes;
};

constexpr std::size_t kRingHeaderBytes = sizeof(Ring) - kShmRingBytes;

std::size_t pageBytes() { return static_cast<std::size_t>(sysconf(_SC_PAGESIZE)); }

// A link's file has this much room for each ring. Only the pages that a ring uses take memory.
std::size_t fullRingBytes() { return (sizeof(Ring) + pageBytes() - 1) / pageBytes() * pageBytes(); }

// Reserves the first `usedBytes` of a ring.
Ring& ringOf(const os::FileDescriptor& file, const os::SharedMemory& memory, bool second,
             std::size_t usedBytes) {
  if (memory.size() != 2 * fullRingBytes()) throw Error("a shared-memory link has the wrong size");
  const std::size_t offset = second ? fullRingBytes() : 0;
  os::SharedMemory::reserve(file, offset, usedBytes);
  return *reinterpret_cast<Ring*>(memory.data() + offset);
}

// A rank's memory for its rings to the peers that were new in one group.
struct Reservation {
  std::size_t ringBytes = 0;  // of each, in whole pages
  MemoryBudget::Grant grant;
};

class ShmLink final : public transport::Link {
 public:
  // The outgoing ring takes `ringBytes`. The peer chooses the size of the other.
  ShmLink(const os::FileDescriptor& file, bool hasDialled, std::size_t ringBytes,
          connect::FramedSocket& connection)
      : memory_(file),
        out_(ringOf(file, memory_, hasDialled, ringBytes)),
        in_(ringOf(file, memory_, !hasDialled, kRingHeaderBytes)),
        socket_(connection.release()->release()),
        outCapacity_(std::min(ringBytes - kRingHeaderBytes, kShmRingBytes)) {
    out_.capacity.store(outCapacity_);
  }

  std::size_t send(std::span<const transport::Bytes> buffers) override {
    if (hasEnded()) throwClosed();
    const std::uint64_t start = written_;
    const std::size_t publishBytes = outCapacity_ / kPublishesPerLap;
    std::uint64_t published = start;
    for (transport::Bytes buffer : buffers) {
      while (!buffer.empty()) {
        std::size_t bytes = std::min({buffer.size(), publishBytes, outCapacity_ - writeOffset_});
        bytes = std::min(bytes, room(bytes));
        if (bytes == 0) break;
        std::memcpy(&out_.bytes[writeOffset_], buffer.data(), bytes);
        buffer = buffer.subspan(bytes);
        written_ += bytes;
        if ((writeOffset_ += bytes) == outCapacity_) writeOffset_ = 0;
        if (written_ - published >= publishBytes) published = publish();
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
    if ((readOffset_ += bytes) == inCapacity_) readOffset_ = 0;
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
    if (outCapacity_ - (written_ - seenTaken_) < wanted) seenTaken_ = out_.taken.load();
    return outCapacity_ - (written_ - seenTaken_);
  }

  transport::Bytes arrived(std::size_t wanted) {
    if (seenWritten_ == taken_ ||
        seenWritten_ - taken_ < std::min(wanted, inCapacity_ / kPublishesPerLap)) {
      seenWritten_ = in_.written.load();  // pairs with the store in publish
      if (inCapacity_ == 0) inCapacity_ = std::min<std::size_t>(in_.capacity.load(), kShmRingBytes);
    }
    return {&in_.bytes[readOffset_],
            std::min<std::size_t>({seenWritten_ - taken_, inCapacity_ - readOffset_,
                                   2 * inCapacity_ / kPublishesPerLap})};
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
  const std::size_t outCapacity_;
  std::size_t inCapacity_ = 0;  // 0 until the peer has set it
  std::size_t writeOffset_ = 0;
  std::size_t readOffset_ = 0;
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
  // `reservation` is null for a peer that is in no group with this rank.
  ShmConnector(transport::ConnectorHooks hooks, std::shared_ptr<const Reservation> reservation)
      : hooks_(std::move(hooks)),
        ringBytes_(reservation ? reservation->ringBytes : fullRingBytes()),
        reservation_(std::move(reservation)) {}

  void start() override { hooks_.openSocket(/*needsTcp=*/false); }

  void accept(std::uint64_t /*index*/, connect::FramedSocket& connection) override {
    const os::FileDescriptor file = os::SharedMemory::createSparseFile(2 * fullRingBytes());
    connection.sendFile(connect::FrameType::kAccepted, file);
    hooks_.onLink(std::make_unique<ShmLink>(file, /*hasDialled=*/false, ringBytes_, connection));
  }

  void onDialled(connect::Dial::Result& result) override {
    hooks_.onLink(std::make_unique<ShmLink>(result.file, /*hasDialled=*/true, ringBytes_,
                                            *result.connection));
  }

  void stop() noexcept override { reservation_.reset(); }

 private:
  const transport::ConnectorHooks hooks_;
  const std::size_t ringBytes_;
  std::shared_ptr<const Reservation> reservation_;  // a link outlasts the groups that have used it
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

  transport::GroupOffer prepareGroup(const connect::Endpoint& self, Endpoints members,
                                     MemoryBudget& budget) override {
    transport::GroupOffer offer;
    // Another transport that is forced takes the peers of this host too.
    if (wanted_ != Transport::kAuto && wanted_ != Transport::kShm) return offer;
    const auto hold = [&held = offer.reservations](std::shared_ptr<const void> reservation) {
      if (std::ranges::find(held, reservation) == held.end())
        held.push_back(std::move(reservation));
    };
    const MutexLock lock(mutex_);
    std::vector<std::uint64_t> newPeers;
    for (const connect::Endpoint& member : members) {
      if (member.id == self.id || !canReach(self, member)) continue;
      const std::shared_ptr<const Reservation> known = reservationOf(member.id);
      known ? hold(known) : newPeers.push_back(member.id);
    }
    if (newPeers.empty()) return offer;

    const std::size_t rings = newPeers.size();
    const auto added = std::make_shared<Reservation>();
    added->grant = budget.grant(rings * fullRingBytes(), rings * pageBytes(), kBudgetDivisor);
    added->ringBytes = added->grant.bytes() / rings / pageBytes() * pageBytes();
    added->grant.shrinkTo(rings * added->ringBytes);
    std::erase_if(reservations_, [](const auto& entry) { return entry.second.expired(); });
    for (const std::uint64_t peer : newPeers) reservations_[peer] = added;
    hold(added);
    return offer;
  }

  std::unique_ptr<transport::Connector> makeConnector(transport::ConnectorHooks hooks) override {
    const MutexLock lock(mutex_);
    std::shared_ptr<const Reservation> reservation = reservationOf(hooks.peer.id);
    return std::make_unique<ShmConnector>(std::move(hooks), std::move(reservation));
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
  std::shared_ptr<const Reservation> reservationOf(std::uint64_t peer) const
      WIGWAG_REQUIRES(mutex_) {
    const auto found = reservations_.find(peer);
    return found == reservations_.end() ? nullptr : found->second.lock();
  }

  const Transport wanted_;
  Mutex mutex_;  // taken under the mesh's, never around it
  // By the peer's id. Its groups and its connector own them.
  std::map<std::uint64_t, std::weak_ptr<const Reservation>> reservations_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace

std::unique_ptr<transport::Provider> makeProvider(const Options& options) {
  return std::make_unique<ShmProvider>(options.transport);
}

}  // namespace wigwag::detail::shm
