#include "core/crypto/cipher.h"

#include <openssl/ec.h>
#include <openssl/err.h>
#include <openssl/evp.h>
#include <wigwag/error.h>

#include <algorithm>

#include "core/crypto/hmac.h"
#include "core/crypto/openssl.h"

namespace wigwag::detail::crypto {
namespace {

constexpr int kNonceBytes = 12;
constexpr int kTagBytes = 16;

// How OpenSSL writes a point: a byte that says "uncompressed", and then the coordinates.
using EncodedPoint = std::array<std::uint8_t, 1 + sizeof(PublicKey)>;

using CipherContext = std::unique_ptr<EVP_CIPHER_CTX, decltype(&EVP_CIPHER_CTX_free)>;
using KeyContext = std::unique_ptr<EVP_PKEY_CTX, decltype(&EVP_PKEY_CTX_free)>;

void requireOpenSsl(bool hasWorked) {
  if (!hasWorked) throw ResourceError("OpenSSL cannot compute AES-256-GCM or ECDH on P-256");
}

// Encrypts or decrypts `text` in place. Returns the context, for the tag.
CipherContext applyCipher(const CipherKey& key, const void* nonce, std::string& text, bool encrypts)
    WIGWAG_REQUIRES(os::forkMutex()) {
  requireOpenSsl(initOpenSsl());
  CipherContext context(EVP_CIPHER_CTX_new(), EVP_CIPHER_CTX_free);
  auto* const bytes = reinterpret_cast<unsigned char*>(text.data());
  int size = static_cast<int>(text.size());
  requireOpenSsl(context &&
                 EVP_CipherInit_ex(context.get(), EVP_aes_256_gcm(), nullptr, key.data(),
                                   static_cast<const unsigned char*>(nonce), encrypts) == 1 &&
                 EVP_CipherUpdate(context.get(), bytes, &size, bytes, size) == 1);
  return context;
}

// GCM holds no bytes back, so this only makes or checks the tag.
bool finishCipher(const CipherContext& context) {
  unsigned char none = 0;
  int size = 0;
  return EVP_CipherFinal_ex(context.get(), &none, &size) == 1;
}

}  // namespace

std::string encrypt(const CipherKey& key, std::string_view text) {
  const Challenge nonce = makeChallenge();
  std::string bytes(text);
  std::array<char, kTagBytes> tag{};
  const MutexLock lock(os::forkMutex());
  const CipherContext context = applyCipher(key, nonce.data(), bytes, /*encrypts=*/true);
  requireOpenSsl(finishCipher(context) && EVP_CIPHER_CTX_ctrl(context.get(), EVP_CTRL_GCM_GET_TAG,
                                                              kTagBytes, tag.data()) == 1);
  bytes.append(nonce.begin(), nonce.begin() + kNonceBytes).append(tag.begin(), tag.end());
  return bytes;
}

std::optional<std::string> decrypt(const CipherKey& key, std::string_view bytes) {
  if (bytes.size() < kNonceBytes + kTagBytes) return std::nullopt;
  std::string text(bytes.substr(0, bytes.size() - kNonceBytes - kTagBytes));
  std::string tag(bytes.substr(bytes.size() - kTagBytes));
  const MutexLock lock(os::forkMutex());
  const CipherContext context = applyCipher(key, &bytes[text.size()], text, /*encrypts=*/false);
  requireOpenSsl(EVP_CIPHER_CTX_ctrl(context.get(), EVP_CTRL_GCM_SET_TAG, kTagBytes, tag.data()) ==
                 1);
  if (!finishCipher(context)) return std::nullopt;
  return text;
}

void KeyPair::Free::operator()(EVP_PKEY* key) const {
  const MutexLock lock(os::forkMutex());
  if (initOpenSsl()) EVP_PKEY_free(key);
}

KeyPair::KeyPair() {
  const MutexLock lock(os::forkMutex());
  requireOpenSsl(initOpenSsl());
  const KeyContext context(EVP_PKEY_CTX_new_id(EVP_PKEY_EC, nullptr), EVP_PKEY_CTX_free);
  EVP_PKEY* key = nullptr;
  requireOpenSsl(context && EVP_PKEY_keygen_init(context.get()) == 1 &&
                 EVP_PKEY_CTX_set_ec_paramgen_curve_nid(context.get(), NID_X9_62_prime256v1) == 1 &&
                 EVP_PKEY_keygen(context.get(), &key) == 1);
  key_.reset(key);

  unsigned char* point = nullptr;
  const bool isEncoded = EVP_PKEY_get1_tls_encodedpoint(key, &point) == sizeof(EncodedPoint);
  if (isEncoded) std::copy_n(point + 1, publicKey_.size(), publicKey_.begin());
  OPENSSL_free(point);
  requireOpenSsl(isEncoded);
}

std::optional<CipherKey> KeyPair::sharedKey(const PublicKey& other) const {
  EncodedPoint point{POINT_CONVERSION_UNCOMPRESSED};
  std::ranges::copy(other, point.begin() + 1);
  std::array<unsigned char, 32> shared{};
  {
    const MutexLock lock(os::forkMutex());
    requireOpenSsl(initOpenSsl());
    const std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)> peer(EVP_PKEY_new(), EVP_PKEY_free);
    requireOpenSsl(peer && EVP_PKEY_copy_parameters(peer.get(), key_.get()) == 1);
    if (EVP_PKEY_set1_tls_encodedpoint(peer.get(), point.data(), point.size()) != 1) {
      ERR_clear_error();  // or this thread's next TLS call would take it for its own
      return std::nullopt;
    }
    const KeyContext context(EVP_PKEY_CTX_new(key_.get(), nullptr), EVP_PKEY_CTX_free);
    std::size_t size = shared.size();
    requireOpenSsl(context && EVP_PKEY_derive_init(context.get()) == 1 &&
                   EVP_PKEY_derive_set_peer(context.get(), peer.get()) == 1 &&
                   EVP_PKEY_derive(context.get(), shared.data(), &size) == 1);
  }
  // A coordinate's bits are not uniform.
  return hmacSha256("wigwag shared key", std::string(shared.begin(), shared.end()));
}

}  // namespace wigwag::detail::crypto
