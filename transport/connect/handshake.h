#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "transport/connect/endpoint.h"

namespace wigwag::detail::connect {

// The first frames of every connection, as pure functions of bytes:
//
//   caller    kHello      the protocol, the identity that it wants, and a challenge
//   acceptor  kChallenge  a challenge, and proof that it holds its secret
//   caller    kRequest    proof that it holds that secret too, who it is, and what it wants
//
// Each proof covers all that was said up to it, and `binding`, which ties it to one TLS session. A
// caller that races several addresses sends the request on one of them only. Every function throws
// Error, saying why, if the other side fails.

constexpr std::size_t kMaxHandshakeBytes = 1024;

enum class Purpose : std::uint8_t { kControl, kIdle, kLink, kFile };

struct ConnectRequest {
  Purpose purpose = Purpose::kControl;
  std::uint64_t key = 0;  // which of the connections or files of that purpose
  Endpoint caller;        // its secret and addresses do not travel
};

std::string makeHello(const Endpoint& target);

// The caller's answer to `challenge`, which came in reply to `hello`.
std::string makeRequest(const Endpoint& target, std::string_view hello, std::string_view challenge,
                        ConnectRequest wanted, std::string_view binding = {});

// The acceptor's answer to `hello`.
std::string answerHello(const Endpoint& self, std::string_view hello,
                        std::string_view binding = {});

ConnectRequest checkRequest(const Endpoint& self, std::string_view hello,
                            std::string_view challenge, std::string_view request,
                            std::string_view binding = {});

}  // namespace wigwag::detail::connect
