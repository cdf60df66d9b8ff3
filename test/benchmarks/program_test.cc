// wigwag-bench and the examples, as whole programs.

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <fstream>
#include <nlohmann/json.hpp>
#include <string>

namespace {

using nlohmann::json;
using testing::AllOf;
using testing::ContainsRegex;
using testing::ElementsAre;
using testing::HasSubstr;

const std::string kBench = "'" WIGWAG_BENCH "' ";
const std::string kBriefly = " -n 2 -w 0 --rounds 1 ";
const std::string kFaultyPeer = " --peer '" WIGWAG_FAULTY_PEER "' ";

struct Outcome {
  int status = -1;
  std::string text;
};

// The output ends only when every process that holds it has ended, so a rank that is left behind
// makes the test time out.
Outcome run(const std::string& command,
            const std::function<void(const std::string&)>& onLine = {}) {
  Outcome outcome;
  FILE* output = popen(command.c_str(), "r");
  if (output == nullptr) return outcome;
  for (std::array<char, 4096> line; std::fgets(line.data(), line.size(), output) != nullptr;) {
    outcome.text += line.data();
    if (onLine) onLine(line.data());
  }
  const int status = pclose(output);
  outcome.status = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  return outcome;
}

json reportOf(const std::string& command) {
  const Outcome outcome = run(command + " --json");
  EXPECT_EQ(outcome.status, 0) << command;
  json report = json::parse(outcome.text);
  EXPECT_EQ(report["correct"], true) << command;
  return report;
}

// The sweeps in which `contender` ran, and was right at every size.
int rightSweeps(const json& report, const char* contender) {
  int sweeps = 0;
  for (const json& sweep : report["sweeps"]) {
    bool isRight = !sweep["rows"].empty();
    for (const json& row : sweep["rows"]) {
      isRight = isRight && row.contains(contender) && row[contender]["wrong"] == 0;
    }
    sweeps += isRight ? 1 : 0;
  }
  return sweeps;
}

std::vector<std::size_t> sizesOf(const std::string& flags) {
  const json report = reportOf(kBench + "broadcast --spawn 1" + kBriefly + flags);
  std::vector<std::size_t> sizes;
  for (const json& row : report["sweeps"][0]["rows"]) sizes.push_back(row["bytes"]);
  return sizes;
}

TEST(Bench, RunsAndChecksEveryCollectiveOnBothTransports) {
  for (const std::string transport : {"shm", "tcp"}) {
    for (const std::string flags : {"--in-place -r 2", "--out-of-place --threads --pin -d half"}) {
      const json report = reportOf("WIGWAG_TRANSPORT=" + transport + " " + kBench +
                                   "all --spawn 3 --sizes 0,8,1000,600K " + flags + kBriefly);
      EXPECT_EQ(report["ranks"], 3);
      EXPECT_EQ(rightSweeps(report, "wigwag"), 12) << transport << " " << flags;
    }
  }
}

TEST(Bench, SixtyFourProcessesAreRightOnBothTransports) {
  if (WIGWAG_SANITIZED) GTEST_SKIP() << "too slow under a sanitizer";
  for (const std::string transport : {"shm", "tcp"}) {
    const json report = reportOf("WIGWAG_TRANSPORT=" + transport + " " + kBench +
                                 "all --spawn 64 --sizes 20K -n 1 -w 0 --rounds 1");
    EXPECT_EQ(report["ranks"], 64);
    EXPECT_EQ(rightSweeps(report, "wigwag"), 12) << transport;
  }
}

TEST(Bench, PrintsATableAndWritesJsonBesideIt) {
  const std::string file = testing::TempDir() + "wigwag-bench-" + std::to_string(getpid());
  const Outcome outcome =
      run(kBench + "allreduce --spawn 2 -b 8 -e 1K -f 4 --time 0.01 --json " + file);
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.text, ContainsRegex("size +count +time +algbw +busbw +p50 +p99 +wrong\n"));
  EXPECT_THAT(outcome.text, ContainsRegex("\n +512 +128( +[0-9.]+){5} +0\n#\n# check: OK\n"));
  EXPECT_EQ(json::parse(std::ifstream(file))["sweeps"][0]["rows"].size(), 4);
  std::remove(file.c_str());
}

