#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <netinet/in.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <future>
#include <memory>
#include <thread>

#include "core/os/shared_memory.h"
#include "core/os/socket.h"
#include "test/transport/test_mesh.h"
#include "transport/connect/addresses.h"
#include "transport/connect/framed_socket.h"
#include "transport/connect/handshake.h"

namespace wigwag::detail::transport {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::ThrowsMessage;

class Meshes : public testing::TestWithParam<Placement> {};

INSTANTIATE_TEST_SUITE_P(, Meshes, testing::Values(kShm, kForcedTcp, kTwoHosts), nameOfPlacement);
#ifdef WIGWAG_CERTIFICATES
INSTANTIATE_TEST_SUITE_P(Tls, Meshes, testing::Values(kTls), nameOfPlacement);
#endif

TEST_P(Meshes, AgreeOnTheTransport) {
  MeshPair pair(GetParam());
  const bool isShm = GetParam().transport == Transport::kAuto && !GetParam().hostsDiffer;
  EXPECT_EQ(pair.a->providerFor(pair.b->self()).name(), isShm ? "shm" : "tcp");
  EXPECT_EQ(pair.b->providerFor(pair.a->self()).name(), pair.a->providerFor(pair.b->self()).name());
  // A job within one network namespace listens on loopback at most.
  const std::vector<os::SocketAddress> addresses = pair.a->self().addresses;
  EXPECT_EQ(addresses.size(), isShm ? 0 : 1);
  for (const os::SocketAddress& address : addresses) EXPECT_TRUE(address.isLoopback());
}

TEST_P(Meshes, DeliverMessagesWholeAndInOrderAndThenTheGoodbye) {
  MeshPair pair(GetParam());
  std::vector<std::string> messages{""};
  for (std::size_t size = 1; size <= 1 << 20; size *= 4)
    messages.emplace_back(size, 'a' + size % 23);
  for (int index = 0; index < 500; ++index) messages.push_back(std::to_string(index));
  for (const std::string& message : messages) pair.aToB.sendControl(message);
  EXPECT_THROW(pair.aToB.sendControl(std::string((1 << 20) + 1, 'x')), Error);
  pair.a->shutDown(deadlineAfter(kTestTimeout));
  EXPECT_EQ(pair.b.awaitLoss(pair.bToA).kind, mesh::Loss::Kind::kClosed);
  EXPECT_TRUE(pair.b.awaitMessages(0) == messages);
}

TEST_P(Meshes, KeepOneConnectionOfEachKindWhenBothDialAtOnce) {
  for (int round = 0; round < 60; ++round) {
    MeshPair pair(GetParam());
    pair.aToB.sendControl("from a");
    pair.bToA.sendControl("from b");
    pair.aToB.link();
    pair.b.awaitLink(pair.bToA);
    pair.a.awaitLink(pair.aToB);
    pair.aToB.sendControl("again");
    pair.bToA.sendControl("again");
    ASSERT_THAT(pair.a.awaitMessages(2), ElementsAre("from b", "again"));
    ASSERT_THAT(pair.b.awaitMessages(2), ElementsAre("from a", "again"));
    // Only the side that has dialled hears of the idle connection.
    pollUntilTrue([&] { return pair.a.connections() + pair.b.connections() >= 5; });
    ASSERT_THAT((std::array{pair.a.connections(), pair.b.connections()}),
                testing::UnorderedElementsAre(2, 3));
    ASSERT_FALSE(pair.aToB.loss() || pair.bToA.loss());
  }
}

TEST_P(Meshes, LinkAtTheWishOfTheSideThatWasDialled) {
  MeshPair pair(GetParam());
  pair.a.awaitControl(pair.aToB);
  pair.b.awaitLink(pair.bToA);
  EXPECT_FALSE(pair.aToB.loss());
}

TEST_P(Meshes, KeepALinkWhoseOtherEndLeftAtOnce) {
  for (int round = 0; round < 30; ++round) {
    MeshPair pair(GetParam());
    pair.a.awaitControl(pair.aToB);
    pair.b.awaitLink(pair.bToA);
    pair.b->shutDown(deadlineAfter(kTestTimeout));
    ASSERT_EQ(pair.a.awaitLoss(pair.aToB).kind, mesh::Loss::Kind::kClosed);
    ASSERT_NE(pair.aToB.link(), nullptr);
  }
}

TEST_P(Meshes, GetMessagesFromAPeerThatTheyWereNotToldOf) {
  TestMesh a(GetParam().optionsOf(0));
  TestMesh b(GetParam().optionsOf(1));
  b->admit(std::vector{a->self(), b->self()});
  a->peer(b->self()).sendControl("hello");
  EXPECT_THAT(b.awaitMessages(1), ElementsAre("hello"));
  const mesh::Peer& caller = b->peer(a->self());
  EXPECT_TRUE(caller.isControlConnected());
  EXPECT_EQ(caller.endpoint().pid, getpid());
}

TEST_P(Meshes, TellAtOnceThatAMeshOfThisHostIsGone) {
  MeshPair pair(GetParam());
  pair.b->shutDown(deadlineAfter(kTestTimeout));
  EXPECT_EQ(pair.aToB.link(), nullptr);
  const mesh::Loss loss = pair.a.awaitLoss(pair.aToB);
  EXPECT_EQ(loss.kind, mesh::Loss::Kind::kUnreachable);
  EXPECT_TRUE(loss.gone);
}

// Adds a byte to this process's connections to a mesh. It makes the system calls itself, since a
// sanitizer would report the use of another thread's descriptor.
int damageConnectionsTo(const connect::Endpoint& mesh) {
  int damaged = 0;
  for (int descriptor = STDERR_FILENO + 1; descriptor < 256; ++descriptor) {
    sockaddr_in peer{};
    socklen_t size = sizeof peer;
    syscall(SYS_getpeername, descriptor, &peer, &size);
    if (peer.sin_addr.s_addr == htonl(INADDR_LOOPBACK) &&
        ntohs(peer.sin_port) == mesh.addresses.at(0).port()) {
      damaged += static_cast<int>(syscall(SYS_write, descriptor, "x", 1));
    }
  }
  return damaged;
}

TEST(Mesh, SaysGoodbyeAgainToASlowPeerThatFindsItDamaged) {
  MeshPair pair(kTwoHosts);
  pair.a.awaitControl(pair.aToB);
  pollUntilTrue([&] { return pair.aToB.hasIdleConnection(); });
  auto stalled = pair.b.stall();
  pair.aToB.sendControl("this stops its thread");
  ASSERT_EQ(damageConnectionsTo(pair.b->self()), 2);  // the control and the idle connection
  const auto left = std::async([&] { pair.a->shutDown(deadlineAfter(kTestTimeout)); });
  EXPECT_EQ(left.wait_for(100ms), std::future_status::timeout);
  stalled.unlock();
  EXPECT_EQ(pair.b.awaitLoss(pair.bToA).kind, mesh::Loss::Kind::kClosed);
}

TEST(Mesh, RefusesATransportThatCannotBeHad) {
  TestMesh near(Placement{"", Transport::kShm, true}.optionsOf(0));
  TestMesh far(Placement{"", Transport::kShm, true}.optionsOf(1));
  const std::vector members{near->self(), far->self()};
  EXPECT_THAT([&] { near->admit(members); }, ThrowsMessage<SetupError>(HasSubstr("rank 1")));
}

TEST(Mesh, SaysWhenItsPortsAreTaken) {
  const os::FileDescriptor occupant = os::tryListen(os::SocketAddress::loopback(AF_INET, 0));
  Options options = kForcedTcp.optionsOf(0);
  options.ports.first = options.ports.last = os::localAddress(occupant).port();
  TestMesh a(options);
  TestMesh b(options);
  EXPECT_THAT([&] { introduce(a, b); }, ThrowsMessage<SetupError>(HasSubstr("WIGWAG_PORTS")));
}

TEST(Addresses, AreAdvertisedInEveryFormButNotLoopback) {
  const auto read = [](const char* text) {
    return connect::advertisedAddresses(text).at(0).toString();
  };
  EXPECT_EQ(read("192.0.2.1"), "192.0.2.1:0");
  EXPECT_EQ(read("192.0.2.1:7000"), "192.0.2.1:7000");
  EXPECT_EQ(read("fd00::1"), "[fd00::1]:0");
  EXPECT_EQ(read("[fd00::1]"), "[fd00::1]:0");
  EXPECT_EQ(read("[fd00::1]:7000"), "[fd00::1]:7000");
  EXPECT_THROW(read("localhost:7000"), SetupError);
}

TEST(Mesh, HandsOutAFileOnceItIsOffered) {
  MeshPair pair(kShm);
  os::FileDescriptor file = os::SharedMemory::createFile(4096);
  const os::SharedMemory owned(file);
  owned.data()[100] = std::byte{42};
  pair.a->offerFile(1, os::SharedMemory::createFile(8192));
  const os::SharedMemory fetched(
      pair.b->fetchFile(pair.a->self(), 2, deadlineAfter(kTestTimeout), [&] {
        if (file) pair.a->offerFile(2, std::move(file));
      }));
  ASSERT_EQ(fetched.size(), 4096);
  EXPECT_EQ(fetched.data()[100], std::byte{42});

  pair.a->withdrawFile(2);
  EXPECT_THROW(pair.b->fetchFile(pair.a->self(), 2, deadlineAfter(50ms), {}), TimeoutError);
  const auto interrupt = [] { throw std::logic_error("interrupted"); };
  EXPECT_THROW(pair.b->fetchFile(pair.a->self(), 2, deadlineAfter(kTestTimeout), interrupt),
               std::logic_error);
  const auto leave = [&] { pair.a->shutDown(Clock::now()); };
  EXPECT_THROW(pair.b->fetchFile(pair.a->self(), 2, deadlineAfter(kTestTimeout), leave), PeerError);
}

TEST(Endpoint, RefusesBytesThatAreCutShortOrRunOn) {
  connect::Endpoint endpoint = connect::Endpoint::ofThisRank({});
  endpoint.addresses = {os::SocketAddress::loopback(AF_INET, 1),
                        os::SocketAddress::loopback(AF_INET6, 2)};
  const std::string bytes = endpoint.serialise();
  EXPECT_EQ(connect::Endpoint::parse(bytes).addresses, endpoint.addresses);
  EXPECT_EQ(connect::Endpoint::parse(bytes).serialise(), bytes);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THROW(connect::Endpoint::parse(bytes.substr(0, size)), Error);
  }
  EXPECT_THROW(connect::Endpoint::parse(bytes + "x"), Error);
}

