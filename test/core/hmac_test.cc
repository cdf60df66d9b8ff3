#include "core/crypto/hmac.h"

#include <fmt/core.h>
#include <gtest/gtest.h>
#include <openssl/crypto.h>
#include <wigwag/error.h>

#include <thread>

#include "test/core/children.h"

namespace wigwag::detail {
namespace {

std::string hexOf(const crypto::Proof& proof) {
  std::string text;
  for (const std::uint8_t byte : proof) text += fmt::format("{:02x}", byte);
  return text;
}

// Cases 1, 2 and 6 of RFC 4231.
TEST(Proof, MatchesThePublishedVectors) {
  EXPECT_EQ(hexOf(crypto::hmacSha256(std::string(20, '\x0b'), "Hi There")),
            "b0344c61d8db38535ca8afceaf0bf12b881dc200c9833da726e9376c2e32cff7");
  EXPECT_EQ(hexOf(crypto::hmacSha256("Jefe", "what do ya want for nothing?")),
            "5bdcc146bf60754e6a042426089575c75a003f089d2739839dec58b964ec3843");
  EXPECT_EQ(hexOf(crypto::hmacSha256(std::string(131, '\xaa'),
                                     "Test Using Larger Than Block-Size Key - Hash Key First")),
            "60e431591ee0b67f0d8a26aacbf5b77f8e0bc6213728c5140546040f0ee37f54");
}

// The expected value is what Python's hmac module gives.
TEST(Proof, IsRightAtEveryLengthAroundABlock) {
  std::string all;
  for (std::size_t length = 0; length < 200; ++length) {
    all += hexOf(crypto::hmacSha256(std::string(length, 'k'), std::string(length, 'm')));
  }
  EXPECT_EQ(hexOf(crypto::hmacSha256("", all)),
            "5a60be2fb4a5c443b2eed33524fd88a1d532433c714e00d0ab64291e540bbbb3");
}

TEST(Proof, HoldsOnlyForItsSecretRoleAndTranscript) {
  const crypto::Proof proof = crypto::prove("secret", "client", "words");
  EXPECT_TRUE(crypto::verify(proof, "secret", "client", "words"));
  EXPECT_FALSE(crypto::verify(proof, "Secret", "client", "words"));
  EXPECT_FALSE(crypto::verify(proof, "secret", "server", "words"));
  EXPECT_FALSE(crypto::verify(proof, "secret", "clientw", "ords"));
  for (std::size_t i = 0; i < proof.size(); ++i) {
    crypto::Proof wrong = proof;
    wrong[i] ^= 1;
    EXPECT_FALSE(crypto::verify(wrong, "secret", "client", "words"));
  }
}

TEST(Proof, WorksInAChildThatIsForkedWhileAnotherThreadProves) {
  // A sanitizer's allocator may itself be locked at a fork, by a thread that is outside OpenSSL.
  if (WIGWAG_SANITIZED) GTEST_SKIP() << "the plain build has this test";
  const crypto::Proof expected = crypto::hmacSha256("key", "message");
  const std::jthread prover([](const std::stop_token& stop) {
    for (; !stop.stop_requested(); std::this_thread::yield()) crypto::hmacSha256("key", "other");
  });
  for (int i = 0; i < 20; ++i)
    ASSERT_TRUE(
        test::holdsInChild([&] { return crypto::hmacSha256("key", "message") == expected; }));
}

// As at the exit of a process in which another library was the first to use OpenSSL.
TEST(Proof, ThrowsRatherThanCrashOnceOpenSslHasShutDown) {
  EXPECT_TRUE(test::holdsInChild([] {
    const crypto::Proof expected = crypto::hmacSha256("key", "message");
    OPENSSL_cleanup();
    try {
      return crypto::hmacSha256("key", "message") ==
             expected;  // a version that has put off its shutdown
    } catch (const ResourceError&) {
      return true;
    }
  }));
}

}  // namespace
}  // namespace wigwag::detail
