#include "test/support/reset_connections.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace wigwag::test {

// It makes the system calls itself, since a sanitizer would report the use of another thread's
// descriptor.
void resetConnections(const std::function<bool()>& isChosen) {
  for (int descriptor = 0; descriptor < 256; ++descriptor) {
    const long copy = syscall(SYS_dup, descriptor);
    if (copy < 0) continue;
    tcp_info info{};
    socklen_t size = sizeof info;
    syscall(SYS_getsockopt, copy, IPPROTO_TCP, TCP_INFO, &info, &size);
    sockaddr_in peer{};
    size = sizeof peer;
    syscall(SYS_getpeername, copy, &peer, &size);
    const bool isOurs = descriptor > STDERR_FILENO && peer.sin_family == AF_INET &&
                        peer.sin_addr.s_addr == htonl(INADDR_LOOPBACK);
    const sockaddr nowhere{AF_UNSPEC, {}};
    if (isOurs && info.tcpi_state == TCP_ESTABLISHED && isChosen())
      syscall(SYS_connect, copy, &nowhere, sizeof nowhere);
    syscall(SYS_close, copy);
  }
}

}  // namespace wigwag::test