TEST(Bench, TakesSizesAsARangeOrAList) {
  EXPECT_THAT(sizesOf("-b 0 -e 20"), ElementsAre(0, 4, 8, 16));
  EXPECT_THAT(sizesOf("-b 1k -e 2KiB -i 512"), ElementsAre(1024, 1536, 2048));
  EXPECT_THAT(sizesOf("--sizes 0.5M,12"), ElementsAre(512 << 10, 12));
  EXPECT_THAT(sizesOf("--standard-sizes"),
              ElementsAre(8, 1 << 10, 16 << 10, 256 << 10, 4 << 20, 64 << 20));
}

TEST(Bench, SaysWhatIsWrongWithItsArguments) {
  for (const auto& [arguments, complaint] : {
           std::pair{"--spawn 2", "collective is required"},
           {"allreduse --spawn 2", "not one of allreduce, broadcast"},
           {"allreduce --spawn 0", "--spawn"},
           {"allreduce --spawn 2 -b 8Q", "not a size"},
           {"allreduce --spawn 2 --sizes nan", "not a size"},
           {"allreduce --spawn 2 -b 1M -e 1K", "larger than -e"},
           {"allreduce --spawn 2 -f 1", "--stepfactor"},
           {"allreduce --spawn 2 -i 0", "too small a step"},
           {"allreduce --spawn 2 -d float128", "not one of bool"},
           {"allreduce --spawn 2 -d complex64 -o max", "makes no sense"},
           {"broadcast --spawn 2 -r 2", "--root"},
           {"allreduce --spawn 2 --graph", "needs --device cuda"},
           {"allreduce --spawn 2 --peer mpi", "mpirun"},
           {"allreduce --spawn 2 --peer nobody", "no plug-in"},
           {"allreduce --spawn 2 --json /dev/null/file", "cannot write"},
       }) {
    const Outcome outcome = run(kBench + arguments + " 2>&1");
    EXPECT_THAT(outcome.status, testing::AnyOf(1, 2)) << arguments;
    EXPECT_THAT(outcome.text, HasSubstr(complaint));
  }
}

TEST(Bench, AWrongResultGivesAFailingStatus) {
  for (const std::string ranks : {"--spawn 2", "--spawn 2 --threads"}) {
    const std::string command = kBench + "allreduce --sizes 1K " + ranks + kBriefly + kFaultyPeer;
    const Outcome outcome = run(command + "2>&1");
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.text, HasSubstr("check: FAILED"));
    EXPECT_EQ(run(command + "-c 0").status, 0);
  }
}

TEST(Bench, SpawnedRanksEndWhenOneFails) {
  const std::string command = kBench + "allreduce --spawn 3" + kBriefly + kFaultyPeer + "2>&1";
  const Outcome killed = run("FAULT=kill " + command);
  EXPECT_EQ(killed.status, 1);
  EXPECT_THAT(killed.text, HasSubstr("rank 1 ended on a signal"));
  const Outcome thrown = run("FAULT=throw " + command + " --threads");
  EXPECT_EQ(thrown.status, 1);
  EXPECT_THAT(thrown.text, HasSubstr("out of luck"));
}

TEST(Bench, SpawnedRanksEndWithTheirParent) {
  pid_t parent = 0;
  int waiting = 0;
  const Outcome outcome = run("echo $$; export FAULT=hang; exec " + kBench + "allreduce --spawn 2" +
                                  kBriefly + kFaultyPeer + "2>&1",
                              [&](const std::string& line) {
                                if (parent == 0) parent = std::stoi(line);
                                if (line.starts_with("inside") && ++waiting == 2)
                                  kill(parent, SIGKILL);
                              });
  EXPECT_EQ(outcome.status, 128 + SIGKILL);
}

TEST(Peers, TheBareLoopIsRightAndSitsOutWhatItLacks) {
  const json report =
      reportOf(kBench + "allreduce,broadcast --spawn 2 --peer bare --sizes 8,1000,600K" + kBriefly);
  EXPECT_EQ(rightSweeps(report, "bare"), 1);
  EXPECT_GT(report["sweeps"][0]["speedup"]["bare"], 0);
  EXPECT_THAT(report["sweeps"][1]["absent"][0].get<std::string>(), HasSubstr("bare sits out"));
}

