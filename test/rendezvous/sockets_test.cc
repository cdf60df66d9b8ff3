#include <fmt/core.h>
#include <gtest/gtest.h>
#include <wigwag/error.h>

#include "core/proof.h"
#include "core/socket.h"
#include "core/system.h"

namespace wigwag::detail {
namespace {

std::string hexOf(const Proof& proof) {
  std::string text;
  for (const std::uint8_t byte : proof) text += fmt::format("{:02x}", byte);
  return text;
}

// Cases 1, 2 and 6 of RFC 4231.
TEST(Proof, MatchesThePublishedVectors) {
  EXPECT_EQ(hexOf(hmacSha256(std::string(20, '\x0b'), "Hi There")),
            "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7");
  EXPECT_EQ(hexOf(hmacSha256("Jefe", "what do ya want for nothing?")),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
  EXPECT_EQ(hexOf(hmacSha256(std::string(131, '\xaa'),
                             "Test Using Larger Than Block-Size Key - Hash Key First")),
            "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54");
}

// The expected value is what Python's hmac module gives.
TEST(Proof, IsRightAtEveryLengthAroundABlock) {
  std::string all;
  for (std::size_t length = 0; length < 200; ++length) {
    all += hexOf(hmacSha256(std::string(length, 'k'), std::string(length, 'm')));
  }
  EXPECT_EQ(hexOf(hmacSha256("", all)),
            "5a60be2fb4a5c443b2eed33524fd88a1d532433c714e00d0ab64291e540bbbb3");
}

TEST(Proof, HoldsOnlyForItsSecretRoleAndTranscript) {
  const Proof proof = prove("secret", "client", "words");
  EXPECT_TRUE(verify(proof, "secret", "client", "words"));
  EXPECT_FALSE(verify(proof, "Secret", "client", "words"));
  EXPECT_FALSE(verify(proof, "secret", "server", "words"));
  EXPECT_FALSE(verify(proof, "secret", "clientw", "ords"));
  for (std::size_t i = 0; i < proof.size(); ++i) {
    Proof wrong = proof;
    wrong[i] ^= 1;
    EXPECT_FALSE(verify(wrong, "secret", "client", "words"));
  }
}

TEST(SocketAddress, ParsesNumbersAndNothingElse) {
  EXPECT_EQ(SocketAddress::parse("10.0.0.2", 50001)->toString(), "10.0.0.2:50001");
  EXPECT_EQ(SocketAddress::parse("[FD00::2]", 1)->withPort(80).toString(), "[fd00::2]:80");
  EXPECT_EQ(SocketAddress::parse("fe80::2%lo", 1)->host(), "fe80::2%lo");
  for (const char* text : {"", "node-a", "10.0.0", "10.0.0.2:80", "[10.0.0.2]", "[", "fe80::2%"}) {
    EXPECT_FALSE(SocketAddress::parse(text, 1)) << text;
  }
  for (const char* text : {"127.0.1.1", "::1", "::ffff:127.0.0.1"}) {
    EXPECT_TRUE(SocketAddress::parse(text, 1)->isLoopback()) << text;
  }
  EXPECT_FALSE(SocketAddress::any(AF_INET6, 1).isLoopback());
  EXPECT_EQ(SocketAddress::abstractUnix("name").toString(), "@name");
  EXPECT_THROW(SocketAddress::abstractUnix(std::string(108, 'x')), ArgumentError);
}

TEST(Socket, ReportsAClosedPeerWithoutASignal) {
  const auto address = SocketAddress::abstractUnix(fmt::format("wigwag-test-{}", randomId()));
  const FileDescriptor listener = tryListen(address);
  const FileDescriptor near = startConnect(address);
  EXPECT_EQ(connectError(near), 0);
  EXPECT_TRUE(isSameUser(near));
  char byte = 0;
  EXPECT_EQ(receiveSome(near, &byte, 1), 0U);

  EXPECT_EQ(sendSome(tryAccept(listener), "x", 1), 1U);
  EXPECT_EQ(sendSome(near, "y", 1), std::nullopt);
  EXPECT_EQ(receiveSome(near, &byte, 1), 1U);
  EXPECT_EQ(byte, 'x');
  EXPECT_EQ(receiveSome(near, &byte, 1), std::nullopt);
}

TEST(Socket, CountsAConnectionToItselfAsRefused) {
  const auto socket = FileDescriptor::open(
      "socket", [] { return ::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0); });
  SocketAddress address = SocketAddress::loopback(AF_INET, 0);
  ASSERT_EQ(bind(socket.get(), address.data(), address.size()), 0);
  address = localAddress(socket);
  if (connect(socket.get(), address.data(), address.size()) != 0) {
    GTEST_SKIP() << "this kernel refuses it too";
  }
  EXPECT_EQ(connectError(socket), ECONNREFUSED);
}

}  // namespace
}  // namespace wigwag::detail
