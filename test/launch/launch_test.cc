// Starts real jobs, as users do.

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sched.h>

#include <cstdlib>
#include <list>
#include <string>
#include <vector>

#include "test/rendezvous/fixtures.h"

namespace wigwag::test {
namespace {

using testing::HasSubstr;
using Words = std::vector<std::string>;

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

bool succeeds(const Words& command) { return Program(command).finish().status == 0; }

// Launchers listen on every interface, so they get a network of their own where that is allowed.
class Launch : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    static const bool isolated = succeeds({"ip", "-V"}) && unshare(CLONE_NEWNET) == 0;
    if (isolated) {
      ASSERT_TRUE(succeeds({"ip", "link", "set", "lo", "up"}));
    }
  }

  void start(const Words& command, const Words& variables = {}) {
    programs_.emplace_back(Words{"env", "WIGWAG_TIMEOUT=100"} + variables + command);
  }

  // What all the started programs printed.
  std::string finish(int status = 0) {
    std::string output;
    for (; !programs_.empty(); programs_.pop_front()) {
      const Program::Result result = programs_.front().finish();
      EXPECT_EQ(result.status, status) << result.output;
      output += result.output;
    }
    return output;
  }

  // `jobs` jobs of `size` ranks each have found each other, and nobody else.
  void expectJobsOf(int size, int jobs = 1) {
    const std::string output = finish();
    std::string roll;
    for (int rank = 0; rank < size; ++rank) roll += fmt::format(" {}", rank);
    for (int rank = 0; rank < size; ++rank) {
      const std::string line = fmt::format("[{} of {}:{}]", rank, size, roll);
      int seen = 0;
      for (auto at = output.find(line); at != output.npos; at = output.find(line, at + 1)) ++seen;
      EXPECT_EQ(seen, jobs) << line << " in:\n" << output;
    }
  }

  Words byHand(int rank, int size, const std::string& host = "127.0.0.1") const {
    return {fmt::format("RANK={}", rank), fmt::format("WORLD_SIZE={}", size), "MASTER_ADDR=" + host,
            "MASTER_PORT=" + std::to_string(port_)};
  }

  const SparePort port_;

 private:
  std::list<Program> programs_;
};

TEST_F(Launch, ByHandInAnyOrder) {
  for (const char* host : {"127.0.0.1", "localhost"}) {
    for (const int rank : {2, 0, 1}) start({WIGWAG_RANK}, byHand(rank, 3, host));
    expectJobsOf(3);
  }
  start({WIGWAG_RANK}, {"RANK=0", "WORLD_SIZE=1"});
  expectJobsOf(1);
}

TEST_F(Launch, AdmitsOnlyRanksWithTheSecret) {
  Program first({WIGWAG_RANK}, byHand(0, 2) + Words{"WIGWAG_SECRET=right"});
  start({WIGWAG_RANK}, byHand(1, 2) + Words{"WIGWAG_SECRET=wrong"});
  EXPECT_THAT(finish(1), HasSubstr("WIGWAG_SECRET"));
  start({WIGWAG_RANK}, byHand(1, 2) + Words{"WIGWAG_SECRET=right"});
  EXPECT_THAT(finish(), HasSubstr("[1 of 2: 0 1]"));
  EXPECT_EQ(first.finish().status, 0);
}

TEST_F(Launch, TellsEveryRankWhoIsMissingOrDuplicated) {
  for (const int rank : {0, 2}) start({WIGWAG_RANK}, byHand(rank, 3) + Words{"WIGWAG_TIMEOUT=3"});
  EXPECT_THAT(finish(1), testing::AllOf(HasSubstr("on rank 0 of 3: rank 1 did not arrive"),
                                        HasSubstr("on rank 2 of 3: rank 1 did not arrive")));
  for (const int rank : {0, 0}) start({WIGWAG_RANK}, byHand(rank, 2));
  EXPECT_THAT(finish(1), HasSubstr("rank 0 was given to more than one process"));
}

