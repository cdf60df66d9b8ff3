#include "core/crypto/hmac.h"

#include <fmt/core.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <wigwag/error.h>

#include <bit>

#include "core/crypto/openssl.h"
#include "core/os/system.h"
#include "core/wire.h"

namespace wigwag::detail::crypto {

Challenge makeChallenge() {
  return std::bit_cast<Challenge>(std::array<std::uint64_t, 2>{os::randomId(), os::randomId()});
}

Proof hmacSha256(std::string_view key, std::string_view message) {
  const MutexLock lock(os::forkMutex());
  Proof proof;
  if (!initOpenSsl() ||
      HMAC(EVP_sha256(), key.empty() ? "" : key.data(), static_cast<int>(key.size()),
           reinterpret_cast<const unsigned char*>(message.data()), message.size(), proof.data(),
           nullptr) == nullptr) {
    throw ResourceError("OpenSSL cannot compute HMAC-SHA256");
  }
  return proof;
}

std::string hexDigest(std::string_view text) {
  std::string digits;
  for (const std::uint8_t byte : hmacSha256("", text)) digits += fmt::format("{:02x}", byte);
  return digits;
}

Proof prove(std::string_view secret, std::string_view role, std::string_view transcript) {
  return hmacSha256(secret, WireWriter().putString(role).putString(transcript).bytes());
}

bool verify(const Proof& proof, std::string_view secret, std::string_view role,
            std::string_view transcript) {
  return CRYPTO_memcmp(proof.data(), prove(secret, role, transcript).data(), proof.size()) == 0;
}

}  // namespace wigwag::detail::crypto