TEST(Handshake, RefusesARequestThatWasChangedOrIsReplayed) {
  const connect::Endpoint acceptor = connect::Endpoint::ofThisRank({});
  const connect::Endpoint caller = connect::Endpoint::ofThisRank({});
  const std::string hello = connect::makeHello(acceptor);
  const std::string challenge = connect::answerHello(acceptor, hello);
  const std::string request =
      connect::makeRequest(acceptor, hello, challenge, {connect::Purpose::kFile, 9, caller});
  const connect::ConnectRequest call = connect::checkRequest(acceptor, hello, challenge, request);
  EXPECT_EQ(call.caller.id, caller.id);
  EXPECT_EQ(call.key, 9);
  EXPECT_THAT(hello + challenge + request,
              AllOf(Not(HasSubstr(acceptor.secret)), Not(HasSubstr(caller.secret))));

  for (std::size_t at = 0; at < request.size(); ++at) {
    std::string changed = request;
    changed[at] ^= 1;
    EXPECT_THROW(connect::checkRequest(acceptor, hello, challenge, changed), Error);
  }
  EXPECT_THROW(
      connect::checkRequest(acceptor, hello, connect::answerHello(acceptor, hello), request),
      Error);
  EXPECT_THROW(connect::makeRequest(acceptor, connect::makeHello(acceptor), challenge, {}), Error);
  EXPECT_THROW(connect::answerHello(caller, hello), Error);
}

