#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <memory>
#include <thread>

#include "core/shared_memory.h"
#include "core/socket.h"
#include "core/wire.h"
#include "test/transport/test_mesh.h"
#include "transport/addresses.h"
#include "transport/channel.h"
#include "transport/handshake.h"

namespace wigwag::detail {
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
  EXPECT_EQ(pair.a->transportTo(pair.b->self()), isShm ? Transport::kShm : Transport::kTcp);
  EXPECT_EQ(pair.b->transportTo(pair.a->self()), pair.a->transportTo(pair.b->self()));
  // A job within one network namespace listens on loopback at most.
  const std::vector<SocketAddress> addresses = pair.a->self().addresses;
  EXPECT_EQ(addresses.size(), isShm ? 0 : 1);
  for (const SocketAddress& address : addresses) EXPECT_TRUE(address.isLoopback());
}

TEST_P(Meshes, DeliverMessagesWholeAndInOrderAndThenTheGoodbye) {
  MeshPair pair(GetParam());
  std::vector<std::string> messages{""};
  for (std::size_t size = 1; size <= 1 << 20; size *= 4)
    messages.emplace_back(size, 'a' + size % 23);
  for (int index = 0; index < 500; ++index) messages.push_back(std::to_string(index));
  for (const std::string& message : messages) pair.aToB.sendControl(message);
  EXPECT_THROW(pair.aToB.sendControl(std::string((1 << 20) + 1, 'x')), Error);
  pair.a->shutDown(deadlineAfter(kPatience));
  EXPECT_EQ(pair.b.awaitLoss(pair.bToA).kind, Loss::Kind::kClosed);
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
    ASSERT_EQ(pair.a.connections(), 2);
    ASSERT_EQ(pair.b.connections(), 2);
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
    pair.b->shutDown(deadlineAfter(kPatience));
    ASSERT_EQ(pair.a.awaitLoss(pair.aToB).kind, Loss::Kind::kClosed);
    ASSERT_NE(pair.aToB.link(), nullptr);
  }
}

TEST_P(Meshes, HearFromAPeerThatTheyWereNotToldOf) {
  TestMesh a(GetParam().optionsOf(0));
  TestMesh b(GetParam().optionsOf(1));
  b->admit(std::vector{a->self(), b->self()});
  a->peer(b->self()).sendControl("hello");
  EXPECT_THAT(b.awaitMessages(1), ElementsAre("hello"));
  const Peer& caller = b->peer(a->self());
  EXPECT_TRUE(caller.isControlConnected());
  EXPECT_EQ(caller.endpoint().pid, getpid());
}

TEST_P(Meshes, TellAtOnceThatAMeshOfThisHostIsGone) {
  MeshPair pair(GetParam());
  pair.b->shutDown(deadlineAfter(kPatience));
  EXPECT_EQ(pair.aToB.link(), nullptr);
  const Loss loss = pair.a.awaitLoss(pair.aToB);
  EXPECT_EQ(loss.kind, Loss::Kind::kUnreachable);
  EXPECT_TRUE(loss.gone);
}

TEST(Mesh, RefusesATransportThatCannotBeHad) {
  TestMesh near(Placement{"", Transport::kShm, true}.optionsOf(0));
  TestMesh far(Placement{"", Transport::kShm, true}.optionsOf(1));
  const std::vector members{near->self(), far->self()};
  EXPECT_THAT([&] { near->admit(members); }, ThrowsMessage<SetupError>(HasSubstr("rank 1")));
}

TEST(Mesh, SaysWhenItsPortsAreTaken) {
  const FileDescriptor squatter = tryListen(SocketAddress::loopback(AF_INET, 0));
  Options options = kForcedTcp.optionsOf(0);
  options.ports.first = options.ports.last = localAddress(squatter).port();
  TestMesh a(options);
  TestMesh b(options);
  EXPECT_THAT([&] { introduce(a, b); }, ThrowsMessage<SetupError>(HasSubstr("WIGWAG_PORTS")));
}

TEST(Addresses, AreAdvertisedInEveryFormButNotLoopback) {
  const auto read = [](const char* text) { return advertisedAddresses(text).at(0).toString(); };
  EXPECT_EQ(read("192.0.2.1"), "192.0.2.1:0");
  EXPECT_EQ(read("192.0.2.1:7000"), "192.0.2.1:7000");
  EXPECT_EQ(read("fd00::1"), "[fd00::1]:0");
  EXPECT_EQ(read("[fd00::1]"), "[fd00::1]:0");
  EXPECT_EQ(read("[fd00::1]:7000"), "[fd00::1]:7000");
  EXPECT_THROW(read("localhost:7000"), SetupError);
}

TEST(Mesh, HandsOutAFileOnceItIsOffered) {
  MeshPair pair(kShm);
  FileDescriptor file = SharedMemory::createFile(4096);
  const SharedMemory owned(file);
  owned.data()[100] = std::byte{42};
  pair.a->offerFile(1, SharedMemory::createFile(8192));
  const SharedMemory fetched(pair.b->fetchFile(pair.a->self(), 2, deadlineAfter(kPatience), [&] {
    if (file) pair.a->offerFile(2, std::move(file));
  }));
  ASSERT_EQ(fetched.size(), 4096);
  EXPECT_EQ(fetched.data()[100], std::byte{42});

  pair.a->withdrawFile(2);
  EXPECT_THROW(pair.b->fetchFile(pair.a->self(), 2, deadlineAfter(50ms), {}), TimeoutError);
  const auto interrupt = [] { throw std::logic_error("interrupted"); };
  EXPECT_THROW(pair.b->fetchFile(pair.a->self(), 2, deadlineAfter(kPatience), interrupt),
               std::logic_error);
  const auto leave = [&] { pair.a->shutDown(Clock::now()); };
  EXPECT_THROW(pair.b->fetchFile(pair.a->self(), 2, deadlineAfter(kPatience), leave), PeerError);
}