// These libraries are not built with the sanitizers, which then report their leaks and races.
class ForeignLibrary : public testing::Test {
 protected:
  void SetUp() override {
    if (WIGWAG_SANITIZED) GTEST_SKIP() << "not under a sanitizer";
  }

  static std::string twoRanksUnder(const std::string& launcher) {
    return "OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1 OMPI_MCA_btl=^tcp "
           "OMPI_MCA_pml=ob1 UCX_TLS=self,sm FI_TCP_IFACE=lo OMPI_MCA_rmaps_base_oversubscribe=1 "
           "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe '" +
           launcher + "' -n 2 ";
  }

  static void checkMpi(const std::string& launcher, const std::string& name) {
    if (launcher.empty()) GTEST_SKIP() << name << " is not installed";
    for (const auto& [flag, sweeps] : {std::pair{"--in-place", 11}, {"--out-of-place -r 1", 12}}) {
      const json report = reportOf(twoRanksUnder(launcher) + kBench +
                                   "all --peer mpi --sizes 8,100K " + flag + kBriefly);
      EXPECT_THAT(report["versions"]["mpi"].get<std::string>(), HasSubstr(name));
      EXPECT_EQ(rightSweeps(report, "mpi"), sweeps);
      EXPECT_EQ(rightSweeps(report, "wigwag"), 12);
    }
    // An MPI that would crash on one of these must sit it out.
    const json rooted = reportOf(twoRanksUnder(launcher) + kBench +
                                 "reduce,gather,scatter --peer mpi -r 1 --sizes 8,100K" + kBriefly);
    EXPECT_GE(rightSweeps(rooted, "mpi"), 2);
  }
};

TEST_F(ForeignLibrary, OpenMpiTakesTurns) { checkMpi(WIGWAG_OPENMPI_RUN, "Open MPI"); }
TEST_F(ForeignLibrary, MpichTakesTurns) { checkMpi(WIGWAG_MPICH_RUN, "MPICH"); }

TEST_F(ForeignLibrary, GlooTakesTurns) {
  if (!WIGWAG_HAS_GLOO_PEER) GTEST_SKIP() << "Gloo is not installed";
  const json report =
      reportOf(kBench + "allreduce --spawn 3 --peer gloo --sizes 8,600K" + kBriefly);
  EXPECT_EQ(rightSweeps(report, "gloo"), 1);
}

TEST_F(ForeignLibrary, TheExamplesRunUnderMpirun) {
  if (std::string(WIGWAG_DEFAULT_MPI_RUN).empty()) GTEST_SKIP() << "no MPI is installed";
  const std::string example = twoRanksUnder(WIGWAG_DEFAULT_MPI_RUN) + "'" WIGWAG_EXAMPLES "'/";
  const Outcome allreduce = run(example + "allreduce");
  EXPECT_EQ(allreduce.status, 0);
  EXPECT_THAT(allreduce.text, AllOf(HasSubstr("rank 0 of 2: weight 0.5, gradient 3\n"),
                                    HasSubstr("rank 1 of 2: weight 0.5, gradient 3\n")));
  const Outcome fromMpi = run(example + "from_mpi");
  EXPECT_EQ(fromMpi.status, 0);
  EXPECT_EQ(fromMpi.text, "2 ranks: sum 1.5\n");
}

TEST(Examples, RunWithoutALauncher) {
  const Outcome threads = run("'" WIGWAG_EXAMPLES "/threads'");
  EXPECT_EQ(threads.status, 0);
  EXPECT_EQ(threads.text, "mean losses: 2.5 and 15\n");
  const Outcome alone = run("RANK=0 WORLD_SIZE=1 '" WIGWAG_EXAMPLES "/allreduce'");
  EXPECT_EQ(alone.status, 0);
  EXPECT_EQ(alone.text, "rank 0 of 1: weight 0.5, gradient 1\n");
}

}  // namespace
