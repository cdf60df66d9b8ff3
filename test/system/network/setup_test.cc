// What set-up opens, whom it admits, and how it learns of a death, when the ranks are on several
// hosts or on one.

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <wigwag/wigwag.h>

#include <array>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <thread>

#include "core/wait.h"
#include "rendezvous/bootstrap/rendezvous_keys.h"
#include "test/rendezvous/fixtures.h"
#include "test/system/network/job.h"

namespace wigwag::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::ContainsRegex;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;

int ownRank() { return std::stoi(getenv("RANK")); }

// Whether any call has ever been accepted over TCP there, or anything listens now.
std::string tcpTraces(const Host& host) {
  return host.run("ss -Hltn; awk '/^Tcp: [0-9]/ && $7 > 0 {print $7}' /proc/net/snmp");
}

TEST_F(Lab, AJobOnOneHostOpensNoPortWhateverItsAddress) {
  const Host host = addHost({"10.0.0.1/24"});
  for (const char* master : {"10.0.0.1", "node"}) {
    EXPECT_THAT(run({{{&host}, {&host}, {&host}}, master, {{"LOCAL_WORLD_SIZE", ""}}}), Each("ok"));
  }
  // If a launcher says so, not even a late rank makes it open one.
  Job job{{{&host}, {&host}}, "node", {{"LOCAL_WORLD_SIZE", "2"}}};
  job.wrapper = [&](const auto& rest) {
    if (ownRank() == 1) {
      std::this_thread::sleep_for(1500ms);
      std::fputs(tcpTraces(host).c_str(), stdout);
    }
    std::fputs(Process(rest).finish().c_str(), stdout);
  };
  EXPECT_THAT(run(job), Each("ok"));
  EXPECT_EQ(tcpTraces(host), "");
}

TEST_F(Lab, TheStoreOpensItsPortWhenRanksStayAway) {
  const std::array hosts{addHost({"10.0.0.1/24"}), addHost({"10.0.0.2/24"})};
  const Job job{{{&hosts[0]}, {&hosts[0]}, {&hosts[1]}}, "10.0.0.1", {{"LOCAL_WORLD_SIZE", ""}}};
  EXPECT_THAT(run(job), Each("ok"));

  const Process occupant([&] {
    hosts[0].enter();
    const TcpStore store("10.0.0.1", 29500, TcpStore::Role::kServer, Options());
    pause();
  });
  ASSERT_TRUE(detail::waitUntil([&] { return !hosts[0].run("ss -Hltn").empty(); },
                                detail::deadlineAfter(60s)));
  Job alone{{{&hosts[0]}}, "10.0.0.1", {{"LOCAL_WORLD_SIZE", ""}, {"WORLD_SIZE", "2"}}};
  EXPECT_THAT(run(alone), Each(HasSubstr("Address already in use. Choose another MASTER_PORT")));
}

// Nothing says where the ranks are, so each store starts at its socket and opens the port late.
TEST_F(Lab, TwoJobsOfAnArrayShareAPortAndNoRank) {
  const std::array hosts{addHost({"10.0.0.1/24"}), addHost({"10.0.0.2/24"})};
  Job job{{}, "10.0.0.1", {{"LOCAL_WORLD_SIZE", ""}, {"WORLD_SIZE", "2"}}};
  for (const int rank : {0, 1}) {
    for (const std::string id : {"100", "200"}) {
      job.ranks.push_back({&hosts[rank], {{"RANK", std::to_string(rank)}, {"SLURM_JOB_ID", id}}});
    }
  }
  // Each rank 0 has a socket of its own if they spell MASTER_ADDR differently, as behind a
  // forwarded port. The two then want the port at one time.
  job.ranks[0].variables["MASTER_ADDR"] = "10.0.0.98";
  job.ranks[1].variables["MASTER_ADDR"] = "10.0.0.99";
  job.afterwards = [](Communicator& world) {
    const int id = std::stoi(getenv("SLURM_JOB_ID"));
    int sum = id;
    world.allreduce(std::span(&sum, 1));
    if (sum != 2 * id) std::fputs("a rank of the other job, but ", stdout);
  };
  EXPECT_THAT(run(job), Each("ok"));
}

