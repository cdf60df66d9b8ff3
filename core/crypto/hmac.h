#pragma once

// crypto/ wraps libcrypto and ISA-L: proofs of a secret here, encryption in cipher.h, and the
// checksum of frames in checksum.h. No thread runs here.

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace wigwag::detail::crypto {

// How two ends show each other that they hold a secret, without sending it. Each sends a fresh
// challenge, and each answers with `prove(secret, its role, both challenges and identities)`. The
// roles differ, so an answer cannot be reflected; the challenges are fresh, so it cannot be
// replayed.

using Challenge = std::array<std::uint8_t, 16>;
using Proof = std::array<std::uint8_t, 32>;

// 128 bits from the kernel's generator. They also make a good secret.
Challenge makeChallenge();

// Safe in a forked child. Throws ResourceError if OpenSSL fails, or has shut down at exit.
Proof hmacSha256(std::string_view key, std::string_view message);

// 64 hexadecimal digits that stand for `text`, where that is too long to be a name.
std::string hexDigest(std::string_view text);

// `role` names the protocol and the side, such as "store client".
Proof prove(std::string_view secret, std::string_view role, std::string_view transcript);

// Takes the same time wherever a wrong proof differs.
bool verify(const Proof& proof, std::string_view secret, std::string_view role,
            std::string_view transcript);

}  // namespace wigwag::detail::crypto
