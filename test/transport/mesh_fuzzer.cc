// Feeds arbitrary bytes to everything in the mesh that parses them. The first byte picks the
// parser.

#include <sys/socket.h>

#include <array>
#include <cstdlib>
#include <cstring>

#include "core/crypto/checksum.h"
#include "core/os/socket.h"
#include "transport/connect/acceptor.h"
#include "transport/connect/handshake.h"
#include "transport/mesh/mesh_peer.h"
#include "transport/resume/resumable_link.h"
#include "transport/tcp/striped_link.h"

namespace wigwag::detail::transport {
namespace {

void require(bool isSo) {
  if (!isSo) std::abort();
}

// The identity is fixed, so that the fuzzer can learn it and get past the hello.
connect::Endpoint fixedEndpoint() {
  connect::Endpoint endpoint;
  endpoint.id = 1;
  endpoint.secret = "secret";
  return endpoint;
}

void sendAndEnd(const os::FileDescriptor& socket, std::string_view bytes) {
  os::sendSome(socket, bytes.data(), bytes.size());
  shutdown(socket.get(), SHUT_WR);
}

void turn(connect::Poller& poller) {
  poller.wait(Deadline::max());
  poller.dispatch();
}

// A fuzzer cannot guess a checksum. So unless the first byte is 0, the rest is read as a type, a
// length and a payload for each frame.
std::string framesFrom(std::string_view bytes) {
  if (bytes.empty() || bytes[0] == 0) return std::string(bytes);
  std::string frames;
  for (bytes.remove_prefix(1); bytes.size() >= 2;) {
    const std::string_view payload = bytes.substr(2, static_cast<std::uint8_t>(bytes[1]));
    frames += connect::encodeFrame(static_cast<connect::FrameType>(bytes[0]), payload);
    bytes.remove_prefix(2 + payload.size());
  }
  return frames;
}

// Likewise, it mends the checksums of a succession of `Header`s and their payloads.
template <class Header>
std::string withChecksums(std::string_view bytes) {
  std::string frames(bytes);
  if (bytes.empty() || bytes.back() == 0) return frames;
  for (std::size_t at = 0; at + sizeof(Header) <= frames.size();) {
    Header header;
    std::memcpy(static_cast<void*>(&header), &frames[at], sizeof header);
    if constexpr (requires { header.payloadChecksum; }) {
      const std::string_view payload = bytes.substr(at + sizeof header, header.bytes);
      header.payloadChecksum = crypto::checksumOf(std::as_bytes(std::span(payload)));
    }
    header.checksum = crypto::checksumOfHeader(header);
    std::memcpy(&frames[at], &header, sizeof header);
    at += sizeof header + header.bytes;
  }
  return frames;
}

void asEndpoint(std::string_view bytes) {
  std::string canonical;
  try {
    canonical = connect::Endpoint::parse(bytes).serialise();
  } catch (const Error&) {
    return;
  }
  connect::Endpoint::parse(canonical);
}

void asChallenge(std::string_view bytes) {
  const connect::Endpoint target = fixedEndpoint();
  try {
    connect::makeRequest(target, connect::makeHello(target), bytes, {});
  } catch (const Error&) {
    return;
  }
  require(false);
}

// A caller that does not know the secret must be dropped, and never let in.
void asUnauthenticated(std::string_view bytes) {
  connect::Poller poller;
  connect::Endpoint self = connect::Endpoint::ofThisRank({});
  connect::Acceptor acceptor(poller, self, {}, nullptr,
                             [](const connect::ConnectRequest&, auto) { require(false); });
  const os::FileDescriptor socket = os::startConnect(self.unixAddress());
  self = fixedEndpoint();
  sendAndEnd(socket, framesFrom(bytes));
  do {
    turn(poller);
  } while (acceptor.needsTicks());
}

class BareMesh final : public mesh::MeshServices {
 public:
  Mutex& mutex() override { return mutex_; }
  const connect::DialContext& dialContext() override { return context_; }
  const Providers& providers() override { return providers_; }
  bool isTransportForced() override { return false; }
  Clock::duration linkTimeout() override { return {}; }
  resume::ResendPool& resendPool() override { return pool_; }
  void wake() noexcept override {}
  void notify(std::function<void(mesh::MeshObserver&)> /*call*/) override {}
  void activate(mesh::MeshPeer& /*peer*/) override {}
  void route(const mesh::ReverseConnect& /*request*/) override {}
  bool reserveDescriptors(std::size_t /*count*/) override { return true; }

