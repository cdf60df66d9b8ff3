#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>
#include <wigwag/store.h>

#include <atomic>
#include <future>
#include <thread>

#include "core/os/socket.h"
#include "core/wire.h"
#include "rendezvous/stores/store_client.h"
#include "rendezvous/stores/store_connection.h"
#include "rendezvous/stores/store_limits.h"
#include "rendezvous/stores/store_protocol.h"
#include "rendezvous/stores/store_server.h"
#include "test/rendezvous/fixtures.h"
#include "test/rendezvous/stopped_clock.h"
#include "test/support/log_lines.h"
#include "test/support/processes.h"
#include "test/support/test_clock.h"

namespace wigwag::detail::rendezvous {
namespace {

using namespace std::chrono_literals;
using namespace test;
using testing::HasSubstr;
using testing::Not;

constexpr auto kClient = TcpStore::Role::kClient;
constexpr auto kServer = TcpStore::Role::kServer;
constexpr const char* kLoopback = "127.0.0.1";

Options withSecret(std::string secret) {
  Options options = withTimeout();
  options.secret = std::move(secret);
  return options;
}

// One end of a connection, for a test that speaks the protocol by itself.
struct RawEnd {
  explicit RawEnd(os::FileDescriptor socket) : connection(std::move(socket)) {}

  static RawEnd dial(std::uint16_t port) {
    return RawEnd(os::startConnect(os::SocketAddress::loopback(AF_INET, port)));
  }

  static RawEnd accept(const os::FileDescriptor& listener) {
    EXPECT_TRUE(os::pollUntil(listener, POLLIN, deadlineAfter(60s)));
    return RawEnd(os::tryAccept(listener));
  }

  template <class T>
  void send(const T& value) {
    connection.send(WireWriter().put(value).bytes(), waiter);
  }

  template <class T>
  T receive() {
    return connection.receive<T>(waiter);
  }

  void logIn() {
    stores::StoreCredentials credentials;
    credentials.proof =
        crypto::prove("", stores::kClientRole,
                      stores::transcriptOf(receive<stores::StoreGreeting>(), credentials));
    send(credentials);
    ASSERT_EQ(receive<stores::StoreAuthResult>().type, stores::StoreMessageType::kDone);
  }

  void expectToBeDropped() {
    EXPECT_THROW(receive<char>(), stores::StoreUnreachable);
    EXPECT_FALSE(waiter.expired());
  }

