// SHA-256 is from FIPS 180-4 and HMAC from RFC 2104. They are here so that OpenSSL stays optional.

#include "core/proof.h"

#include <bit>
#include <cstring>
#include <string>

#include "core/system.h"
#include "core/wire.h"

namespace wigwag::detail {
namespace {

constexpr std::size_t kBlockBytes = 64;

// The standard's constants: the first 32 fractional bits of the square or cube roots of the primes.
template <std::size_t kCount>
constexpr std::array<std::uint32_t, kCount> fractionsOfRoots(int degree) {
  __extension__ using Wide = unsigned __int128;
  std::array<std::uint32_t, kCount> fractions{};
  std::size_t found = 0;
  for (unsigned number = 2; found < kCount; ++number) {
    unsigned divisor = 2;
    while (number % divisor != 0) ++divisor;
    if (divisor != number) continue;

    std::uint64_t root = 0;  // times 2^32, found bit by bit
    for (int bit = 35; bit >= 0; --bit) {
      const Wide trial = root | std::uint64_t{1} << bit;
      const Wide power = trial * trial * (degree == 3 ? trial : 1);
      if (power <= Wide{number} << (32 * degree)) root = static_cast<std::uint64_t>(trial);
    }
    fractions[found++] = static_cast<std::uint32_t>(root);
  }
  return fractions;
}

using State = std::array<std::uint32_t, 8>;
constexpr State kInitialState = fractionsOfRoots<8>(2);
constexpr auto kRoundConstants = fractionsOfRoots<64>(3);

void compress(State& state, const char* block) {
  using std::rotr;
  std::array<std::uint32_t, 64> words{};
  for (std::size_t i = 0; i < kBlockBytes; ++i) {
    words[i / 4] = words[i / 4] << 8 | static_cast<std::uint8_t>(block[i]);
  }
  for (std::size_t i = 16; i < words.size(); ++i) {
    const std::uint32_t far = words[i - 15];
    const std::uint32_t near = words[i - 2];
    words[i] = words[i - 16] + (rotr(far, 7) ^ rotr(far, 18) ^ far >> 3) + words[i - 7] +
               (rotr(near, 17) ^ rotr(near, 19) ^ near >> 10);
  }
  State work = state;
  for (std::size_t i = 0; i < words.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = work;
    const std::uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) +
                                ((e & f) ^ (~e & g)) + kRoundConstants[i] + words[i];
    const std::uint32_t second =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    work = {first + second, a, b, c, d + first, e, f, g};
  }
  for (std::size_t i = 0; i < state.size(); ++i) state[i] += work[i];
}

std::string sha256(std::string message) {
  const std::uint64_t bits = message.size() * 8;
  message += '\x80';
  while (message.size() % kBlockBytes != kBlockBytes - sizeof bits) message += '\0';
  for (int shift = 56; shift >= 0; shift -= 8) message += static_cast<char>(bits >> shift);

  State state = kInitialState;
  for (std::size_t at = 0; at < message.size(); at += kBlockBytes) compress(state, &message[at]);

  std::string digest;
  for (const std::uint32_t word : state) {
    for (int shift = 24; shift >= 0; shift -= 8) digest += static_cast<char>(word >> shift);
  }
  return digest;
}

}  // namespace

Challenge makeChallenge() {
  return std::bit_cast<Challenge>(std::array<std::uint64_t, 2>{randomId(), randomId()});
}

Proof hmacSha256(std::string_view key, std::string_view message) {
  std::string block = key.size() > kBlockBytes ? sha256(std::string(key)) : std::string(key);
  block.resize(kBlockBytes);
  const auto keyed = [&](char pad, std::string_view text) {
    std::string input = block;
    for (char& byte : input) byte = static_cast<char>(byte ^ pad);
    return sha256(input.append(text));
  };
  Proof proof;
  std::memcpy(proof.data(), keyed(0x5c, keyed(0x36, message)).data(), proof.size());
  return proof;
}

Proof prove(std::string_view secret, std::string_view role, std::string_view transcript) {
  return hmacSha256(secret, WireWriter().putString(role).putString(transcript).bytes());
}

bool verify(const Proof& proof, std::string_view secret, std::string_view role,
            std::string_view transcript) {
  const Proof expected = prove(secret, role, transcript);
  volatile unsigned difference = 0;
  for (std::size_t i = 0; i < proof.size(); ++i) difference = difference | (proof[i] ^ expected[i]);
  return difference == 0;
}

}  // namespace wigwag::detail
