#include "transport/tcp/tcp_socket.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "core/socket.h"

namespace wigwag::detail {
namespace {

constexpr int kClosedState = 7;  // TCP_CLOSE, whose header cannot be included with <linux/tcp.h>

void set(const FileDescriptor& socket, int level, int option, int value) {
  setsockopt(socket.get(), level, option, &value, sizeof value);
}

// Fields that the kernel is too old to know stay 0.
tcp_info infoOf(const FileDescriptor& socket) {
  tcp_info info{};
  socklen_t size = sizeof info;
  getsockopt(socket.get(), IPPROTO_TCP, TCP_INFO, &info, &size);
  return info;
}

}  // namespace

void tuneConnection(const FileDescriptor& socket) noexcept {
  set(socket, IPPROTO_TCP, TCP_NODELAY, 1);
  set(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
  set(socket, IPPROTO_TCP, TCP_KEEPIDLE, 10);
  set(socket, IPPROTO_TCP, TCP_KEEPINTVL, 2);
  set(socket, IPPROTO_TCP, TCP_KEEPCNT, 10);
}

void tuneForData(const FileDescriptor& socket) noexcept {
  // Loopback has no congestion, but a default such as BBR would still pace the sender with timers.
  constexpr std::string_view kUnpaced = "reno";  // the one that every user may choose
  if (remoteAddress(socket).isLoopback()) {
    setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, kUnpaced.data(), kUnpaced.size());
  }
}

void limitUnsent(const FileDescriptor& socket, std::size_t bytes) noexcept {
  set(socket, IPPROTO_TCP, TCP_NOTSENT_LOWAT, static_cast<int>(bytes));
}

std::optional<std::chrono::milliseconds> acknowledgementOwed(
    const FileDescriptor& socket) noexcept {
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

Workload workloadOf(const FileDescriptor& socket) noexcept {
  const tcp_info info = infoOf(socket);
  return {info.tcpi_bytes_acked,
          std::chrono::microseconds(info.tcpi_busy_time - info.tcpi_rwnd_limited)};
}

int unacknowledgedBytes(const FileDescriptor& socket) noexcept {
  int bytes = 0;
  if (infoOf(socket).tcpi_state != kClosedState) ioctl(socket.get(), SIOCOUTQ, &bytes);
  return bytes;
}

void finishSending(std::span<const FileDescriptor* const> sockets, Deadline deadline) noexcept {
  for (const FileDescriptor* socket : sockets) shutdown(socket->get(), SHUT_WR);
  const auto isUnderWay = [](const FileDescriptor* socket) {
    return unacknowledgedBytes(*socket) > 1 && acknowledgementOwed(*socket) < kCutAfter;
  };
  std::array<char, 16384> dropped{};
  while (std::ranges::any_of(sockets, isUnderWay) && Clock::now() < deadline) {
    // Reading lets a peer that is closing too get rid of its own data. No event tells of an
    // acknowledgement, hence the short sleeps.
    bool isIdle = true;
    for (const FileDescriptor* socket : sockets) {
      if (recv(socket->get(), dropped.data(), dropped.size(), MSG_DONTWAIT) > 0) isIdle = false;
    }
    if (isIdle) poll(nullptr, 0, 1);
  }
}

}  // namespace wigwag::detail
