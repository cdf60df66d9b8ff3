#include "transport/connect/tcp_socket.h"

#include <fmt/core.h>
#include <ifaddrs.h>
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <memory>
#include <string_view>

#include "core/os/socket.h"
#include "core/wait.h"

namespace wigwag::detail::connect {
namespace {

// TCP_CLOSE and TCP_CLOSE_WAIT, whose header cannot be included with <linux/tcp.h>.
constexpr int kClosedState = 7;
constexpr int kCloseWaitState = 8;

void set(const os::FileDescriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

// Fields that the kernel is too old to know stay 0.
tcp_info infoOf(const os::FileDescriptor& socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return info;
}

}  // namespace

void tuneConnection(const os::FileDescriptor& socket) noexcept {
  set(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set(socket, IPPROTO_TCP, TCP_KEEPIDLE, timing::kKeepAliveIdle.count());
  set(socket, IPPROTO_TCP, TCP_KEEPINTVL, timing::kKeepAliveInterval.count());
  set(socket, IPPROTO_TCP, TCP_KEEPCNT, timing::kKeepAliveIdle / timing::kKeepAliveInterval);
}

void tuneForData(const os::FileDescriptor& socket) noexcept {
  // Loopback has no congestion, but a default such as BBR would still pace the sender with timers.
  constexpr std::string_view kUnpaced = "reno";  // the one that every user may choose
  if (os::remoteAddress(socket).isLoopback()) {
    setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, kUnpaced.data(), kUnpaced.size());
  }
}

void limitUnsent(const os::FileDescriptor& socket, std::size_t bytes) noexcept {
  set(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, static_cast<int>(bytes));
}

std::optional<std::chrono::milliseconds> acknowledgementOwed(
    const os::FileDescriptor& socket) noexcept {
  const tcp_info info = infoOf(socket);
  // A receiver that is short of memory drops data but answers each try, so the answer comes last.
  const bool unanswered =
      info.tcpi_unacked > 0 && info.tcpi_last_data_sent < info.tcpi_last_ack_recv;
  const bool noRoute = info.tcpi_unacked == 0 && info.tcpi_notsent_bytes > 0 &&
                       info.tcpi_snd_wnd >= info.tcpi_snd_mss;
  // One probe of a closed window may simply be on its way.
  if (!unanswered && !noRoute && info.tcpi_probes < 2) return std::nullopt;
  return std::chrono::milliseconds(info.tcpi_last_ack_recv);
}

// The kernel's count of tries makes this wait longer where round trips are long. Probes count only
// with bytes behind them: a few keep-alives may be lost on a path that works.
bool isPathSilent(const os::FileDescriptor& socket) noexcept {
  const tcp_info info = infoOf(socket);
  const bool isRetrying =
      info.tcpi_retransmits >= 2 || (info.tcpi_probes >= 2 && info.tcpi_notsent_bytes > 0);
  return isRetrying && acknowledgementOwed(socket) >= timing::kPathTimeout;
}

bool isBackingOffUncounted(const os::FileDescriptor& socket) noexcept {
  const tcp_info info = infoOf(socket);
  return info.tcpi_segs_out == 0 && info.tcpi_ca_state == TCP_CA_Loss &&
         std::chrono::microseconds(info.tcpi_rto) >= timing::kPathTimeout;
}

bool hasConnectionEnded(const os::FileDescriptor& socket) noexcept {
  const int state = infoOf(socket).tcpi_state;
  return state == kClosedState || state == kCloseWaitState;
}

void resetOnClose(const os::FileDescriptor& socket) noexcept {
  const linger none{1, 0};
  setsockopt(socket.get(), SOL_SOCKET, SO_LINGER, &none, sizeof none);
}

Path::Path(const os::FileDescriptor& socket)
    : local(os::localAddress(socket).withPort(0)), remote(os::remoteAddress(socket)) {}

std::string Path::describe() const {
  ifaddrs* first = nullptr;
  if (getifaddrs(&first) != 0) first = nullptr;
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, freeifaddrs);
  const char* name = "an unknown interface";
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    if (entry->ifa_addr != nullptr && os::SocketAddress(*entry->ifa_addr) == local)
      name = entry->ifa_name;
  }
  return fmt::format("{} ({} to {})", name, local.host(), remote.host());
}

TcpStats statsOf(const os::FileDescriptor& socket) noexcept {
  const tcp_info info = infoOf(socket);
  return {info.tcpi_bytes_acked,
          std::chrono::microseconds(info.tcpi_busy_time - info.tcpi_rwnd_limited)};
}

int unacknowledgedBytes(const os::FileDescriptor& socket) noexcept {
  int bytes = 0;
  if (infoOf(socket).tcpi_state != kClosedState) ioctl(socket.get(), SIOCOUTQ, &bytes);
  return bytes;
}

std::size_t unsentBytes(const os::FileDescriptor& socket) noexcept {
  int bytes = 0;
  ioctl(socket.get(), SIOCOUTQNSD, &bytes);
  return static_cast<std::size_t>(bytes);
}

void finishSending(std::span<const os::FileDescriptor* const> sockets, Deadline deadline) noexcept {
  for (const os::FileDescriptor* socket : sockets) shutdown(socket->get(), SHUT_WR);
  const auto isUnderWay = [](const os::FileDescriptor* socket) {
    return unacknowledgedBytes(*socket) > 1 && !isPathSilent(*socket);
  };
  std::array<char, 16384> dropped{};
  for (Waiter waiter(deadline); std::ranges::any_of(sockets, isUnderWay) && !waiter.expired();) {
    // Reading lets a peer that is closing too get rid of its own data.
    bool isIdle = true;
    for (const os::FileDescriptor* socket : sockets) {
      if (recv(socket->get(), dropped.data(), dropped.size(), MSG_DONTWAIT) > 0) isIdle = false;
    }
    if (isIdle) waiter.pause();
  }
}

}  // namespace wigwag::detail::connect