TEST_F(Lab, TheStoreListensOutsideIfOnlyRankZeroIsToldLocalhost) {
  const std::array hosts{addHost({"10.0.0.1/24"}), addHost({"10.0.0.2/24"})};
  EXPECT_THAT(run({{{&hosts[0], {{"MASTER_ADDR", "localhost"}}}, {&hosts[1]}}}), Each("ok"));
}

// Two hosts, each with a home folder of its own.
class Secrets : public Lab {
 protected:
  void SetUp() override {
    Lab::SetUp();
    if (IsSkipped()) return;
    for (const char* address : {"10.0.0.1/24", "10.0.0.2/24"}) hosts_.push_back(addHost({address}));
    job_.ranks = {{&hosts_[0], {{"HOME", homes_[0].path()}}},
                  {&hosts_[1], {{"HOME", homes_[1].path()}}}};
  }

  std::string secretFile(int host) const { return homes_[host].path() + "/.config/wigwag/secret"; }

  void copySecretFile() const {
    std::filesystem::copy_file(secretFile(0), secretFile(1),
                               std::filesystem::copy_options::overwrite_existing);
  }

  // Rank 0 cannot know that a caller which it has refused was its rank 1, and would wait on.
  std::vector<std::string> runUntilRankOneEnds() {
    const ScratchDirectory folder;
    Job job = job_;
    job.wrapper = [&](const auto& rest) {
      FileStore ended(folder.path());
      if (ownRank() == 1) {
        std::fputs(Process(rest).finish().c_str(), stdout);
        return ended.set("1", "");
      }
      Options options = Options::fromEnvironment();
      options.interruptCheck = [&] { require(!ended.get("1"), "stopped"); };
      Communicator::fromEnvironment(options);
    };
    return run(job);
  }

  // Like torch's, this store admits anyone.
  std::vector<std::string> runAtAnOpenStore() {
    const ScratchDirectory folder;
    Job job = job_;
    job.wrapper = [&](const auto&) {
      Communicator world(std::make_shared<FileStore>(folder.path()), ownRank(), 2);
      checkAllreduce(world);
      std::fputs("ok", stdout);
    };
    return run(job);
  }

  static auto givesTheRemedy() {
    return ContainsRegex("same WIGWAG_SECRET[^\n]*or copy ~/.config/wigwag/secret");
  }

  const std::array<ScratchDirectory, 2> homes_;
  std::vector<Host> hosts_;
  Job job_;
};

TEST_F(Secrets, TheStoreAdmitsAnotherHostOnlyWithTheSameFile) {
  EXPECT_THAT(runUntilRankOneEnds(),
              ElementsAre(AllOf(HasSubstr("refused a caller at 10.0.0.2"), givesTheRemedy()),
                          AllOf(HasSubstr("does not share this rank's secret"), givesTheRemedy())));
  copySecretFile();
  EXPECT_THAT(run(job_), Each("ok"));
}

TEST_F(Secrets, TheVariableTakesThePlaceOfTheFile) {
  job_.variables = {{"WIGWAG_SECRET", "sesame"}};
  EXPECT_THAT(run(job_), Each("ok"));
  for (const ScratchDirectory& home : homes_) EXPECT_TRUE(std::filesystem::is_empty(home.path()));
}

TEST_F(Secrets, AreNotLeftEmptyWithoutAHome) {
  const auto namesTheFile = AllOf(HasSubstr("/gone/.config/wigwag/secret"),
                                  HasSubstr("cannot be made"), givesTheRemedy());
  job_.ranks[0].variables["HOME"] += "/gone";
  EXPECT_THAT(runUntilRankOneEnds(), ElementsAre(namesTheFile, givesTheRemedy()));
  job_.ranks[1].variables["HOME"] += "/gone";
  EXPECT_THAT(runUntilRankOneEnds()[1], namesTheFile);
}

