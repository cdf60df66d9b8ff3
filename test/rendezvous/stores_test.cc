#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <wigwag/store.h>

#include <fstream>

#include "core/os/socket.h"
#include "rendezvous/stores/resp.h"
#include "rendezvous/stores/store_connection.h"
#include "test/rendezvous/fixtures.h"
#include "test/support/ranks.h"
#include "test/support/test_clock.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using testing::HasSubstr;

void checkLimits(Store& store) {
  EXPECT_THROW(store.set(std::string(1025, 'k'), ""), ArgumentError);
  EXPECT_THROW(store.get(std::string(1025, 'k')), ArgumentError);
  EXPECT_THROW(store.set("k", std::string((8 << 20) + 1, 'v')), ArgumentError);
  EXPECT_EQ(store.get("k"), std::nullopt);
}

TEST(MemoryStore, KeepsTheContract) {
  MemoryStore store;
  checkStoreContract(store, store);
}

TEST(PrefixStore, KeepsSimultaneousBootstrapsApart) {
  const auto store = std::make_shared<MemoryStore>();
  runThreads(9, [&](int index) {
    const int group = index / 3;
    bootstrapAndCheck(std::make_shared<PrefixStore>(std::to_string(group), store), index % 3, 3,
                      group);
  });
  PrefixStore("job", store).set("key", "value");
  EXPECT_EQ(store->get("job/key"), "value");
  EXPECT_THROW(PrefixStore("job", nullptr), ArgumentError);
}

TEST(FileStore, KeepsTheContract) {
  const ScratchDirectory scratch;
  FileStore one(scratch.path() + "/not/yet/there/");
  FileStore other(scratch.path() + "/not/yet/there");
  checkStoreContract(one, other);
  checkLimits(one);
}

TEST(FileStore, ServesOneRunAfterAnother) {
  const ScratchDirectory scratch;
  for (const int size : {3, 3, 2, 4}) {
    runThreads(size, [&](int rank) {
      bootstrapAndCheck(std::make_shared<FileStore>(scratch.path() + "/store"), rank, size, size);
    });
  }
}

TEST(FileStore, HidesItsValuesFromOtherUsers) {
  const ScratchDirectory scratch;
  FileStore(scratch.path() + "/store").set("a", "secret");
  for (const char* name : {"/store", "/store/key-a"}) {
    struct stat status{};
    ASSERT_EQ(stat((scratch.path() + name).c_str(), &status), 0);
    EXPECT_EQ(status.st_mode & 077, 0U) << name;
  }
}

TEST(FileStore, SaysWhyItCannotUseAPath) {
  const ScratchDirectory scratch;
  const std::string file = scratch.path() + "/file";
  std::ofstream(file) << "text";
  EXPECT_THAT(setupErrorOf([&] { FileStore{file}; }).what(), HasSubstr(file + ": Not a directory"));
  EXPECT_THROW(FileStore(""), ArgumentError);
}

TEST(FileStore, ReportsTheLimitOnFileSizeWithoutASignal) {
  const ScratchDirectory scratch;
  FileStore store(scratch.path());
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit low{1 << 20, usual.rlim_max};
  setrlimit(RLIMIT_FSIZE, &low);
  EXPECT_THROW(store.set("a", std::string(2 << 20, 'v')), ResourceError);
  setrlimit(RLIMIT_FSIZE, &usual);
}

class Redis : public testing::Test {
 protected:
  void SetUp() override {
    try {
      detail::stores::requireHiredis();
    } catch (const SetupError& error) {
      GTEST_SKIP() << error.what();
    }
    if (Program({"redis-server", "--version"}).finish().status != 0) {
      GTEST_SKIP() << "redis-server is not installed";
    }
  }

  void startServer(const std::string& password = {}) {
    server_.emplace(std::vector<std::string>{"redis-server", "--bind", "127.0.0.1", "--port",
                                             std::to_string(port_), "--save", "", "--dir",
                                             scratch_.path(), "--requirepass", password});
  }

  const SparePort port_;
  const ScratchDirectory scratch_;
  std::optional<Program> server_;
};

TEST_F(Redis, KeepsTheContract) {
  startServer();
  RedisStore one("127.0.0.1", port_, "", withTimeout());
  RedisStore other("localhost", port_, "", withTimeout());
  checkStoreContract(one, other);
  checkLimits(one);
}

TEST_F(Redis, ServesTwoJobsAtOnceAndOneAfterAnother) {
  startServer("open sesame");
  runThreads(6, [&](int index) {
    const auto redis =
        std::make_shared<RedisStore>("127.0.0.1", port_, "open sesame", withTimeout());
    const auto job = std::make_shared<PrefixStore>(index < 3 ? "a" : "b", redis);
    for (int i = 0; i < 3; ++i) bootstrapAndCheck(job, index % 3, 3, index / 3 + i);
  });
}

TEST_F(Redis, ReportsAWrongOrMissingPassword) {
  startServer("open sesame");
  for (const char* password : {"", "wrong"}) {
    EXPECT_THAT(
        setupErrorOf([&] { RedisStore("127.0.0.1", port_, password, withTimeout()); }).what(),
        HasSubstr(*password == '\0' ? "NOAUTH" : "refused AUTH"));
  }
}

TEST_F(Redis, ConnectsAgainAndRaisesNoSignalWhenTheServerGoes) {
  useTestClock();
  startServer();
  RedisStore store("127.0.0.1", port_, "", withTimeout());
  Options options = withTimeout();
  options.interruptCheck = [&] {  // the timeout comes once it waits for a server that has gone
    if (!server_) advanceClock(1min);
  };
  RedisStore givesUp("127.0.0.1", port_, "", options);
  server_.reset();
  EXPECT_THAT(setupErrorOf([&] { givesUp.set("a", bytesOf(0, 4 << 20)); }).what(),
              HasSubstr("Connection refused"));
  startServer();
  store.set("a", "again");
  EXPECT_EQ(store.get("a"), "again");
}

TEST_F(Redis, RefusesRepliesThatAreMalformedOrTooLong) {
  for (const char* start : {"*2000000000\r\n", "HTTP/1.1 400", "$-7\r\n", "$2000000000\r\n"}) {
    bool first = true;
    const auto bytes = [&] {
      return std::exchange(first, false) ? std::string(start) : std::string(1 << 20, 'x');
    };
    EXPECT_THROW(detail::stores::readRedisReply(bytes), detail::stores::StoreUnreachable) << start;
  }
}

}  // namespace
}  // namespace wigwag::test