TEST_F(Launch, NamesTheRankWithOtherOptions) {
  for (const int rank : {0, 1, 2}) {
    start({WIGWAG_RANK}, byHand(rank, 3) + Words{rank == 1 ? "WIGWAG_TRANSPORT=tcp" : "UNUSED="});
  }
  EXPECT_THAT(finish(1), testing::ContainsRegex("on rank 2[^\n]*rank 1[^\n]*WIGWAG_TRANSPORT=tcp"));
}

// These are the variables that srun's manual lists. No Slurm takes part.
TEST_F(Launch, TwoSlurmStepsAtOnceAndOneOnSeveralNodes) {
  const auto task = [&](int step, int rank, int nodes) {
    return Words{fmt::format("SLURM_JOB_ID={}", getpid()), fmt::format("SLURM_STEP_ID={}", step),
                 fmt::format("SLURM_PROCID={}", rank), "SLURM_STEP_NUM_TASKS=2",
                 fmt::format("SLURM_STEP_NUM_NODES={}", nodes)};
  };
  for (int index = 0; index < 4; ++index) start({WIGWAG_RANK}, task(index % 2, index / 2, 1));
  expectJobsOf(2, 2);

  start({WIGWAG_RANK}, task(2, 0, 2));
  EXPECT_THAT(finish(1), HasSubstr("MASTER_ADDR is not set"));
  const Words address = {"MASTER_ADDR=127.0.0.1", "MASTER_PORT=" + std::to_string(port_)};
  for (const int rank : {0, 1}) start({WIGWAG_RANK}, task(3, rank, 2) + address);
  expectJobsOf(2);
}

#ifdef WIGWAG_DOCTOR
using Doctor = Launch;

// A row of the table of links, with its two measurements.
auto hasRow(const std::string& start, const std::string& reason) {
  return testing::ContainsRegex(start + " +[0-9.]+ us +[0-9.e-]+ GB/s +[^\n]*" + reason);
}

TEST_F(Doctor, SurveysTheHostAndTimesEachTransport) {
  start({"sh", "-c", "ulimit -n 321; exec \"$0\"", WIGWAG_DOCTOR}, {"WIGWAG_SECRET=sesame"});
  const std::string output = finish();
  for (const char* text : {"lo 127.0.0.1", "  RDMA  ", "  GPUs  ", "open files (ulimit -n): 321",
                           "WIGWAG_TIMEOUT=100", "WIGWAG_SECRET=(hidden)", "\n  verbs "}) {
    EXPECT_THAT(output, HasSubstr(text));
  }
  EXPECT_THAT(output, testing::AllOf(hasRow("shm", ""), hasRow("tcp", "")));
  EXPECT_THAT(output, testing::Not(HasSubstr("sesame")));
}

TEST_F(Doctor, ShowsTheTransportBetweenEachPairAndWhy) {
  for (const int rank : {0, 1, 2}) {
    start({WIGWAG_DOCTOR}, byHand(rank, 3) + Words{rank == 2 ? "WIGWAG_HOST_ID=b" : "UNUSED="});
  }
  EXPECT_THAT(finish(), testing::AllOf(HasSubstr("ranks 0 and 1 on "), HasSubstr("rank 2 on "),
                                       hasRow("0 and 1 +shm", "same host"),
                                       hasRow("0 and 2 +(tcp|verbs)", "WIGWAG_HOST_ID"),
                                       hasRow("1 and 2 +(tcp|verbs)", "WIGWAG_HOST_ID")));
}

TEST_F(Doctor, FailsAndSaysWhy) {
  start({WIGWAG_DOCTOR}, byHand(0, 2) + Words{"WIGWAG_TIMEOUT=0.2"});
  EXPECT_THAT(finish(1), testing::AllOf(HasSubstr("Interfaces"), HasSubstr("rank 1 did not")));
  start({WIGWAG_DOCTOR}, {"WIGWAG_TRANSPORT=udp"});
  EXPECT_THAT(finish(1), HasSubstr("WIGWAG_TRANSPORT is \"udp\""));
  start({WIGWAG_DOCTOR, "--pairs"});
  EXPECT_THAT(finish(2), HasSubstr("--pairs"));
}
#endif

