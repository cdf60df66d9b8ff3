#include "transport/connect/handshake.h"

#include "core/crypto/hmac.h"
#include "core/wire.h"

namespace wigwag::detail::connect {
namespace {

// "wigwag", and the version of this protocol. It also tells the byte orders apart.
constexpr std::uint64_t kProtocol = 0x0300'6761'7767'6977;
constexpr std::string_view kAcceptorRole = "mesh acceptor";
constexpr std::string_view kCallerRole = "mesh caller";

std::string transcript(std::string_view binding, std::string_view hello,
                       const crypto::Challenge& challenge, std::string_view rest) {
  return WireWriter().putString(binding).putString(hello).put(challenge).putString(rest).bytes();
}

struct Hello {
  std::uint64_t protocol = kProtocol;
  std::uint64_t target = 0;
  crypto::Challenge challenge{};
};

// What the acceptor and its callers must both know.
std::string keyOf(const Endpoint& self) { return self.secret + self.password; }

}  // namespace

std::string makeHello(const Endpoint& target) {
  return WireWriter().put(Hello{kProtocol, target.id, crypto::makeChallenge()}).bytes();
}

std::string answerHello(const Endpoint& self, std::string_view hello, std::string_view binding) {
  const auto said = WireReader(hello).get<Hello>();
  if (said.protocol != kProtocol) throw Error("it speaks another protocol");
  if (said.target != self.id) throw Error("another rank or job listens there");
  const crypto::Challenge challenge = crypto::makeChallenge();
  const crypto::Proof proof =
      crypto::prove(keyOf(self), kAcceptorRole, transcript(binding, hello, challenge, {}));
  return WireWriter().put(challenge).put(proof).bytes();
}

std::string makeRequest(const Endpoint& target, std::string_view hello, std::string_view challenge,
                        ConnectRequest wanted, std::string_view binding) {
  WireReader reader(challenge);
  const auto fresh = reader.get<crypto::Challenge>();
  const std::string key = target.secret + wanted.caller.password;
  if (!crypto::verify(reader.get<crypto::Proof>(), key, kAcceptorRole,
                      transcript(binding, hello, fresh, {}))) {
    throw Error("what listens there does not know the secret, or has another WIGWAG_SECRET");
  }
  wanted.caller.secret.clear();
  wanted.caller.addresses.clear();
  const std::string body =
      WireWriter().put(wanted.purpose).put(wanted.key).putString(wanted.caller.serialise()).bytes();
  const crypto::Proof proof =
      crypto::prove(key, kCallerRole, transcript(binding, hello, fresh, body));
  return WireWriter().put(proof).bytes() + body;
}

ConnectRequest checkRequest(const Endpoint& self, std::string_view hello,
                            std::string_view challenge, std::string_view request,
                            std::string_view binding) {
  WireReader reader(request);
  const auto proof = reader.get<crypto::Proof>();
  const auto fresh = WireReader(challenge).get<crypto::Challenge>();
  const std::string_view body = request.substr(sizeof proof);
  if (!crypto::verify(proof, keyOf(self), kCallerRole, transcript(binding, hello, fresh, body))) {
    throw Error("the caller does not know the secret");
  }
  ConnectRequest wanted;
  wanted.purpose = reader.get<Purpose>();
  wanted.key = reader.get<std::uint64_t>();
  wanted.caller = Endpoint::parse(reader.getString());
  if (wanted.purpose > Purpose::kFile) throw Error("it speaks another protocol");
  return wanted;
}

}  // namespace wigwag::detail::connect