TEST(Endpoint, RefusesBytesThatAreCutShortOrRunOn) {
  Endpoint endpoint = Endpoint::ofThisRank({});
  endpoint.addresses = {SocketAddress::loopback(AF_INET, 1), SocketAddress::loopback(AF_INET6, 2)};
  const std::string bytes = endpoint.serialise();
  EXPECT_EQ(Endpoint::parse(bytes).addresses, endpoint.addresses);
  EXPECT_EQ(Endpoint::parse(bytes).serialise(), bytes);
  for (std::size_t size = 0; size < bytes.size(); ++size) {
    EXPECT_THROW(Endpoint::parse(bytes.substr(0, size)), Error);
  }
  EXPECT_THROW(Endpoint::parse(bytes + "x"), Error);
}

TEST(Handshake, RefusesARequestThatWasChangedOrIsReplayed) {
  const Endpoint acceptor = Endpoint::ofThisRank({});
  const Endpoint caller = Endpoint::ofThisRank({});
  const std::string hello = makeHello(acceptor);
  const std::string challenge = answerHello(acceptor, hello);
  const std::string request = makeRequest(acceptor, hello, challenge, {Purpose::kFile, 9, caller});
  const Visit call = checkRequest(acceptor, hello, challenge, request);
  EXPECT_EQ(call.caller.id, caller.id);
  EXPECT_EQ(call.key, 9);
  EXPECT_THAT(hello + challenge + request,
              AllOf(Not(HasSubstr(acceptor.secret)), Not(HasSubstr(caller.secret))));

  for (std::size_t at = 0; at < request.size(); ++at) {
    std::string changed = request;
    changed[at] ^= 1;
    EXPECT_THROW(checkRequest(acceptor, hello, challenge, changed), Error);
  }
  EXPECT_THROW(checkRequest(acceptor, hello, answerHello(acceptor, hello), request), Error);
  EXPECT_THROW(makeRequest(acceptor, makeHello(acceptor), challenge, {}), Error);
  EXPECT_THROW(answerHello(caller, hello), Error);
}

FileDescriptor connectAndSay(const SocketAddress& address, const std::string& bytes) {
  FileDescriptor socket = startConnect(address);
  pollUntil(socket, POLLOUT, deadlineAfter(kPatience));
  EXPECT_EQ(sendSome(socket, bytes.data(), bytes.size()), bytes.size());
  return socket;
}

bool isHungUpOn(const FileDescriptor& socket) {
  return pollUntil(socket, POLLRDHUP, deadlineAfter(kPatience));
}

std::string frame(FrameType type, std::string_view payload) {
  return WireWriter().put(static_cast<std::uint32_t>(type)).putString(payload).bytes();
}

TEST(Mesh, DropsStraysAndServesItsPeersMeanwhile) {
  MeshPair pair(kTwoHosts);
  const Endpoint target = pair.b->self();
  for (const SocketAddress& address : {target.addresses.at(0), target.unixAddress()}) {
    for (const std::string& bytes :
         {std::string("GET / HTTP/1.1\r\n\r\n"), WireWriter().put(1U).put(0xffffffffU).bytes(),
          frame(FrameType::kMessage, "let me in"), frame(FrameType::kHello, makeHello({})),
          frame(FrameType::kHello, makeHello(target)) +
              frame(FrameType::kRequest, std::string(200, '\0'))}) {
      EXPECT_TRUE(isHungUpOn(connectAndSay(address, bytes)));
    }
  }
  std::vector<FileDescriptor> silent(200);
  for (FileDescriptor& socket : silent) socket = connectAndSay(target.addresses.at(0), "");
  pair.aToB.sendControl("a rank");
  EXPECT_THAT(pair.b.awaitMessages(1), ElementsAre("a rank"));
  EXPECT_TRUE(isHungUpOn(silent.front()));
}

TEST(Mesh, TriesEveryAddressAndSaysWhyEachFailed) {
  Options options = kTwoHosts.optionsOf(2);
  options.timeout = 1s;
  TestMesh caller(options);
  MeshPair pair(kTwoHosts);
  Endpoint target = pair.b->self();
  const SocketAddress right = target.addresses.at(0);
  const SocketAddress wrong = pair.a->self().addresses.at(0);
  const FileDescriptor mute = tryListen(SocketAddress::loopback(AF_INET, 0));

  target.addresses = {wrong, localAddress(mute), right};
  caller.awaitLink(caller->peer(target));

  target = pair.a->self();
  target.secret = "not the secret";
  target.addresses = {right, wrong};
  caller->peer(target).connectControl();
  const Loss loss = caller.awaitLoss(caller->peer(target));
  EXPECT_EQ(loss.kind, Loss::Kind::kUnreachable);
  EXPECT_THAT(
      loss.detail,
      AllOf(HasSubstr(right.toString() + " (another rank or job listens there)"),
            HasSubstr(
                wrong.toString() +
                " (what listens there does not know the secret, or has another WIGWAG_SECRET)")));
  EXPECT_EQ(pair.a.connections(), 0);
}

TEST(Mesh, HasAPeerThatCannotBeDialledCallBack) {
  MeshPair pair(kTwoHosts);
  TestMesh hidden(kTwoHosts.optionsOf(2));  // admits nobody, so it has no address
  hidden->peer(pair.a->self());
  hidden.awaitControl(hidden->peer(pair.b->self()));
  pair.a.awaitControl(pair.aToB);
  EXPECT_NO_THROW(pair.a.awaitLink(pair.a->peer(hidden->self())));
}

}  // namespace
}  // namespace wigwag::detail