os::FileDescriptor connectAndSay(const os::SocketAddress& address, const std::string& bytes) {
  os::FileDescriptor socket = os::startConnect(address);
  os::pollUntil(socket, POLLOUT, deadlineAfter(kTestTimeout));
  EXPECT_EQ(os::sendSome(socket, bytes.data(), bytes.size()), bytes.size());
  return socket;
}

bool isDisconnected(const os::FileDescriptor& socket) {
  return os::pollUntil(socket, POLLRDHUP, deadlineAfter(kTestTimeout));
}

std::string headerOf(std::size_t length) {
  return connect::encodeFrame(connect::FrameType::kHello, std::string(length, 'x'))
      .substr(0, sizeof(connect::FrameHeader));
}

TEST(Mesh, DropsStraysAndServesItsPeersMeanwhile) {
  MeshPair pair(kTwoHosts);
  const connect::Endpoint target = pair.b->self();
  for (const os::SocketAddress& address : {target.addresses.at(0), target.unixAddress()}) {
    for (const std::string& bytes :
         {std::string("GET / HTTP/1.1\r\n\r\n"), headerOf(1 << 20),
          encodeFrame(connect::FrameType::kMessage, "let me in"),
          encodeFrame(connect::FrameType::kHello, connect::makeHello({})),
          encodeFrame(connect::FrameType::kHello, connect::makeHello(target)) +
              encodeFrame(connect::FrameType::kRequest, std::string(200, '\0'))}) {
      EXPECT_TRUE(isDisconnected(connectAndSay(address, bytes)));
    }
  }
  std::vector<os::FileDescriptor> silent(200);
  for (os::FileDescriptor& socket : silent) socket = connectAndSay(target.addresses.at(0), "");
  pair.aToB.sendControl("a rank");
  EXPECT_THAT(pair.b.awaitMessages(1), ElementsAre("a rank"));
  EXPECT_TRUE(isDisconnected(silent.front()));
}

