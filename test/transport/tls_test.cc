#include "transport/connect/tls.h"

#include <fcntl.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/ioctl.h>
#include <sys/stat.h>

#include <array>
#include <filesystem>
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

TEST(Tls, TakesUpFilesThatWereRenewedWhileTheJobRan) {
  namespace fs = std::filesystem;
  const fs::path folder = fs::temp_directory_path() / ("wigwag-tls-" + std::to_string(getpid()));
  fs::create_directories(folder);
  const auto install = [&](const char* file, const std::string& path) {
    fs::copy_file(pathOf(file), path, fs::copy_options::overwrite_existing);
  };
  for (const auto& [field, outdated, renewed] :
       {std::tuple(&Options::tlsCertificate, "expired.pem", "rank.pem"),
        std::tuple(&Options::tlsAuthority, "other-authority.crt", "authority.crt")}) {
    for (const std::array isOutdated : {std::array{true, false}, {false, true}, {true, true}}) {
      const std::string path = folder / "renewed";
      install(outdated, path);
      std::array options{kTls.optionsOf(0), kTls.optionsOf(1)};
      for (const int side : {0, 1}) {
        if (isOutdated[side]) options[side].*field = path;
      }
      TestMesh caller(options[0]);
      TestMesh acceptor(options[1]);
      introduce(caller, acceptor);
      install(renewed, path);
      EXPECT_NO_THROW(caller.awaitLink(caller->peer(acceptor->self()))) << outdated;
    }
  }
  fs::remove_all(folder);
}

// A pipe with no writer stands for a file server that does not answer.
TEST(Tls, GoesOnWhileItsFilesCannotBeRead) {
  namespace fs = std::filesystem;
  const fs::path path = fs::temp_directory_path() / ("wigwag-tls-pipe-" + std::to_string(getpid()));
  fs::copy_file(pathOf("rank.pem"), path, fs::copy_options::overwrite_existing);
  Options options = kTls.optionsOf(1);
  options.tlsCertificate = path;
  TestMesh acceptor(options);
  TestMesh refused(withCertificate(0, "expired.pem"));
  TestMesh caller(kTls.optionsOf(0));
  introduce(refused, acceptor);
  introduce(caller, acceptor);
  fs::remove(path);
  ASSERT_EQ(mkfifo(path.c_str(), 0600), 0);
  mesh::Peer& unreachable = refused->peer(acceptor->self());
  unreachable.connectControl();
  EXPECT_THAT(refused.awaitLoss(unreachable).detail, HasSubstr("expired"));
  EXPECT_NO_THROW(caller.awaitLink(caller->peer(acceptor->self())));
  const int writer = open(path.c_str(), O_WRONLY);  // it returns only since a read is under way
  fs::remove(path);
  close(writer);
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
  explicit Session(std::uint64_t recordsPerKey = connect::Tls::kRecordsPerKey) {
    const auto tls = connect::Tls::load(kTls.optionsOf(0));
    auto [near, far] = connectedSockets();
    caller = tls->secure(std::move(near), connect::Tls::Side::kCaller, recordsPerKey);
    acceptor = tls->secure(std::move(far), connect::Tls::Side::kAcceptor, recordsPerKey);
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

TEST(Tls, ChangesItsKeyAfterSoManyRecords) {
  // A header, a type and a tag, around one byte or the five of a KeyUpdate.
  constexpr int kRecordBytes = 23;
  constexpr int kKeyUpdateBytes = 27;
  const Session session(/*recordsPerKey=*/3);
  for (int record = 0; record < 10; ++record) {
    const Data sent = patternOf(record, 1);
    const Bytes buffer = sent;
    ASSERT_EQ(session.acceptor->write({&buffer, 1}), 1);
    const int expected = kRecordBytes + (record > 0 && record % 3 == 0 ? kKeyUpdateBytes : 0);
    int arrived = 0;
    pollUntilTrue([&] {
      return ioctl(session.caller->socket().get(), FIONREAD, &arrived) != 0 || arrived >= expected;
    });
    EXPECT_EQ(arrived, expected);
    Data got(1);
    ASSERT_EQ(session.caller->read(got), 1);
    EXPECT_EQ(got, sent);
  }
}

// Otherwise two ends that change their keys at once would wait for each other.
TEST(Tls, ReadsWhileAChangeOfKeyWaitsForRoom) {
  const Session session(/*recordsPerKey=*/1);
  const Data sent = patternOf(3, 1);
  const Bytes buffer = sent;
  const os::FileDescriptor& socket = session.caller->socket();
  ASSERT_EQ(session.acceptor->write({&buffer, 1}), 1);
  os::pollUntil(socket, POLLIN, deadlineAfter(kTestTimeout));
  const Data filler(1 << 20);  // which the acceptor never reads
  do {
    while (os::sendSome(socket, filler.data(), filler.size()) > 0) {
    }
  } while (session.caller->write({&buffer, 1}) > 0);
  Data got(1);
  EXPECT_EQ(session.caller->read(got), 1);
  EXPECT_EQ(got, sent);
}

// Small records, so that a socket is often full just when a key is changed.
TEST(Tls, ChangesKeysWhileBothSocketsAreFull) {
  const Session session(/*recordsPerKey=*/1);
  const std::array ends{session.caller.get(), session.acceptor.get()};
  for (const connect::SocketStream* end : ends) {
    const int least = 1;
    setsockopt(end->socket().get(), SOL_SOCKET, SO_SNDBUF, &least, sizeof least);
  }
  const std::array sent{patternOf(1, 200'000), patternOf(2, 200'000)};
  std::array got{Data(sent[1].size()), Data(sent[0].size())};
  std::array<Bytes, 2> unsent{sent[0], sent[1]};
  std::array<std::span<std::byte>, 2> unfilled{got[0], got[1]};
  pollUntilTrue([&] {
    for (const int side : {0, 1}) {
      for (std::size_t taken = 1; taken > 0; unsent[side] = unsent[side].subspan(taken)) {
        const Bytes record = unsent[side].first(std::min<std::size_t>(unsent[side].size(), 100));
        taken = ends[side]->write({&record, 1});
      }
    }
    for (const int side : {0, 1}) {
      for (std::size_t bytes = 1; bytes > 0 && !unfilled[side].empty();
           unfilled[side] = unfilled[side].subspan(bytes))
        bytes = ends[side]->read(unfilled[side]);
    }
    return unfilled[0].empty() && unfilled[1].empty();
  });
  EXPECT_TRUE(same(got[0], sent[1]) && same(got[1], sent[0]));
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
