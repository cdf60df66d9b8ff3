#include "transport/connect/handshake.h"

#include "core/hmac.h"
#include "core/wire.h"

namespace wigwag::detail::connect {
namespace {

// "wigwag", and the version of this protocol. It also tells the byte orders apart.
constexpr std::uint64_t kProtocol = 0x0200'6761'7767'6977;
constexpr std::string_view kAcceptorRole = "mesh acceptor";
constexpr std::string_view kCallerRole = "mesh caller";

std::string transcript(std::string_view binding, std::string_view hello, const Challenge& challenge,
                       std::string_view rest) {
  return WireWriter().putString(binding).putString(hello).put(challenge).putString(rest).bytes();
}

struct Hello {
  std::uint64_t protocol = kProtocol;
  std::uint64_t target = 0;
  std::uint64_t livenessKey = 0;  // as in the Endpoint that the caller has
  Challenge challenge{};
};

// What the acceptor and the caller of `hello` must both know.
std::string keyFor(const Endpoint& self, const Hello& hello) {
  return (hello.livenessKey == 0 ? self.secret : self.forLivenessOnly(hello.livenessKey).secret) +
         self.password;
}

}  // namespace

std::string makeHello(const Endpoint& target) {
  return WireWriter().put(Hello{kProtocol, target.id, target.livenessKey, makeChallenge()}).bytes();
}

std::string answerHello(const Endpoint& self, std::string_view hello, std::string_view binding) {
  const auto said = WireReader(hello).get<Hello>();
  if (said.protocol != kProtocol) throw Error("it speaks another protocol");
  if (said.target != self.id) throw Error("another rank or job listens there");
  const Challenge challenge = makeChallenge();
  const Proof proof =
      prove(keyFor(self, said), kAcceptorRole, transcript(binding, hello, challenge, {}));
  return WireWriter().put(challenge).put(proof).bytes();
}

std::string makeRequest(const Endpoint& target, std::string_view hello, std::string_view challenge,
                        ConnectRequest wanted, std::string_view binding) {
  WireReader reader(challenge);
  const auto fresh = reader.get<Challenge>();
  const std::string key = target.secret + wanted.caller.password;
  if (!verify(reader.get<Proof>(), key, kAcceptorRole, transcript(binding, hello, fresh, {}))) {
    throw Error("what listens there does not know the secret, or has another WIGWAG_SECRET");
  }
  wanted.caller.secret.clear();
  wanted.caller.addresses.clear();
  const std::string body =
      WireWriter().put(wanted.purpose).put(wanted.key).putString(wanted.caller.serialise()).bytes();
  const Proof proof = prove(key, kCallerRole, transcript(binding, hello, fresh, body));
  return WireWriter().put(proof).bytes() + body;
}

ConnectRequest checkRequest(const Endpoint& self, std::string_view hello,
                            std::string_view challenge, std::string_view request,
                            std::string_view binding) {
  WireReader reader(request);
  const auto proof = reader.get<Proof>();
  const auto said = WireReader(hello).get<Hello>();
  const auto fresh = WireReader(challenge).get<Challenge>();
  const std::string_view body = request.substr(sizeof proof);
  if (!verify(proof, keyFor(self, said), kCallerRole, transcript(binding, hello, fresh, body))) {
    throw Error("the caller does not know the secret");
  }
  ConnectRequest wanted;
  wanted.purpose = reader.get<Purpose>();
  wanted.key = reader.get<std::uint64_t>();
  wanted.caller = Endpoint::parse(reader.getString());
  if (wanted.purpose > Purpose::kLiveness) throw Error("it speaks another protocol");
  if (said.livenessKey != 0 &&
      (wanted.purpose != Purpose::kLiveness || wanted.key != said.livenessKey)) {
    throw Error("the caller knows only the secret of a liveness connection");
  }
  return wanted;
}

}  // namespace wigwag::detail::connect