TEST(Mesh, TriesEveryAddressAndSaysWhyEachFailed) {
  Options options = kTwoHosts.optionsOf(2);
  options.timeout = 1s;
  TestMesh caller(options);
  MeshPair pair(kTwoHosts);
  connect::Endpoint target = pair.b->self();
  const os::SocketAddress right = target.addresses.at(0);
  const os::SocketAddress wrong = pair.a->self().addresses.at(0);
  const os::FileDescriptor mute = os::tryListen(os::SocketAddress::loopback(AF_INET, 0));

  target.addresses = {wrong, os::localAddress(mute), right};
  caller.awaitLink(caller->peer(target));

  target = pair.a->self();
  target.secret = "not the secret";
  target.addresses = {right, wrong};
  caller->peer(target).connectControl();
  const mesh::Loss loss = caller.awaitLoss(caller->peer(target));
  EXPECT_EQ(loss.kind, mesh::Loss::Kind::kUnreachable);
  EXPECT_THAT(
      loss.detail,
      AllOf(HasSubstr(right.toString() + " (another rank or job listens there)"),
            HasSubstr(
                wrong.toString() +
                " (what listens there does not know the secret, or has another WIGWAG_SECRET)")));
  EXPECT_EQ(pair.a.connections(), 0);
}

// It would seem to have missed nothing, though it may have missed votes against it.
TEST(Mesh, RefusesAPeerThatItHasGivenUpAndForgotten) {
  Options options = kTwoHosts.optionsOf(0);
  options.timeout = 1s;
  TestMesh one(options);
  TestMesh other(kTwoHosts.optionsOf(1));
  one->admit(std::vector{other->self()});
  one->peer(other->self()).connectControl();  // which has no address yet
  EXPECT_FALSE(provesGone(one.awaitLoss(one->peer(other->self()))));
  one.forgetPeers();

  other->peer(one->self()).sendControl("back again");
  EXPECT_THAT(other.awaitLoss(other->peer(one->self())).detail, HasSubstr("given this rank up"));
  EXPECT_EQ(one.connections(), 0);
}

TEST(Mesh, HasAPeerThatCannotBeDialledDialInstead) {
  MeshPair pair(kTwoHosts);
  TestMesh hidden(kTwoHosts.optionsOf(2));  // admits nobody, so it has no address
  hidden->peer(pair.a->self());
  hidden.awaitControl(hidden->peer(pair.b->self()));
  pair.a.awaitControl(pair.aToB);
  EXPECT_NO_THROW(pair.a.awaitLink(pair.a->peer(hidden->self())));
}

}  // namespace
}  // namespace wigwag::detail::transport
