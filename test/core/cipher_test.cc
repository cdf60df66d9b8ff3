#include "core/crypto/cipher.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

namespace wigwag::detail {
namespace {

TEST(Cipher, GivesATextBackOnlyUnchangedAndForItsKey) {
  const crypto::CipherKey key{1};
  for (const std::string& text : {std::string(), std::string("a secret\0of a rank", 18)}) {
    const std::string bytes = crypto::encrypt(key, text);
    EXPECT_EQ(crypto::decrypt(key, bytes), text);
    EXPECT_NE(bytes, crypto::encrypt(key, text));
    EXPECT_THAT(bytes, testing::Not(testing::HasSubstr("secret")));
    EXPECT_EQ(crypto::decrypt(crypto::CipherKey{2}, bytes), std::nullopt);
    for (std::size_t at = 0; at < bytes.size(); ++at) {
      std::string changed = bytes;
      changed[at] ^= 1;
      EXPECT_EQ(crypto::decrypt(key, changed), std::nullopt);
      EXPECT_EQ(crypto::decrypt(key, bytes.substr(0, at)), std::nullopt);
    }
  }
}

TEST(KeyPair, SharesAnotherKeyWithEachOtherPair) {
  const crypto::KeyPair one;
  const crypto::KeyPair other;
  const crypto::KeyPair third;
  const std::optional<crypto::CipherKey> key = one.sharedKey(other.publicKey());
  ASSERT_TRUE(key);
  EXPECT_EQ(other.sharedKey(one.publicKey()), key);
  EXPECT_NE(third.sharedKey(one.publicKey()), key);
  EXPECT_NE(third.sharedKey(other.publicKey()), key);
}

TEST(KeyPair, SharesNoKeyWithAPointOffTheCurve) {
  const crypto::KeyPair own;
  crypto::PublicKey changed = crypto::KeyPair().publicKey();
  changed.back() ^= 1;
  EXPECT_EQ(own.sharedKey(changed), std::nullopt);
  EXPECT_EQ(own.sharedKey({}), std::nullopt);
}

}  // namespace
}  // namespace wigwag::detail