class Torchrun : public Launch {
 protected:
  void SetUp() override {
    if (WIGWAG_SANITIZED) GTEST_SKIP() << "the plain build has this test";
    const char* environment = std::getenv("WIGWAG_VENV");
    python_ = environment != nullptr ? std::string(environment) + "/bin/python" : "python3";
    if (!succeeds({python_, "-c", "import importlib.util as u; assert u.find_spec('torch')"})) {
      GTEST_SKIP() << python_ << " has no torch";
    }
  }

  void startAgent(const Words& options) {
    start(Words{python_, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2",
                "--master-addr=127.0.0.1", "--master-port=" + std::to_string(port_)} +
          options + Words{WIGWAG_RANK});
  }

 private:
  std::string python_;
};

TEST_F(Torchrun, OnOneNode) {
  startAgent({});
  expectJobsOf(2);
}

TEST_F(Torchrun, OnTwoNodesWhileItsStoreHoldsThePort) {
  for (const char* node : {"--node-rank=0", "--node-rank=1"}) startAgent({"--nnodes=2", node});
  expectJobsOf(4);
}

struct Mpi {
  std::string name;
  std::string launcher;
  std::string program;  // built against this MPI
  Words variables;
};

std::ostream& operator<<(std::ostream& out, const Mpi& mpi) { return out << mpi.name; }

class Mpirun : public Launch, public testing::WithParamInterface<Mpi> {
 protected:
  void SetUp() override {
    if (GetParam().launcher.empty()) GTEST_SKIP() << GetParam() << " is not installed";
  }

  void startJob(int size, const Words& command, const Words& variables = {}) {
    // Two of Open MPI's launchers race to make the same session folder.
    const std::string own = "TMPDIR=" + folders_.emplace_back().path();
    start(Words{GetParam().launcher, "-n", std::to_string(size)} + command,
          GetParam().variables + variables + Words{own});
  }

 private:
  std::list<ScratchDirectory> folders_;
};

TEST_P(Mpirun, KeepsTwoJobsApartWithNoVariable) {
  startJob(3, {WIGWAG_RANK});
  startJob(3, {"sh", "-c", "\"$0\"; exit", WIGWAG_RANK});
  expectJobsOf(3, 2);
}

TEST_P(Mpirun, MeetsAtTheAddressWhenRanksLeaveTheLaunchersNetwork) {
  if (!succeeds({"unshare", "--net", "ip", "-V"})) GTEST_SKIP() << "no network namespaces";
  // The rank's new network has not even a loopback, so the error shows where it tried to go.
  startJob(2,
           {"sh", "-c", "[ $PMI_RANK$OMPI_COMM_WORLD_RANK = 0 ] || unshare --net \"$0\"; true",
            WIGWAG_RANK},
           {"MASTER_ADDR=127.0.0.1", "MASTER_PORT=4000", "WIGWAG_TIMEOUT=0.2"});
  EXPECT_THAT(finish(), HasSubstr("127.0.0.1:4000 could not be reached"));
}

TEST_P(Mpirun, MakesCommunicatorsFromMpiComms) {
  if (GetParam().program.empty()) GTEST_SKIP() << "it was not built against " << GetParam();
  startJob(3, {GetParam().program});
  const std::string output = finish();
  for (const char* line : {"[0 of 2: 2 0]", "[1 of 2: 2 0]", "[0 of 1: 1]", "is MPI_COMM_NULL",
                           "between MPI_Init and MPI_Finalize"}) {
    EXPECT_THAT(output, HasSubstr(line));
  }
}

INSTANTIATE_TEST_SUITE_P(
    Launch, Mpirun,
    testing::Values(Mpi{"OpenMpi",
                        WIGWAG_OPENMPI_LAUNCHER,
                        WIGWAG_OPENMPI_RANK,
                        {"OMPI_ALLOW_RUN_AS_ROOT=1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1",
                         "OMPI_MCA_rmaps_base_oversubscribe=1", "OMPI_MCA_pml=ob1",
                         "OMPI_MCA_btl=^tcp,ofi,openib",
                         "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe"}},
                    Mpi{"Mpich", WIGWAG_MPICH_LAUNCHER, WIGWAG_MPICH_RANK, {}}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace wigwag::test