TEST_F(Secrets, AreNotNeededOnOneHost) {
  job_.ranks[1].host = &hosts_[0];
  job_.ranks[1].variables["HOME"] += "/gone";
  // The first goes through the store's Unix socket, and the others through TCP.
  for (const auto& [master, local] :
       {std::pair{"10.0.0.1", "2"}, {"10.0.0.1", "1"}, {"127.0.0.1", "2"}}) {
    job_.master = master;
    job_.variables = {{"LOCAL_WORLD_SIZE", local}};
    EXPECT_THAT(run(job_), Each("ok"));
  }
  EXPECT_THAT(runAtAnOpenStore(), Each("ok"));
  EXPECT_TRUE(std::filesystem::is_empty(homes_[0].path()));
}

TEST_F(Secrets, AreNotAskedAtAnOpenStoreByAJobOnSeveralHosts) {
  EXPECT_THAT(runAtAnOpenStore(), Each("ok"));
  for (const ScratchDirectory& home : homes_) EXPECT_TRUE(std::filesystem::is_empty(home.path()));
}

TEST_F(Secrets, AreAskedOfAnotherHostByAJobThatWasLaunchedOnOne) {
  job_.ranks[0].variables["LOCAL_WORLD_SIZE"] = "2";
  // Any listener for other hosts would fail with another error.
  job_.ranks[0].variables["WIGWAG_INTERFACE"] = "none";
  const auto isRefused = AllOf(HasSubstr("this job is on one host"), givesTheRemedy());
  EXPECT_THAT(runAtAnOpenStore(),
              ElementsAre(AllOf(isRefused, HasSubstr("but rank 1 (")), isRefused));

  job_.ranks[0].variables.erase("WIGWAG_INTERFACE");
  copySecretFile();
  EXPECT_THAT(runAtAnOpenStore(), Each("ok"));
  job_.ranks[1].variables["HOME"] += "/gone";
  EXPECT_THAT(runAtAnOpenStore(), Each(AllOf(isRefused, HasSubstr("cannot be made"))));
  job_.variables = {{"WIGWAG_SECRET", "sesame"}};
  EXPECT_THAT(runAtAnOpenStore(), Each("ok"));
}

TEST_F(Secrets, AJobThatWasLaunchedOnOneHostOpensNoPortForARankOfAnother) {
  const ScratchDirectory folder;
  job_.variables = {{"WORLD_SIZE", "3"}};
  job_.ranks[0].variables["LOCAL_WORLD_SIZE"] = "3";
  job_.wrapper = [&](const auto&) {
    const auto store = std::make_shared<FileStore>(folder.path());
    Options options = Options::fromEnvironment();
    // Rank 2 never comes. Rank 0 has a problem once it has tried rank 1's address.
    options.interruptCheck = [&, keys = detail::bootstrap::RendezvousKeys(store)]() mutable {
      const auto record = keys.readRecord(0);
      if (ownRank() == 0 && record && record->problem != detail::bootstrap::Problem::kNone)
        throw std::runtime_error("traces:" + tcpTraces(hosts_[0]));
    };
    Communicator(store, ownRank(), 3, options);
  };
  EXPECT_EQ(run(job_)[0], "traces:");
}

// Rank 3 never comes, and the timeout is two minutes.
class Bootstraps : public Lab {
 protected:
  // The victim dies once each rank has waited beside the others for `checks` tenths of a second.
  // Each counts its own checks, so a rank that is held up gets its time too.
  std::vector<std::string> killWhileWaiting(
      int victim, int checks, const std::function<Communicator(const Options&)>& meet) {
    const std::array hosts{addHost({"10.0.0.1/24"}), addHost({"10.0.0.2/24"}),
                           addHost({"10.0.0.3/24"})};
    Job job{{{&hosts[0]}, {&hosts[1]}, {&hosts[2]}}, "10.0.0.1", {{"WORLD_SIZE", "4"}}};
    job.wrapper = [&](const auto&) {
      Options options = Options::fromEnvironment();
      options.interruptCheck = [&] {
        if (!allHave("arrived")) return note("arrived");
        if (--checks == 0) note("waited");
        if (ownRank() == victim && allHave("waited")) (void)raise(SIGKILL);
      };
      meet(options);
    };
    std::vector<std::string> outputs = run(job);
    outputs.erase(outputs.begin() + victim);
    return outputs;
  }

