#pragma once

// Encryption of short messages, and the agreement on a key for it between two processes that can
// only talk in public. All of it is safe in a forked child, and throws ResourceError if OpenSSL
// fails.

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

struct evp_pkey_st;

namespace wigwag::detail::crypto {

using CipherKey = std::array<std::uint8_t, 32>;
using PublicKey = std::array<std::uint8_t, 64>;  // a point's two coordinates

// AES-256-GCM, with a random nonce. The result is 28 bytes longer than `text`.
std::string encrypt(const CipherKey& key, std::string_view text);
// Nothing unless `bytes` came from `encrypt` with this key, unchanged.
std::optional<std::string> decrypt(const CipherKey& key, std::string_view bytes);

// One side of a Diffie-Hellman exchange on the curve P-256, which hosts in FIPS mode allow too. It
// keeps out those who only listen, and does not say who the other side is.
class KeyPair {
 public:
  KeyPair();

  const PublicKey& publicKey() const { return publicKey_; }

  // The key that the owner of `other` gets from this pair's public key. Nothing if `other` is no
  // point of the curve.
  std::optional<CipherKey> sharedKey(const PublicKey& other) const;

 private:
  struct Free {
    void operator()(evp_pkey_st* key) const;
  };

  std::unique_ptr<evp_pkey_st, Free> key_;
  PublicKey publicKey_{};
};

}  // namespace wigwag::detail::crypto