  stores::StoreConnection connection;
  Waiter waiter = stores::storeWaiter(withTimeout());
};

TEST(TcpStore, KeepsTheContractOverBothFamilies) {
  for (const char* host : {kLoopback, "::1"}) {
    if (!os::tryListen(*os::SocketAddress::parse(host, 0)))
      GTEST_SKIP() << "this host has no " << host;
    TcpStore server(host, 0, kServer, withTimeout());
    TcpStore client(host, server.port(), kClient, withTimeout());
    checkStoreContract(server, client);
    EXPECT_THROW(client.set("k", std::string((8 << 20) + 1, 'v')), ArgumentError);
    EXPECT_THROW(server.get(std::string(1025, 'k')), ArgumentError);
  }
}

TEST(TcpStore, ListensOnlyOnLoopbackWhenThatIsItsHost) {
  for (const char* host : {kLoopback, "localhost", "LocalHost"}) {
    for (const os::FileDescriptor& listener : stores::listenAs(host, 0)) {
      EXPECT_TRUE(os::localAddress(listener).isLoopback()) << host;
    }
  }
}

TEST(TcpStore, CanBeMadeAgainAndAgainOnOnePortByAnyRank) {
  for (const int owner : {0, 2}) {
    const SparePort port;
    std::atomic<int> begun = 0;
    runThreads(4, [&](int rank) {
      for (int i = 0; i < 15; ++i) {
        // Each rank in turn is the last to begin.
        if (rank == i % 4) test::waitUntil([&] { return begun == 4 * i + 3; });
        ++begun;
        const auto role = rank == owner ? kServer : kClient;
        bootstrapAndCheck(std::make_shared<TcpStore>(kLoopback, port, role, withTimeout()), rank, 4,
                          i, withTimeout(), 2 + i % 2);
      }
    });
  }
}

TEST(TcpStore, StaysForAClientThatIsStillReading) {
  const StoppedClock clock;
  std::optional<TcpStore> server(std::in_place, kLoopback, 0, kServer, withTimeout());
  std::optional<TcpStore> client(std::in_place, kLoopback, server->port(), kClient, withTimeout());
  server->set("last", "word");
  const auto address = os::SocketAddress::loopback(AF_INET, server->port());
  auto closed = std::async(std::launch::async, [&] { server.reset(); });
  test::waitUntil(
      [&] { return static_cast<bool>(os::tryListen(address)); });  // it has begun to close
  clock.advance(200ms);
  EXPECT_EQ(client->get("last"), "word");
  EXPECT_EQ(closed.wait_for(0s), std::future_status::timeout);
  EXPECT_EQ(client->get("last"), "word");
  client.reset();
}

TEST(TcpStore, DoesNotStayForEverForAClientThatKeepsAsking) {
  useTestClock();
  std::optional<TcpStore> server(std::in_place, kLoopback, 0, kServer, withTimeout(300ms));
  TcpStore client(kLoopback, server->port(), kClient, withTimeout());
  server->set("last", "word");
  const std::jthread closer([&] { server.reset(); });
  const SetupError error = setupErrorOf([&] {
    while (client.get("last")) advanceClock(5ms);
  });
  EXPECT_THAT(error.what(), HasSubstr("is gone"));
}

TEST(TcpStore, WarnsWhileItCannotConnect) {
  const LogLines log;
  const SparePort port;
  std::optional<TcpStore> server;
  const std::jthread lateServer([&] {
    waitUntil([&] { return !log.get().empty(); });
    server.emplace(kLoopback, port, kServer, withTimeout(60s));
  });
  Options options = withTimeout(60s);
  options.stallWarning = 100ms;
  const TcpStore client(kLoopback, port, kClient, options);
  EXPECT_THAT(log.get(), testing::ElementsAre(
                             HasSubstr("to reach the store at 127.0.0.1:" + std::to_string(port) +
                                       " (Connection refused)"),
                             HasSubstr("the stall has ended")));
}

TEST(TcpStore, SaysWhyItCannotConnectOrListen) {
  const SparePort port;
  const std::string address = "127.0.0.1:" + std::to_string(port);
  const auto connect = [&] { TcpStore(kLoopback, port, kClient, withTimeout(300ms)); };
  EXPECT_THAT(setupErrorOf(connect).what(),
              HasSubstr(address + " could not be reached within 0.3 s (Connection refused)"));

  const os::FileDescriptor silent = os::tryListen(os::SocketAddress::loopback(AF_INET, port));
  EXPECT_THAT(setupErrorOf(connect).what(), HasSubstr("it did not answer"));
  EXPECT_THAT(setupErrorOf([&] { TcpStore(kLoopback, port, kServer, withTimeout()); }).what(),
              HasSubstr(address + ": Address already in use"));
  EXPECT_THROW(TcpStore(kLoopback, 0, kClient, withTimeout()), ArgumentError);
  EXPECT_THROW(TcpStore("", port, kServer, withTimeout()), ArgumentError);
}

TEST(TcpStore, CanBeInterruptedWhileItWaitsForTheServer) {
  const SparePort port;
  Options options = withTimeout();
  options.interruptCheck = [] { throw std::logic_error("Ctrl-C"); };
  EXPECT_THROW(TcpStore(kLoopback, port, kClient, options), std::logic_error);
  const os::FileDescriptor silent = os::tryListen(os::SocketAddress::loopback(AF_INET, port));
  EXPECT_THROW(TcpStore(kLoopback, port, kClient, options), std::logic_error);
}

TEST(TcpStore, AdmitsOnlyClientsWithItsSecret) {
  TcpStore server(kLoopback, 0, kServer, withSecret("right"));
  TcpStore open(kLoopback, 0, kServer, withSecret(""));
  for (const auto& [port, secret] :
       {std::pair{server.port(), ""}, std::pair{server.port(), "wrong"},
        std::pair{open.port(), "right"}}) {
    EXPECT_THAT(
        setupErrorOf([&] { TcpStore(kLoopback, port, kClient, withSecret(secret)); }).what(),
        HasSubstr("WIGWAG_SECRET"));
  }
  TcpStore(kLoopback, server.port(), kClient, withSecret("right")).set("a", "b");
  EXPECT_EQ(server.get("a"), "b");
}

TEST(TcpStore, GivesAnImpostorNothingThatItCanUse) {
  const StoppedClock clock;  // the client would hang up on a slow handshake
  const std::string secret = "not for the wire";
  const os::FileDescriptor listener = os::tryListen(os::SocketAddress::loopback(AF_INET, 0));
  const std::uint16_t port = os::localAddress(listener).port();
  auto client = std::async(std::launch::async, [&] {
    return setupErrorOf([&] { TcpStore(kLoopback, port, kClient, withSecret(secret)); });
  });
  RawEnd impostor = RawEnd::accept(listener);
  impostor.send(stores::StoreGreeting{});
  const auto credentials = impostor.receive<stores::StoreCredentials>();
  EXPECT_THAT(WireWriter().put(credentials).bytes(), Not(HasSubstr(secret)));
  impostor.send(stores::StoreAuthResult{stores::StoreMessageType::kDone, credentials.proof});
  EXPECT_THAT(client.get().what(), HasSubstr("does not share this rank's secret"));

  const TcpStore server(kLoopback, 0, kServer, withSecret(secret));
  RawEnd replay = RawEnd::dial(server.port());
  replay.receive<stores::StoreGreeting>();
  replay.send(credentials);
  EXPECT_EQ(replay.receive<stores::StoreAuthResult>().type, stores::StoreMessageType::kWrongSecret);
  replay.expectToBeDropped();
}

TEST(TcpStore, ServesRanksAmongSilentStrayAndStuckClients) {
  const auto server = std::make_shared<TcpStore>(kLoopback, 0, kServer, withTimeout());
  server->set("long", bytesOf(0, 8 << 20));
  RawEnd notReading = RawEnd::dial(server->port());
  notReading.logIn();
  notReading.connection.send(stores::encodeStoreMessage(stores::StoreMessageType::kGet, "long"),
                             notReading.waiter);
  RawEnd stalled = RawEnd::dial(server->port());
  stalled.logIn();
  stalled.send(stores::StoreHeader{stores::StoreMessageType::kSet, 1, 1000});

  RawEnd browser = RawEnd::dial(server->port());
  browser.receive<stores::StoreGreeting>();
  browser.connection.send("GET / HTTP/1.1\r\n\r\n", browser.waiter);
  browser.expectToBeDropped();

  RawEnd oldest = RawEnd::dial(server->port());
  oldest.receive<stores::StoreGreeting>();
  std::vector<os::FileDescriptor> silent(200);
  for (auto& socket : silent)
    socket = os::startConnect(os::SocketAddress::loopback(AF_INET, server->port()));

  runThreads(3, [&](int rank) {
    bootstrapAndCheck(
        rank == 0 ? server
                  : std::make_shared<TcpStore>(kLoopback, server->port(), kClient, withTimeout()),
        rank, 3);
  });
  oldest.expectToBeDropped();
}

TEST(TcpStore, SetsTheOnDisconnectKeysThatAClientHasNotCancelled) {
  TcpStore server(kLoopback, 0, kServer, withTimeout());
  {
    stores::StoreClient client(stores::StoreAddress(kLoopback, server.port()), withTimeout());
    for (std::size_t key = 0; key <= stores::kMaxOnDisconnectKeys; ++key)
      client.setOnDisconnect(std::to_string(key), "x");
    client.cancelOnDisconnect("0");
    client.setOnDisconnect("last", "word");
    EXPECT_FALSE(server.get("last"));
  }
  test::waitUntil([&] { return server.get("last").has_value(); });
  EXPECT_EQ(server.get("last"), "word");
  EXPECT_EQ(server.get("1"), "x");
  EXPECT_FALSE(server.get("0"));
  EXPECT_FALSE(server.get(std::to_string(stores::kMaxOnDisconnectKeys))) << "it was one too many";
}

TEST(TcpStore, DropsAClientThatBreaksALimit) {
  TcpStore server(kLoopback, 0, kServer, withTimeout());
  for (const stores::StoreHeader header :
       {stores::StoreHeader{stores::StoreMessageType::kSet, 1, (8 << 20) + 1},
        {stores::StoreMessageType::kSet, 1025, 0},
        {stores::StoreMessageType::kSet, 0xffffffff, 0xffffffff},
        {stores::StoreMessageType::kGet, 1, 1},
        {stores::StoreMessageType::kSetOnDisconnect, 1, 1025},
        {stores::StoreMessageType::kDone, 0, 0}}) {
    RawEnd client = RawEnd::dial(server.port());
    client.logIn();
    client.send(header);
    client.expectToBeDropped();
  }
}

TEST(TcpStore, BelievesNoLengthFromItsServer) {
  const StoppedClock clock;  // the client would hang up on a slow handshake
  const os::FileDescriptor listener = os::tryListen(os::SocketAddress::loopback(AF_INET, 0));
  const std::uint16_t port = os::localAddress(listener).port();
  auto client = std::async(std::launch::async, [&] {
    return setupErrorOf([&] { TcpStore(kLoopback, port, kClient, withTimeout()).get(""); });
  });
  RawEnd server = RawEnd::accept(listener);
  server.send(stores::StoreGreeting{});
  const std::string transcript =
      stores::transcriptOf({}, server.receive<stores::StoreCredentials>());
  server.send(stores::StoreAuthResult{stores::StoreMessageType::kDone,
                                      crypto::prove("", stores::kServerRole, transcript)});
  server.send(stores::StoreHeader{stores::StoreMessageType::kDone, 0, 0xffffffff});
  EXPECT_THAT(client.get().what(), HasSubstr("malformed"));
}

TEST(TcpStore, HoldsNoMoreThanItsCapacity) {
  stores::StoreTable table(1000);
  EXPECT_TRUE(table.set("a", std::string(600, 'x')));
  EXPECT_FALSE(table.set("b", std::string(600, 'x')));
  EXPECT_FALSE(table.get("b"));
  EXPECT_TRUE(table.set("a", ""));
  EXPECT_TRUE(table.set("b", std::string(600, 'x')));
}

TEST(TcpStore, NamesTheLimitWhenItsServerRunsOutOfDescriptors) {
  std::vector<os::FileDescriptor> listeners = stores::listenAs(kLoopback, 0);
  const os::SocketAddress address = os::localAddress(listeners[0]);
  stores::StoreServer server(std::move(listeners), withTimeout());
  const auto client = os::FileDescriptor::open(
      "socket", [] { return socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0); });

  rlimit usual{};
  getrlimit(RLIMIT_NOFILE, &usual);
  const rlimit low{3, usual.rlim_max};
  setrlimit(RLIMIT_NOFILE, &low);
  const int connected = connect(client.get(), address.data(), address.size());
  std::exception_ptr error;
  test::waitUntil([&] {
    try {
      server.get("a");
    } catch (...) {
      error = std::current_exception();
    }
    return error != nullptr;
  });
  setrlimit(RLIMIT_NOFILE, &usual);
  ASSERT_EQ(connected, 0);
  ASSERT_TRUE(error);
  EXPECT_THAT([&] { std::rethrow_exception(error); },
              testing::ThrowsMessage<ResourceError>(HasSubstr("ulimit -n")));
}

TEST(TcpStore, IsNotDisturbedByAForkedChild) {
  std::optional<TcpStore> server(std::in_place, kLoopback, 0, kServer, withTimeout());
  std::optional<TcpStore> client(std::in_place, kLoopback, server->port(), kClient, withTimeout());
  const pid_t child = fork();
  if (child == 0) {
    client.reset();
    server.reset();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  client->set("a", "b");
  EXPECT_EQ(server->get("a"), "b");
}

}  // namespace
}  // namespace wigwag::detail::rendezvous