  // A file for each rank says that it has come this far.
  void note(const std::string& stage) { stages_.set(stage + std::to_string(ownRank()), ""); }
  bool allHave(const std::string& stage) {
    return stages_.get(stage + "0") && stages_.get(stage + "1") && stages_.get(stage + "2");
  }

  const ScratchDirectory folder_;
  FileStore stages_{folder_.path()};
};

// No connection can be made, since no rank has an interface to listen on.
TEST_F(Bootstraps, AtTheBuiltInStoreLearnOfADeathThatOnlyTheStoreCanSee) {
  const auto meet = [](Options options) {
    options.networkInterface = "none";
    const auto role = ownRank() == 0 ? TcpStore::Role::kServer : TcpStore::Role::kClient;
    const auto store = std::make_shared<PrefixStore>(
        "job", std::make_shared<TcpStore>("10.0.0.1", 29500, role, options));
    return Communicator(store, ownRank(), 4, options);
  };
  EXPECT_THAT(killWhileWaiting(1, 5, meet),
              Each(ContainsRegex("rank 1 \\(.*, pid [0-9]+\\) died")));
}

TEST_F(Bootstraps, AtTheBuiltInStoreLearnOfTheDeathOfItsServer) {
  const auto meet = [](const Options& options) { return Communicator::fromEnvironment(options); };
  EXPECT_THAT(killWhileWaiting(0, 8, meet), Each(ContainsRegex("rank 0 \\(.*, pid [0-9]+\\)")));
}

TEST_F(Bootstraps, AtAnyOtherStoreLearnOfADeathOnAnotherHost) {
  const auto meet = [this](const Options& options) {
    return Communicator(std::make_shared<FileStore>(folder_.path()), ownRank(), 4, options);
  };
  EXPECT_THAT(killWhileWaiting(1, 20, meet),
              Each(ContainsRegex("rank 1 \\(.*, pid [0-9]+\\) died")));
}

#ifdef WIGWAG_CERTIFICATES
TEST_F(Bootstraps, AtAnyOtherStoreLearnOfADeathThroughTls) {
  const auto meet = [this](Options options) {
    options.tlsCertificate = WIGWAG_CERTIFICATES "rank.pem";
    options.tlsAuthority = WIGWAG_CERTIFICATES "authority.crt";
    return Communicator(std::make_shared<FileStore>(folder_.path()), ownRank(), 4, options);
  };
  EXPECT_THAT(killWhileWaiting(0, 20, meet),
              Each(ContainsRegex("rank 0 \\(.*, pid [0-9]+\\) died")));
}
#endif

TEST_F(Bootstraps, OfOneHostOpenNoPortForTheLeftoversOfAnother) {
  const std::array hosts{addHost({"10.0.0.1/24"}), addHost({"10.0.0.2/24"})};
  const auto meet = [&] {
    Communicator world(std::make_shared<FileStore>(folder_.path()), ownRank(), 2);
    checkAllreduce(world);
  };
  Job job{{{&hosts[1]}, {&hosts[1]}}};
  job.wrapper = [&](const auto&) { meet(); };
  EXPECT_THAT(run(job), Each(""));

  job.ranks = {{&hosts[0]}, {&hosts[0]}};
  job.wrapper = [&](const auto&) {
    if (ownRank() == 1) {
      std::this_thread::sleep_for(600ms);
      std::fputs(tcpTraces(hosts[0]).c_str(), stdout);
    }
    meet();
  };
  EXPECT_THAT(run(job), Each(""));
}

}  // namespace
}  // namespace wigwag::test
