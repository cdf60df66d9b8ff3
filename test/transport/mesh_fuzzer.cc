// Feeds arbitrary bytes to everything in the mesh that parses them. The first byte picks the
// parser.

#include <sys/socket.h>

#include <array>
#include <cstdlib>

#include "core/socket.h"
#include "transport/acceptor.h"
#include "transport/handshake.h"
#include "transport/mesh_peer.h"

namespace wigwag::detail {
namespace {

void require(bool isSo) {
  if (!isSo) std::abort();
}

// The identity is fixed, so that the fuzzer can learn it and get past the hello.
Endpoint fixedEndpoint() {
  Endpoint endpoint;
  endpoint.id = 1;
  endpoint.secret = "secret";
  return endpoint;
}

void sendAndEnd(const FileDescriptor& socket, std::string_view bytes) {
  sendSome(socket, bytes.data(), bytes.size());
  shutdown(socket.get(), SHUT_WR);
}

void turn(Poller& poller) {
  poller.wait(Deadline::max());
  poller.dispatch();
}

void asEndpoint(std::string_view bytes) {
  std::string canonical;
  try {
    canonical = Endpoint::parse(bytes).serialise();
  } catch (const Error&) {
    return;
  }
  Endpoint::parse(canonical);
}

void asChallenge(std::string_view bytes) {
  const Endpoint target = fixedEndpoint();
  try {
    makeRequest(target, makeHello(target), bytes, {});
  } catch (const Error&) {
    return;
  }
  require(false);
}

// A caller that does not know the secret must be dropped, and never let in.
void asStranger(std::string_view bytes) {
  Poller poller;
  Endpoint self = Endpoint::ofThisRank({});
  Acceptor acceptor(poller, self, {}, nullptr, [](const Visit&, auto) { require(false); });
  const FileDescriptor socket = startConnect(self.unixAddress());
  self = fixedEndpoint();
  sendAndEnd(socket, bytes);
  do {
    turn(poller);
  } while (acceptor.needsTicks());
}

class BareHome final : public PeerHome {
 public:
  std::mutex& mutex() override { return mutex_; }
  const DialContext& dialContext() override { return context_; }
  Rdma& rdma() override { return rdma_; }
  void wake() noexcept override {}
  void notify(std::function<void(MeshObserver&)> /*call*/) override {}
  void relay(const CallBack& /*request*/) override {}
  bool reserveDescriptors(std::size_t /*count*/) override { return true; }

 private:
  std::mutex mutex_;
  Rdma rdma_{Options()};
  Poller poller_;
  Endpoint self_ = fixedEndpoint();
  DialContext context_{poller_, self_, {}, LogLevel::kOff};
};

// A conduit on which `bytes` arrive, and then the end.
std::unique_ptr<Conduit> conduitWith(std::string_view bytes, FileDescriptor& far) {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
  far = FileDescriptor::tryOpen([&] { return ends[0]; });
  sendAndEnd(far, bytes);
  return std::make_unique<Conduit>(FileDescriptor::tryOpen([&] { return ends[1]; }));
}

// Whatever a control connection carries, its end must come out as a loss.
void asControlFrames(std::string_view bytes) {
  BareHome home;
  Poller& poller = home.dialContext().poller;
  MeshPeer peer(home, {});
  FileDescriptor far;
  peer.accept({}, std::make_unique<Channel>(poller, conduitWith(bytes, far), false));
  while (!peer.isLost()) turn(poller);
}

// Whatever two stripes carry, the link must hand out no more than that, and then end.
void asChunks(std::string_view bytes) {
  const std::size_t half = bytes.size() / 2;
  std::array<FileDescriptor, 2> far;
  StripedLink link(std::make_unique<TcpLink>(conduitWith(bytes.substr(0, half), far[0])), nullptr);
  link.attach(1, std::make_unique<TcpLink>(conduitWith(bytes.substr(half), far[1])));
  try {
    for (std::size_t left = bytes.size();;) {
      const std::size_t shown = link.peek(1).size();
      require(shown > 0 && shown <= left);
      link.consume(shown);
      left -= shown;
    }
  } catch (const LinkClosed&) {
    return;
  }
}

}  // namespace
}  // namespace wigwag::detail

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  namespace detail = wigwag::detail;
  constexpr std::array kParsers{detail::asEndpoint, detail::asChallenge, detail::asStranger,
                                detail::asControlFrames, detail::asChunks};
  if (size > 0) {
    kParsers[data[0] % kParsers.size()]({reinterpret_cast<const char*>(data) + 1, size - 1});
  }
  return 0;
}
