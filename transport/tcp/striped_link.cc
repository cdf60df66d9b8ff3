#include "transport/tcp/striped_link.h"

#include <sys/epoll.h>

#include <algorithm>
#include <bit>
#include <utility>

#include "core/crypto/checksum.h"
#include "core/data_path.h"
#include "transport/connect/tcp_socket.h"

namespace wigwag::detail::tcp {
namespace {

constexpr std::size_t kBulkBytes = std::size_t{64} << 10;
// Longer ones load connections that are paced, as by BBR, too unevenly to fill their link.
constexpr std::size_t kFrameBytes = std::size_t{64} << 10;
// A stripe has room only when it is about to run dry, and then for a whole frame. So a short
// message never waits behind megabytes.
constexpr std::size_t kMostUnsent = 4 * kFrameBytes;
constexpr unsigned kFramesBetweenUpdates = 32;
// With one stripe, frames end only so that further stripes can come into use.
constexpr std::size_t kLoneFrameBytes = std::size_t{1} << 20;
// So that the short messages between large ones, such as credits, do not narrow the link.
constexpr unsigned kWideFramesAfterBulk = 8;

constexpr bool has(unsigned set, unsigned index) { return (set >> index & 1U) != 0; }

bool isSameRoute(const TcpLink& one, const TcpLink& other) {
  return one.path().local == other.path().local &&
         one.path().remote.host() == other.path().remote.host();
}

unsigned bitOf(std::uint64_t index) {
  if (index >= StripedLink::kMaxStripes) throw Error("it speaks another protocol");
  return 1U << index;
}

}  // namespace

StripedLink::StripedLink(std::unique_ptr<TcpLink> first, std::function<void()> onBulk)
    : onBulk_(std::move(onBulk)) {
  connect::limitUnsent(first->socket(), kMostUnsent);
  stripes_[0].link = std::move(first);
}

void StripedLink::attach(std::uint64_t index, std::unique_ptr<TcpLink> link) {
  if ((attached_ & bitOf(index)) != 0) throw Error("it has this stripe already");
  if (!epoll_) {
    epoll_ = os::FileDescriptor::open("cannot open an epoll descriptor",
                                      [] { return epoll_create1(EPOLL_CLOEXEC); });
  }
  connect::limitUnsent(link->socket(), kMostUnsent);
  stripes_[index].route = index;
  for (unsigned other = 0; other < kMaxStripes; ++other) {
    if (has(attached_, other) && isSameRoute(*link, *stripes_[other].link))
      stripes_[index].route = stripes_[other].route;
  }
  stripes_[index].link = std::move(link);
  // Pairs with the loads on the user's thread, which touches no stripe that is not in this set.
  attached_ |= bitOf(index);
}

void StripedLink::enable(std::uint64_t index) { enabled_ |= bitOf(index); }

void StripedLink::checkPaths() {
  for (unsigned index = 0; index < kMaxStripes; ++index) {
    if (has(attached_, index)) stripes_[index].link->checkPaths();
  }
}

std::vector<std::string> StripedLink::paths() const {
  std::vector<std::string> paths;
  for (unsigned index = 0; index < kMaxStripes; ++index) {
    if (has(attached_, index) && stripes_[index].route == index)
      paths.push_back(stripes_[index].link->path().describe());
  }
  return paths;
}

std::size_t StripedLink::send(std::span<const transport::Bytes> buffers) {
  transport::GatherCursor rest(buffers);
  const std::size_t offered = rest.size();
  if (offered >= kBulkBytes && onBulk_) std::exchange(onBulk_, nullptr)();
  while (rest.size() > 0 && (out_.left > 0 || beginSending(rest.size()))) {
    batch_.assign(1, unsentHeader_);
    const std::size_t bytes =
        rest.visitFront(out_.left, [this](transport::Bytes span) { batch_.push_back(span); });
    const std::size_t sent = stripes_[out_.stripe].link->send(batch_);
    const std::size_t ofHeader = std::min(sent, unsentHeader_.size());
    unsentHeader_ = unsentHeader_.subspan(ofHeader);
    rest.skip(sent - ofHeader);
    out_.left -= sent - ofHeader;
    if (sent - ofHeader < bytes) break;
  }
  return offered - rest.size();
}

void StripedLink::beginFlush() noexcept {
  for (unsigned index = 0; index < kMaxStripes; ++index) {
    if (has(attached_, index)) stripes_[index].link->beginFlush();
  }
}

bool StripedLink::isFlushed() noexcept {
  for (unsigned index = 0; index < kMaxStripes; ++index) {
    if (has(attached_, index) && !stripes_[index].link->isFlushed()) return false;
  }
  return true;
}

// A network may take milliseconds over a frame. One slice of a chunk fits, with its header.
std::size_t StripedLink::maxFrameBytes() const noexcept { return kSliceBytes + 1024; }

bool StripedLink::beginSending(std::size_t offered) {
  const std::optional<unsigned> stripe = stripeWithRoom();
  if (!stripe) return false;
  if (offered >= kBulkBytes) {
    wideFramesLeft_ = kWideFramesAfterBulk;
  } else if (wideFramesLeft_ > 0) {
    --wideFramesLeft_;
  }
  const Set next = wideFramesLeft_ > 0 ? attached_ & enabled_ : 1;
  if (next != 1 && out_.nextNumber % kFramesBetweenUpdates == 0) updateWeights();
  const std::size_t limit =
      next == 1
          ? kLoneFrameBytes
          : static_cast<std::size_t>(balancer_.weightOf(stripes_[*stripe].route) * kFrameBytes);
  const std::size_t bytes = offered / ((offered + limit - 1) / limit);  // equal, with no sliver
  outHeader_ = {out_.nextNumber, static_cast<std::uint32_t>(bytes), next};
  outHeader_.checksum = crypto::checksumOfHeader(outHeader_);
  unsentHeader_ = std::as_bytes(std::span(&outHeader_, 1));
  out_ = {out_.nextNumber + 1, next, *stripe, bytes};
  return true;
}

// They take turns. One that has failed counts too, so that sending on it tells why.
std::optional<unsigned> StripedLink::stripeWithRoom() const {
  if (out_.next == 1) return 0;
  std::array<pollfd, kMaxStripes> polled{};
  for (unsigned index = 0; index < kMaxStripes; ++index) {
    polled[index] = {has(out_.next, index) ? stripes_[index].link->socket().get() : -1, POLLOUT, 0};
  }
  poll(polled.data(), static_cast<nfds_t>(std::bit_width(out_.next)), 0);
  for (unsigned step = 1; step <= kMaxStripes; ++step) {
    const unsigned index = (out_.stripe + step) % kMaxStripes;
    if (polled[index].revents != 0) return index;
  }
  return std::nullopt;
}

void StripedLink::updateWeights() {
  std::array<connect::TcpStats, kMaxStripes> totals{};
  std::array<std::size_t, kMaxStripes> routes{};
  for (unsigned index = 0; index < kMaxStripes; ++index) {
    if (!has(attached_, index)) continue;
    totals[index] = connect::statsOf(stripes_[index].link->socket());
    routes[index] = stripes_[index].route;
  }
  balancer_.update(totals, routes);
}

void StripedLink::Stripe::readHeader() {
  if (!awaitsHeader()) return;
  try {
    while (awaitsHeader()) {
      const auto rest = std::as_writable_bytes(std::span(&header, 1)).subspan(headerBytes);
      const std::size_t got = link->receive(rest);
      if (got == 0) return;
      headerBytes += got;
    }
  } catch (const transport::LinkClosed& error) {
    whyEnded = error.what();  // the others may hold frames yet
    return;
  }
  if (header.checksum != crypto::checksumOfHeader(header))
    throw link->closedBy("a frame failed its checksum");
}

bool StripedLink::beginReceiving() {
  const char* whyEnded = "it speaks another protocol";
  for (unsigned step = 1; step <= kMaxStripes; ++step) {
    const unsigned index = (in_.stripe + step) % kMaxStripes;
    if (!has(in_.next, index)) continue;
    Stripe& stripe = stripes_[index];
    stripe.readHeader();
    if (!stripe.whyEnded.empty()) whyEnded = stripe.whyEnded.c_str();
    if (!stripe.holds(in_.nextNumber)) continue;
    const Header header = stripe.header;
    if (header.bytes == 0 || header.next == 0 || (header.next & ~attached_) != 0) {
      throw transport::LinkClosed("it speaks another protocol");
    }
    stripe.headerBytes = 0;
    in_ = {header.number + 1, header.next, index, header.bytes};
    return true;
  }
  if (awaited() == 0) throw transport::LinkClosed(whyEnded);
  return false;
}

StripedLink::Set StripedLink::awaited() const {
  if (in_.left > 0) return 1U << in_.stripe;
  Set open = 0;
  for (unsigned index = 0; index < kMaxStripes; ++index) {
    if (!has(in_.next, index)) continue;
    const Stripe& stripe = stripes_[index];
    if (stripe.holds(in_.nextNumber)) return 0;
    if (stripe.awaitsHeader()) open |= 1U << index;
  }
  return open;
}

transport::Bytes StripedLink::peek(std::size_t wanted) {
  if (in_.left == 0 && !beginReceiving()) return {};
  const transport::Bytes shown = stripes_[in_.stripe].link->peek(std::min(wanted, in_.left));
  return shown.first(std::min(shown.size(), in_.left));
}

void StripedLink::consume(std::size_t bytes) {
  stripes_[in_.stripe].link->consume(bytes);
  in_.left -= bytes;
}

std::size_t StripedLink::receive(std::span<std::byte> target) {
  if (target.empty() || (in_.left == 0 && !beginReceiving())) return 0;
  const std::size_t got =
      stripes_[in_.stripe].link->receive(target.first(std::min(target.size(), in_.left)));
  in_.left -= got;
  return got;
}

std::optional<pollfd> StripedLink::armForSleep(bool forRoom) {
  const Set forInput = awaited();
  if (forInput == 0) return std::nullopt;
  Set forOutput = 0;
  if (forRoom) forOutput = out_.left > 0 ? 1U << out_.stripe : out_.next;
  if (std::has_single_bit(forInput | forOutput)) {
    return stripes_[static_cast<std::size_t>(std::countr_zero(forInput))].link->armForSleep(
        forRoom);
  }
  const Set attached = attached_;
  for (unsigned index = 0; index < kMaxStripes; ++index) {
    if (!has(attached, index)) continue;
    Stripe& stripe = stripes_[index];
    if (has(forInput, index) && stripe.link->hasUnread()) return std::nullopt;
    const int events = (has(forInput, index) ? POLLIN : 0) | (has(forOutput, index) ? POLLOUT : 0);
    if (!watch(stripe, static_cast<short>(events))) return std::nullopt;
  }
  return pollfd{epoll_.get(), POLLIN, 0};
}

// A stripe of no interest is taken out altogether, since epoll would still report its end.
bool StripedLink::watch(Stripe& stripe, short events) const {
  if (events == stripe.watched) return true;
  int operation = stripe.watched == 0 ? EPOLL_CTL_ADD : EPOLL_CTL_MOD;
  if (events == 0) operation = EPOLL_CTL_DEL;
  static_assert(POLLIN == EPOLLIN && POLLOUT == EPOLLOUT);
  epoll_event event{static_cast<std::uint32_t>(events), {}};
  if (epoll_ctl(epoll_.get(), operation, stripe.link->socket().get(), &event) != 0) return false;
  stripe.watched = events;
  return true;
}

void StripedLink::close(Deadline deadline) noexcept {
  std::array<const os::FileDescriptor*, kMaxStripes> sockets{};
  std::size_t count = 0;
  for (unsigned index = 0; index < kMaxStripes; ++index) {
    if (has(attached_, index)) sockets[count++] = &stripes_[index].link->socket();
  }
  connect::finishSending(std::span(sockets).first(count), deadline);
}

}  // namespace wigwag::detail::tcp
