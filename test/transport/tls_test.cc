#include "transport/connect/tls.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <future>
#include <string>

#include "core/os/socket.h"
#include "test/transport/link_contract.h"
#include "transport/connect/handshake.h"

namespace wigwag::detail::transport {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

INSTANTIATE_TEST_SUITE_P(Tls, Links, testing::Values(throughMesh(kTls)), nameOfKind);

std::string pathOf(const char* file) { return std::string(WIGWAG_CERTIFICATES) + file; }

Options withCertificate(int rank, const char* file) {
  Options options = kTls.optionsOf(rank);
  options.tlsCertificate = pathOf(file);
  return options;
}

// Why the first gave the second up, which must not have let it in.
std::string refusalBetween(const Options& callers, const Options& acceptors) {
  TestMesh caller(callers);
  TestMesh acceptor(acceptors);
  introduce(caller, acceptor);
  mesh::Peer& peer = caller->peer(acceptor->self());
  peer.sendControl("let me in");
  const mesh::Loss loss = caller.awaitLoss(peer);
  EXPECT_EQ(loss.kind, mesh::Loss::Kind::kUnreachable);
  EXPECT_EQ(acceptor.connections(), 0);
  return loss.detail;
}

TEST(Tls, RefusesARankThatKnowsTheSecretButHasNoGoodCertificate) {
  const Options good = kTls.optionsOf(0);
  Options plain = kTwoHosts.optionsOf(1);
  plain.timeout = std::chrono::seconds(1);
  const auto attempt = [](const Options& caller, const Options& acceptor) {
    return std::async(std::launch::async, refusalBetween, caller, acceptor);
  };
  std::array results{attempt(good, withCertificate(1, "stranger.pem")),
                     attempt(withCertificate(1, "stranger.pem"), good),
                     attempt(good, withCertificate(1, "expired.pem")), attempt(plain, good),
                     attempt(good, plain)};
  EXPECT_THAT(results[0].get(),
              AllOf(HasSubstr("certificate verify failed"), HasSubstr("WIGWAG_TLS_AUTHORITY")));
  EXPECT_THAT(results[1].get(), HasSubstr("unknown ca"));
  EXPECT_THAT(results[2].get(), HasSubstr("expired"));
  EXPECT_THAT(results[3].get(), HasSubstr("tried 127.0.0.1"));
  EXPECT_THAT(results[4].get(), HasSubstr("TLS"));
}

TEST(Tls, NamesTheSettingThatIsWrong) {
  const auto expectError = [](std::string Options::* field, const std::string& value,
                              const char* text) {
    Options options = withCertificate(0, "rank.crt");
    options.tlsKey = pathOf("rank.key");
    EXPECT_TRUE(connect::Tls::load(options));
    options.*field = value;
    EXPECT_THAT([&] { connect::Tls::load(options); }, ThrowsMessage<SetupError>(HasSubstr(text)));
  };
  expectError(&Options::tlsCertificate, "", "WIGWAG_TLS_CERTIFICATE");
  expectError(&Options::tlsCertificate, pathOf("missing"), "No such file");
  expectError(&Options::tlsCertificate, pathOf("rank.key"), "WIGWAG_TLS_CERTIFICATE");
  expectError(&Options::tlsKey, "", "WIGWAG_TLS_KEY");
  expectError(&Options::tlsKey, pathOf("stranger.key"), "WIGWAG_TLS_KEY");
  expectError(&Options::tlsKey, pathOf("locked.key"), "passphrase");
  expectError(&Options::tlsAuthority, "", "WIGWAG_TLS_AUTHORITY");
  expectError(&Options::tlsAuthority, pathOf("rank.key"), "WIGWAG_TLS_AUTHORITY");
}

// Two ends that have shaken hands.
struct Session {
  Session() {
    const auto tls = connect::Tls::load(kTls.optionsOf(0));
    auto [near, far] = connectedSockets();
    caller = tls->secure(std::move(near), connect::Tls::Side::kCaller);
    acceptor = tls->secure(std::move(far), connect::Tls::Side::kAcceptor);
    std::array<std::byte, 1> byte{};
    const Bytes greeting = byte;
    for (bool isSent = false; acceptor->read(byte) == 0; poll(nullptr, 0, 1)) {
      isSent = isSent || caller->write({&greeting, 1}) == 1;
    }
  }

  std::unique_ptr<connect::SocketStream> caller;
  std::unique_ptr<connect::SocketStream> acceptor;
};

TEST(Tls, HidesBytesAndNoticesAChangedOne) {
  const Session session;
  const std::string words = "the gradients of layer 7";
  const Bytes buffer = std::as_bytes(std::span(words));
  ASSERT_EQ(session.caller->write({&buffer, 1}), words.size());
  const os::FileDescriptor& socket = session.acceptor->socket();
  std::string record(1000, '\0');
  os::pollUntil(socket, POLLIN, deadlineAfter(kTestTimeout));
  record.resize(os::receiveSome(socket, record.data(), record.size()).value());
  ASSERT_GT(record.size(), words.size());
  EXPECT_THAT(record, Not(HasSubstr("gradients")));

  record[10] ^= 1;
  os::sendSome(session.caller->socket(), record.data(), record.size());
  os::pollUntil(socket, POLLIN, deadlineAfter(kTestTimeout));
  std::array<std::byte, 100> target{};
  EXPECT_THAT([&] { session.acceptor->read(target); },
              ThrowsMessage<connect::StreamEnded>(HasSubstr("TLS")));
}

TEST(Tls, AProofHoldsOnlyInTheSessionThatItWasMadeIn) {
  const Session one;
  const Session other;
  const connect::Endpoint target = connect::Endpoint::ofThisRank({});
  const std::string hello = connect::makeHello(target);
  const std::string challenge = connect::answerHello(target, hello, one.acceptor->binding());
  EXPECT_THROW(connect::makeRequest(target, hello, challenge, {}, other.caller->binding()), Error);
  const std::string request =
      connect::makeRequest(target, hello, challenge, {}, one.caller->binding());
  EXPECT_NO_THROW(
      connect::checkRequest(target, hello, challenge, request, one.acceptor->binding()));
  EXPECT_THROW(connect::checkRequest(target, hello, challenge, request, other.acceptor->binding()),
               Error);
}

}  // namespace
}  // namespace wigwag::detail::transport
