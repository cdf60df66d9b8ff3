// Starts real jobs, as users do.

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sched.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <list>
#include <string>
#include <vector>

#include "core/wire.h"
#include "rendezvous/stores/store_client.h"
#include "rendezvous/stores/store_server.h"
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

int countOf(const std::string& part, const std::string& text) {
  int count = 0;
  for (auto at = text.find(part); at != text.npos; at = text.find(part, at + 1)) ++count;
  return count;
}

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
    std::string ranks;
    for (int rank = 0; rank < size; ++rank) ranks += fmt::format(" {}", rank);
    for (int rank = 0; rank < size; ++rank) {
      const std::string line = fmt::format("[{} of {}:{}]", rank, size, ranks);
      EXPECT_EQ(countOf(line, output), jobs) << line << " in:\n" << output;
    }
  }

  Words byHand(int rank, int size, const std::string& host = "127.0.0.1") const {
    return {fmt::format("RANK={}", rank), fmt::format("WORLD_SIZE={}", size), "MASTER_ADDR=" + host,
            "MASTER_PORT=" + std::to_string(port_)};
  }

  // A task of a job of two, each on a node of its own.
  Words bySrun(int job, int step, int rank) const {
    return {fmt::format("SLURM_JOB_ID={}", job),
            fmt::format("SLURM_STEP_ID={}", step),
            fmt::format("SLURM_PROCID={}", rank),
            "SLURM_STEP_NUM_TASKS=2",
            "SLURM_STEP_NUM_NODES=2",
            "MASTER_ADDR=127.0.0.1",
            "MASTER_PORT=" + std::to_string(port_)};
  }

  void awaitStore() const {
    ASSERT_TRUE(detail::stores::jobServedAt(detail::stores::StoreAddress("127.0.0.1", port_),
                                            std::chrono::seconds(60)));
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
  // A rank whose own timeout has run out would wait only briefly for rank 0 to tell it.
  start({WIGWAG_RANK}, byHand(2, 3));
  start({WIGWAG_RANK}, byHand(0, 3) + Words{"WIGWAG_TIMEOUT=3"});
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

TEST_F(Launch, ARankStaysOutOfAnotherJobAndSaysWhichItFound) {
  Program first({WIGWAG_RANK}, bySrun(7, 0, 0));
  awaitStore();
  for (const Words& foreignRank : {bySrun(8, 0, 1), bySrun(7, 1, 1), byHand(1, 2), bySrun(8, 0, 0),
                                   bySrun(8, 0, 1) + Words{"WIGWAG_SECRET=other"}}) {
    start({WIGWAG_RANK}, foreignRank + Words{"WIGWAG_TIMEOUT=2"});
  }
  const std::string output = finish(1);
  EXPECT_EQ(countOf("another job (srun, SLURM_JOB_ID=7, SLURM_STEP_ID=0)", output), 5) << output;
  start({WIGWAG_RANK}, bySrun(7, 0, 1));
  EXPECT_THAT(finish(), HasSubstr("[1 of 2: 0 1]"));
  EXPECT_EQ(first.finish().status, 0);
}

// The test stands in for the store of another job, so that it knows when a rank has been there.
class BesideAnotherJob : public Launch {
 protected:
  void greetNextRank() {
    ASSERT_TRUE(detail::os::pollUntil(listeners_.at(0), POLLIN,
                                      detail::deadlineAfter(std::chrono::seconds(60))));
    detail::stores::StoreConnection connection(detail::os::tryAccept(listeners_[0]));
    detail::Waiter waiter = detail::stores::storeWaiter(withTimeout());
    const detail::stores::StoreGreeting greeting{.job =
                                                     detail::launch::JobIdentity("some launcher")};
    connection.send(detail::WireWriter().put(greeting).bytes(), waiter);
    EXPECT_THROW(connection.receive<char>(waiter), detail::stores::StoreUnreachable);
  }

  std::vector<detail::os::FileDescriptor> listeners_ = detail::stores::listenAs("127.0.0.1", port_);
};

TEST_F(BesideAnotherJob, AJobWithAnIdentityWaitsForItsTurnAtThePort) {
  for (const int early : {0, 1}) {
    if (listeners_.empty()) listeners_ = detail::stores::listenAs("127.0.0.1", port_);
    start({WIGWAG_RANK}, bySrun(7, 0, early));
    for (int attempt = 0; attempt < 5; ++attempt) greetNextRank();
    listeners_.clear();
    start({WIGWAG_RANK}, bySrun(7, 0, 1 - early));
    expectJobsOf(2);
  }
}

TEST_F(BesideAnotherJob, ARankRemembersTheOtherJobAfterItHasGone) {
  start({WIGWAG_RANK}, bySrun(7, 0, 1) + Words{"WIGWAG_TIMEOUT=2"});
  greetNextRank();
  listeners_.clear();
  EXPECT_THAT(finish(1), HasSubstr("another job (some launcher)"));
}

// These would run into the limit of Program::finish if they waited for their timeout.
TEST_F(BesideAnotherJob, ARankZeroWithoutAnIdentityDoesNotWait) {
  start({WIGWAG_RANK}, byHand(0, 2) + Words{"WIGWAG_TIMEOUT=1000"});
  greetNextRank();
  EXPECT_THAT(finish(1), HasSubstr("Address already in use. Choose another MASTER_PORT"));
}

TEST_F(BesideAnotherJob, NoRankZeroWaitsForAProgramThatIsNoStore) {
  start({WIGWAG_RANK}, byHand(0, 2) + Words{"WIGWAG_TIMEOUT=1000"});
  start({WIGWAG_RANK}, bySrun(7, 0, 0) + Words{"WIGWAG_TIMEOUT=1000"});
  EXPECT_EQ(countOf("Address already in use. Choose another MASTER_PORT", finish(1)), 2);
}

TEST_F(Launch, TwoJobsThatCannotBeToldApartBothFail) {
  Program first({WIGWAG_RANK}, byHand(0, 2));
  awaitStore();
  start({WIGWAG_RANK}, byHand(0, 2));
  EXPECT_THAT(finish(1), HasSubstr("Address already in use. Choose another MASTER_PORT"));
  EXPECT_THAT(first.finish().output, HasSubstr("rank 0 was given to more than one process"));
}

TEST_F(Launch, ByHandInSeparateStepsOfOneAllocationAndOutsideIt) {
  for (const int rank : {0, 1}) {
    start({WIGWAG_RANK},
          byHand(rank, 3) + Words{"SLURM_JOB_ID=7", fmt::format("SLURM_STEP_ID={}", rank),
                                  "SLURM_PROCID=0", "SLURM_STEP_NUM_TASKS=1"});
  }
  start({WIGWAG_RANK}, byHand(2, 3));
  expectJobsOf(3);
}

TEST_F(Launch, InsideASlurmStepOfOneTask) {
  const Words step = {"SLURM_JOB_ID=7",        "SLURM_STEP_ID=0",
                      "SLURM_PROCID=0",        "SLURM_STEP_NUM_TASKS=1",
                      "MASTER_ADDR=127.0.0.1", "MASTER_PORT=" + std::to_string(port_)};
  const auto startTask = [&](const std::string& script) {
    start({"sh", "-c", "export SLURM_TASK_PID=$$; " + script, WIGWAG_RANK}, step);
  };
  startTask("exec \"$0\"");
  expectJobsOf(1);
  startTask("for rank in 0 1; do PMI_RANK=$rank PMI_SIZE=2 \"$0\" & done; wait");
  expectJobsOf(2);
  startTask("for rank in 0 1; do UNKNOWN_RANK=$rank \"$0\" & done; wait");
  EXPECT_EQ(countOf("has no rank", finish()), 2);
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
  Words remoteShellOptions;  // the program follows
};

std::ostream& operator<<(std::ostream& out, const Mpi& mpi) { return out << mpi.name; }

class Mpirun : public Launch, public testing::WithParamInterface<Mpi> {
 protected:
  void SetUp() override {
    if (GetParam().launcher.empty()) GTEST_SKIP() << GetParam() << " is not installed";
  }

  // The arguments that put two ranks on two hosts. Both are this one, behind a stand-in for ssh.
  Words onTwoHosts() {
    const std::string ssh = folders_.emplace_back().path() + "/remote-shell";
    std::ofstream(ssh)
        << "#!/bin/sh\nwhile [ \"${1#-}\" != \"$1\" ]; do shift; done\n"
           "export TMPDIR=\"$TMPDIR/$1\"; mkdir -p \"$TMPDIR\"; shift; exec sh -c \"$*\"\n";
    std::filesystem::permissions(ssh, std::filesystem::perms::owner_all);
    return GetParam().remoteShellOptions + Words{ssh, "-host", "127.0.0.2,127.0.0.3"};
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

TEST_P(Mpirun, KeepsTwoJobsOnSeveralHostsApartAtOnePort) {
  const Words address = {"MASTER_ADDR=127.0.0.1", "MASTER_PORT=" + std::to_string(port_)};
  // Rank 1 of the first job stays away until that of the second has tried its store.
  const ScratchDirectory folder;
  const std::string go = folder.path() + "/go";
  const std::string unlessFirst = "[ $PMI_RANK$OMPI_COMM_WORLD_RANK = 0 ] || ";
  startJob(2,
           onTwoHosts() + Words{"sh", "-c",
                                unlessFirst + "until [ -e \"$1\" ]; do sleep 0.05; done; \"$0\"",
                                WIGWAG_RANK, go},
           address);
  awaitStore();
  startJob(2,
           onTwoHosts() + Words{"sh", "-c",
                                unlessFirst + "{ WIGWAG_TIMEOUT=1 \"$0\"; touch \"$1\"; }; \"$0\"",
                                WIGWAG_RANK, go},
           address);
  const std::string output = finish();
  EXPECT_THAT(output, HasSubstr("The store of another job"));
  for (const char* line : {"[0 of 2: 0 1]", "[1 of 2: 0 1]"})
    EXPECT_EQ(countOf(line, output), 2) << output;
}

TEST_P(Mpirun, UsesTheAddressWhenRanksLeaveTheLaunchersNetwork) {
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
                         "PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe"},
                        {"--mca", "plm_rsh_agent"}},
                    Mpi{"Mpich",
                        WIGWAG_MPICH_LAUNCHER,
                        WIGWAG_MPICH_RANK,
                        {},
                        {"-launcher", "ssh", "-launcher-exec"}}),
    testing::PrintToStringParamName());

}  // namespace
}  // namespace wigwag::test
