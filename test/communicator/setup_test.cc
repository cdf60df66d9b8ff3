// What set-up leaves in a store, and what it learns about the host.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <filesystem>
#include <fstream>

#include "communicator/context.h"
#include "communicator/group.h"
#include "communicator/setup/peer_info.h"
#include "core/mutex.h"
#include "test/rendezvous/fixtures.h"
#include "test/support/processes.h"
#include "transport/connect/handshake.h"

namespace wigwag::test {
namespace {

using detail::Oversubscription;
using detail::connect::Endpoint;

// Keeps every value that it was ever given, as torch's FileStore does.
class RecordingStore final : public Store {
 public:
  void set(const std::string& key, const std::string& value) override {
    values_.set(key, value);
    const detail::MutexLock lock(mutex_);
    history_ += value;
  }

  std::optional<std::string> get(const std::string& key) override { return values_.get(key); }

  std::string history() {
    const detail::MutexLock lock(mutex_);
    return history_;
  }

 private:
  MemoryStore values_;
  detail::Mutex mutex_;
  std::string history_ WIGWAG_GUARDED_BY(mutex_);
};

// Whether the handshake of `acceptor` lets in a caller that knows it as `known`.
bool admitsCaller(const Endpoint& acceptor, const Endpoint& known) try {
  using namespace detail::connect;
  const std::string hello = makeHello(known);
  const std::string challenge = answerHello(acceptor, hello);
  checkRequest(acceptor, hello, challenge, makeRequest(known, hello, challenge, {}));
  return true;
} catch (const Error&) {
  return false;
}

TEST(SetUp, PutsNoSecretIntoTheStoreThatAdmitsARank) {
  const auto store = std::make_shared<RecordingStore>();
  runThreads(3, [&](int rank) {
    Communicator world(store, rank, 3, place(testOptions(), Placement::kUnevenHosts, rank));
    world.barrier();
    const auto& group = detail::communicator::Group::of(world);
    const Endpoint self = group.context().mesh().self();
    EXPECT_EQ(store->history().find(self.secret), std::string::npos);
    EXPECT_TRUE(admitsCaller(self, group.roster().member(rank)));
  });
}

TEST(SetUp, CanBeTriedAgainOnOnePortAfterItsFirstRoundHasFailed) {
  const SparePort port;
  runThreads(4, [&](int rank) {
    const auto form = [&] {
      const auto role = rank == 0 ? TcpStore::Role::kServer : TcpStore::Role::kClient;
      const Communicator world(std::make_shared<TcpStore>("127.0.0.1", port, role, testOptions()),
                               rank, 4, testOptions());
    };
    const auto context = detail::communicator::Context::forThisThread(testOptions());
    for (int turn = 0; turn < 10; ++turn) {
      const auto all = context->budget().grant(0, rank == 2 ? context->budget().left() : 0, 1);
      EXPECT_THAT(form, testing::ThrowsMessage<Error>(testing::HasSubstr("WIGWAG_MEMORY_LIMIT")));
    }
    form();
  });
}

TEST(SetUp, RaisesTheSoftLimitOnDescriptors) {
  RankProcesses process(1, Placement::kOneHost, [&](Communicator&) {
    rlimit limit{64, 512};
    ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
    const Communicator world(std::make_shared<MemoryStore>(), 0, 1, testOptions());
    getrlimit(RLIMIT_NOFILE, &limit);
    EXPECT_EQ(limit.rlim_cur, 512);
  });
  process.joinAllBut();
}

// A folder that stands for "/".
class ControlGroups : public testing::Test {
 protected:
  void write(const std::string& file, const std::string& text) const {
    const std::filesystem::path path = root_.path() + file;
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text;
  }

  detail::os::CpuQuota quotaOf(const std::string& group) const {
    write("/proc/self/cgroup", "1:cpu:/elsewhere\n0::" + group + "\n");
    return detail::os::cpuQuota(root_.path());
  }

  // For ranks in these groups, on a host with this many cores.
  Oversubscription ofFirst(const std::vector<std::string>& groups, int cores = 64) const {
    std::vector<detail::setup::PeerInfo> infos;
    for (const std::string& group : groups) {
      infos.emplace_back().quota = quotaOf(group);
      for (int core = 0; core < cores; ++core) CPU_SET(core, &infos.back().cores);
    }
    return oversubscriptionOf(infos, infos.front());
  }

  const ScratchDirectory root_;
};

TEST_F(ControlGroups, GiveTheTightestQuotaAboveAProcess) {
  EXPECT_EQ(detail::os::cpuQuota(root_.path()).group, 0);
  write("/sys/fs/cgroup/pod/a/cpu.max", "max 100000\n");
  EXPECT_EQ(quotaOf("/pod/a").group, 0);
  write("/sys/fs/cgroup/pod/cpu.max", "250000 100000\n");
  write("/sys/fs/cgroup/pod/b/cpu.max", "25000 50000\n");
  write("/sys/fs/cgroup/cpu.max", "800000 100000\n");
  EXPECT_EQ(quotaOf("/pod/a").cores, 2.5);
  EXPECT_EQ(quotaOf("/pod/b").cores, 0.5);
  EXPECT_EQ(quotaOf("/").cores, 8);
}

TEST_F(ControlGroups, AreOversubscribedByMoreRanksThanTheirQuota) {
  for (const std::string pod : {"one", "other"})
    write("/sys/fs/cgroup/" + pod + "/cpu.max", "200000 100000\n");
  EXPECT_EQ(ofFirst({"/one/a", "/one/b", "/other", "/other"}), Oversubscription::kNone);
  EXPECT_EQ(ofFirst({"/one/a", "/one/b", "/one/b"}), Oversubscription::kQuota);
  EXPECT_EQ(ofFirst({"/one/a", "/one/b", "/one/b"}, 2), Oversubscription::kCores);
  EXPECT_EQ(ofFirst({"/free", "/free", "/free"}), Oversubscription::kNone);
}

}  // namespace
}  // namespace wigwag::test