 private:
  Mutex mutex_;
  const Providers providers_ = builtInProviders({});
  MemoryBudget budget_{1 << 20};
  resume::ResendPool pool_{budget_, 1 << 20};
  connect::Poller poller_;
  connect::Endpoint self_ = fixedEndpoint();
  connect::DialContext context_{poller_, self_, {}, LogLevel::kOff};
};

// A stream on which `bytes` arrive, and then the end.
std::unique_ptr<connect::SocketStream> streamWith(std::string_view bytes, os::FileDescriptor& far) {
  std::array<int, 2> ends{};
  require(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) == 0);
  far = os::FileDescriptor::tryOpen([&] { return ends[0]; });
  sendAndEnd(far, bytes);
  return std::make_unique<connect::SocketStream>(
      os::FileDescriptor::tryOpen([&] { return ends[1]; }));
}

// Whatever a control connection carries, its end must come out as a loss.
void asControlFrames(std::string_view bytes) {
  BareMesh services;
  connect::Poller& poller = services.dialContext().poller;
  mesh::MeshPeer peer(services, {});
  os::FileDescriptor far;
  peer.accept({}, std::make_unique<connect::FramedSocket>(
                      poller, streamWith(framesFrom(bytes), far), false));
  while (!peer.loss()) turn(poller);
}

template <class Header>
std::unique_ptr<tcp::TcpLink> linkWith(std::string_view bytes, os::FileDescriptor& far) {
  return std::make_unique<tcp::TcpLink>(streamWith(withChecksums<Header>(bytes), far));
}

// Whatever two links in succession carry, no more than that is handed out, and each then breaks.
void asResumableFrames(std::string_view bytes) {
  const std::size_t half = bytes.size() / 2;
  BareMesh services;
  std::array<os::FileDescriptor, 2> far;
  resume::ResumableLink link(linkWith<resume::FrameHeader>(bytes.substr(0, half), far[0]),
                             services.resendPool(), [] {});
  const Bytes sent = std::as_bytes(std::span("something to acknowledge"));
  link.send({&sent, 1});
  std::size_t left = bytes.size();
  const auto readAll = [&] {
    while (const std::size_t shown = link.peek(1).size()) {
      require(shown <= left);
      link.consume(shown);
      left -= shown;
    }
    require(!link.poll().whyBroken.empty());
  };
  readAll();
  link.attach(linkWith<resume::FrameHeader>(bytes.substr(half), far[1]));
  readAll();
}

// Whatever two stripes carry, the link must hand out no more than that, and then end.
void asStripeFrames(std::string_view bytes) {
  const std::size_t half = bytes.size() / 2;
  std::array<os::FileDescriptor, 2> far;
  using Header = tcp::StripedLink::Header;
  tcp::StripedLink link(linkWith<Header>(bytes.substr(0, half), far[0]), nullptr);
  link.attach(1, linkWith<Header>(bytes.substr(half), far[1]));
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
}  // namespace wigwag::detail::transport

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  namespace detail = wigwag::detail;
  constexpr std::array kParsers{
      detail::transport::asEndpoint,        detail::transport::asChallenge,
      detail::transport::asUnauthenticated, detail::transport::asControlFrames,
      detail::transport::asResumableFrames, detail::transport::asStripeFrames};
  if (size > 0) {
    kParsers[data[0] % kParsers.size()]({reinterpret_cast<const char*>(data) + 1, size - 1});
  }
  return 0;
}
