#include "rendezvous/launch/job.h"

#include <fmt/core.h>
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <sstream>

#include "test/rendezvous/fixtures.h"

namespace wigwag::detail::rendezvous {
namespace {

using testing::HasSubstr;

// What `read` gives in a process whose whole environment is `variables`, separated by spaces.
auto inEnvironment(const std::string& variables, const auto& read) {
  std::vector<std::string> entries;
  std::istringstream words(variables);
  for (std::string word; words >> word;) entries.push_back(word);
  std::vector<char*> pointers;
  for (std::string& entry : entries) pointers.push_back(entry.data());
  pointers.push_back(nullptr);

  const std::unique_ptr<char*, void (*)(char**)> restore(environ,
                                                         [](char** old) { environ = old; });
  environ = pointers.data();
  return read();
}

launch::LaunchInfo jobWith(const std::string& variables) {
  return inEnvironment(variables, launch::jobFromEnvironment);
}

std::string summaryOf(const std::string& variables) {
  const launch::LaunchInfo job = jobWith(variables);
  const std::string place = job.host.empty() ? "here" : job.host + ":" + std::to_string(job.port);
  EXPECT_EQ(job.host.empty(), job.size == 1 || !job.localName.empty());
  return std::to_string(job.rank) + "/" + std::to_string(job.size) + " " + place;
}

std::string errorOf(const std::string& variables) {
  return test::setupErrorOf([&] { jobWith(variables); }).what();
}

const std::string kOpenMpi = " OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=4 PMIX_NAMESPACE=a ";
const std::string kHydra = " PMI_RANK=2 PMI_SIZE=5 ";
const std::string kSrun = " SLURM_PROCID=3 SLURM_NTASKS=6 SLURM_JOB_ID=7 SLURM_STEP_ID=0 ";
const std::string kTorchrun =
    " RANK=4 WORLD_SIZE=8 TORCHELASTIC_RUN_ID=none MASTER_ADDR=node-a MASTER_PORT=4000 ";

TEST(Job, NeedsNoAddressUnderALauncherOnOneHost) {
  for (const std::string address : {"", " MASTER_ADDR=node-a"}) {
    EXPECT_EQ(summaryOf(kOpenMpi + "OMPI_COMM_WORLD_LOCAL_SIZE=4" + address), "1/4 here");
    EXPECT_EQ(summaryOf(kHydra + "MPI_LOCALNRANKS=5" + address), "2/5 here");
    EXPECT_EQ(summaryOf(kSrun + "SLURM_NNODES=1" + address), "3/6 here");
  }
  EXPECT_EQ(summaryOf(kTorchrun + "LOCAL_WORLD_SIZE=8"), "4/8 here");
  EXPECT_EQ(summaryOf("RANK=0 WORLD_SIZE=1"), "0/1 here");
}

TEST(Job, OnOneHostExpectsThatOfEveryGroupThatItCanHold) {
  const auto expectsOneHost = [](const std::string& variables, int size) {
    return inEnvironment(variables, [&] { return launch::originOfGroup(0, size).expectsOneHost; });
  };
  for (const std::string& oneHost :
       {kTorchrun + "LOCAL_WORLD_SIZE=8", kOpenMpi + "OMPI_COMM_WORLD_LOCAL_SIZE=4",
        kSrun + "SLURM_NNODES=1 RANK=3 WORLD_SIZE=6",
        std::string("RANK=0 WORLD_SIZE=4 LOCAL_WORLD_SIZE=4")}) {
    EXPECT_TRUE(expectsOneHost(oneHost, 4)) << oneHost;
    EXPECT_FALSE(expectsOneHost(oneHost, 9)) << oneHost;
  }
  for (const std::string& other : {kTorchrun + "LOCAL_WORLD_SIZE=4", kTorchrun, std::string()})
    EXPECT_FALSE(expectsOneHost(other, 4)) << other;
}

TEST(Job, AsksForAnAddressOnSeveralHosts) {
  for (const std::string& launcher :
       {kOpenMpi + "OMPI_COMM_WORLD_LOCAL_SIZE=2", kHydra + "MPI_LOCALNRANKS=3", kHydra,
        kSrun + "SLURM_NNODES=2", std::string("RANK=1 WORLD_SIZE=2")}) {
    EXPECT_THAT(errorOf(launcher), HasSubstr("MASTER_ADDR is not set"));
    EXPECT_THAT(summaryOf(launcher + " MASTER_ADDR=node-a"), testing::EndsWith(" node-a:29500"));
    EXPECT_THAT(summaryOf(launcher + " MASTER_ADDR=fd00::2 MASTER_PORT=80"),
                testing::EndsWith(" fd00::2:80"));
  }
}

TEST(Job, FindsRankZeroOnTheFirstNodeOfASlurmStep) {
  const std::string step = kSrun + "SLURM_NNODES=3 SLURM_STEP_NODELIST=";
  for (const auto& [nodes, first] : {std::pair{"node-a,node-b,c", "node-a"},
                                     {"gpu-[007-009]", "gpu-007"},
                                     {"n[3,5],login", "n3"},
                                     {"r[1-2]n[08-11,15]", "r1n08"}}) {
    EXPECT_EQ(jobWith(step + nodes).host, first);
  }
  EXPECT_EQ(jobWith(step + "a,b,c MASTER_ADDR=other").host, "other");
  for (const char* elsewhere : {"SLURM_DISTRIBUTION=arbitrary", "SLURM_JOB_ID_HET_GROUP_0=7",
                                "RANK=2 WORLD_SIZE=6", "PMI_RANK=2 PMI_SIZE=5"}) {
    EXPECT_THAT(errorOf(step + "a,b,c " + elsewhere), HasSubstr("MASTER_ADDR is not set"));
  }
}

TEST(Job, KnowsWhatItsLauncherSaysOfTheHosts) {
  using enum launch::LaunchInfo::Spread;
  const auto spreadOf = [](const std::string& variables) {
    return jobWith(variables + " RANK=1 WORLD_SIZE=4 MASTER_ADDR=node-a").spread;
  };
  EXPECT_EQ(spreadOf(""), kUnknown);
  EXPECT_EQ(spreadOf("LOCAL_WORLD_SIZE=4"), kOneHost);
  EXPECT_EQ(spreadOf("LOCAL_WORLD_SIZE=2"), kSeveralHosts);
  EXPECT_EQ(spreadOf(kOpenMpi + "OMPI_COMM_WORLD_LOCAL_SIZE=4"), kOneHost);
  EXPECT_EQ(spreadOf(kOpenMpi + "OMPI_COMM_WORLD_LOCAL_SIZE=1"), kSeveralHosts);
  EXPECT_EQ(spreadOf("SLURM_PROCID=1 SLURM_NTASKS=4 SLURM_NNODES=1"), kOneHost);
  EXPECT_EQ(spreadOf(kSrun + "SLURM_NNODES=1"), kUnknown) << "that step is another job";
}

TEST(Job, LeavesTorchrunsPortToItsAgent) {
  const std::string twoHosts = kTorchrun + "LOCAL_WORLD_SIZE=4 TORCHELASTIC_USE_AGENT_STORE=";
  EXPECT_EQ(summaryOf(twoHosts + "True"), "4/8 node-a:4001");
  EXPECT_EQ(summaryOf(twoHosts + "False"), "4/8 node-a:4000");
}

TEST(Job, BelievesTheInnermostLauncher) {
  const std::string slurm = kSrun + "SLURM_NNODES=1 ";
  const std::string openMpi = kOpenMpi + "OMPI_COMM_WORLD_LOCAL_SIZE=4 ";
  EXPECT_EQ(summaryOf(slurm + openMpi), "1/4 here");
  EXPECT_EQ(summaryOf(slurm + kHydra + "MPI_LOCALNRANKS=5"), "2/5 here");
  EXPECT_EQ(summaryOf(slurm + "PMI_RANK=3 PMI_SIZE=6"), "3/6 here");
  EXPECT_EQ(summaryOf(slurm + openMpi + kTorchrun), "4/8 node-a:4000");
  EXPECT_EQ(summaryOf(slurm + "TORCHELASTIC_RUN_ID=a RANK=0 WORLD_SIZE=1"), "0/1 here");
  EXPECT_EQ(summaryOf(slurm + "RANK=5 WORLD_SIZE=6 MASTER_ADDR=node-a"), "5/6 node-a:29500");
  EXPECT_EQ(summaryOf(slurm + "RANK=5 WORLD_SIZE=6"), "5/6 here");
  EXPECT_EQ(summaryOf(slurm + "WORLD_SIZE=6"), "3/6 here");
  EXPECT_EQ(summaryOf(openMpi + "RANK=0 WORLD_SIZE=1"), "1/4 here");
}

TEST(Job, CountsASlurmStepAndNotItsAllocation) {
  EXPECT_EQ(summaryOf(kSrun + "ENVIRONMENT=BATCH SLURM_STEP_NUM_TASKS=4 SLURM_STEP_NUM_NODES=1 "
                              "SLURM_NNODES=3"),
            "3/4 here");
  EXPECT_THAT(errorOf("ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_NNODES=1"),
              HasSubstr("has no rank"));
}

TEST(Job, HasALocalNameThatItsRanksShareAndOtherJobsDoNot) {
  const auto nameOf = [](const std::string& variables) {
    return jobWith(variables + " SLURM_NTASKS=2 SLURM_NNODES=1").localName;
  };
  const std::string name = nameOf("SLURM_PROCID=0 SLURM_JOB_ID=7 SLURM_STEP_ID=0");
  EXPECT_EQ(nameOf("SLURM_PROCID=1 SLURM_JOB_ID=7 SLURM_STEP_ID=0"), name);
  EXPECT_NE(nameOf("SLURM_PROCID=0 SLURM_JOB_ID=7 SLURM_STEP_ID=1"), name);
  EXPECT_NE(nameOf("SLURM_PROCID=0 SLURM_JOB_ID=8 SLURM_STEP_ID=0"), name);
}

const std::string kLoneTask =
    " SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 SLURM_STEP_NUM_NODES=1 SLURM_JOB_ID=7 "
    "MASTER_ADDR=node-a ";
const std::string kShellOfSrun =
    kLoneTask + " SLURM_STEP_ID=0 SLURM_TASK_PID=" + std::to_string(getppid()) + " ";
const std::string kTaskOfSrun =
    kLoneTask + " SLURM_STEP_ID=0 SLURM_TASK_PID=" + std::to_string(getpid()) + " ";
// Slurm writes the number of salloc's step in both ways.
const std::string kShellsOfSlurm[] = {kShellOfSrun, kLoneTask + "SLURM_STEP_ID=4294967290 ",
                                      kLoneTask + "SLURM_STEP_ID=-6 "};

TEST(Job, BelongsToTheLauncherThatRunsInsideAStepOfOneTask) {
  for (const std::string& shell : kShellsOfSlurm) {
    EXPECT_EQ(summaryOf(shell + kHydra), "2/5 node-a:29500");
    EXPECT_EQ(summaryOf(shell + kHydra + "RANK=0 WORLD_SIZE=1"), "2/5 node-a:29500");
    EXPECT_EQ(summaryOf(shell + kHydra + "MPI_LOCALNRANKS=5"), "2/5 here");
    EXPECT_EQ(summaryOf(shell + kOpenMpi), "1/4 node-a:29500");
    EXPECT_EQ(summaryOf(shell + kTorchrun + "LOCAL_WORLD_SIZE=8"), "4/8 here");
    EXPECT_EQ(summaryOf(shell + "RANK=1 WORLD_SIZE=2"), "1/2 node-a:29500");
  }
  EXPECT_EQ(summaryOf(kSrun + kHydra + "MASTER_ADDR=node-a"), "2/5 node-a:29500");
  EXPECT_EQ(summaryOf(kHydra + "MPI_LOCALNRANKS=5 OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1"),
            "2/5 here");
}

TEST(Job, IsAloneInASlurmStepOnlyIfSrunStartedItOrTheUserSaysSo) {
  EXPECT_EQ(summaryOf(kTaskOfSrun), "0/1 here");
  EXPECT_EQ(summaryOf(kTaskOfSrun + "WORLD_SIZE=1"), "0/1 here");
  EXPECT_THAT(errorOf(kTaskOfSrun + "WORLD_SIZE=4"), HasSubstr("RANK is not set"));
  EXPECT_THAT(errorOf(kTaskOfSrun + "RANK=2"), HasSubstr("WORLD_SIZE is not set"));
  EXPECT_THAT(errorOf(kShellOfSrun + "PMI_RANK=0 PMI_SIZE=1"), HasSubstr("has no rank"))
      << "these are srun's own";
  for (const std::string& shell : kShellsOfSlurm) {
    EXPECT_THAT(errorOf(shell), HasSubstr("srun did not start it"));
    EXPECT_THAT(errorOf(shell + "PMIX_RANK=3"), HasSubstr("has no rank"));
    EXPECT_EQ(summaryOf(shell + "RANK=0 WORLD_SIZE=1"), "0/1 here");
  }
}

// Of two processes. The first value of a variable is the one that counts.
bool areOneJob(const std::string& one, const std::string& other) {
  const launch::JobIdentity first = jobWith(one + " MASTER_ADDR=node-a").identity;
  const launch::JobIdentity second = jobWith(other + " MASTER_ADDR=node-a").identity;
  EXPECT_EQ(first.differsFrom(second), second.differsFrom(first));
  return !first.differsFrom(second);
}

const std::string kByHand = " RANK=1 WORLD_SIZE=6 ";

TEST(Job, HasAnIdentityThatOtherJobsDoNot) {
  const std::string hydra = kHydra + "MPI_LOCALNRANKS=1 ";
  const std::pair<std::string, std::string> cases[] = {
      {"SLURM_JOB_ID", kSrun},
      {"SLURM_STEP_ID", kSrun},
      {"SLURM_STEP_ID", kSrun + kByHand},
      {"PMIX_NAMESPACE", kOpenMpi},
      {"OMPI_MCA_orte_hnp_uri", kOpenMpi},
      {"I_MPI_HYDRA_UUID", hydra},
      {"SLURM_JOB_ID", hydra},
      {"PMI_JOBID", kHydra},
      {"FLUX_JOB_ID", kHydra},
      {"PALS_APID", kHydra},
      {"TORCHELASTIC_RUN_ID", kTorchrun},
      {"SLURM_JOB_ID", kTorchrun},
      {"SLURM_JOB_ID", kByHand},
      {"PBS_JOBID", kByHand},
      {"LSB_JOBID", kByHand},
      {"LSB_JOBINDEX", kByHand + "LSB_JOBID=7"},
      {"SLURM_JOB_ID", kOpenMpi + "RANK=1 WORLD_SIZE=4"},
      {"WIGWAG_JOB_ID", kByHand},
      {"WIGWAG_JOB_ID", kSrun}};
  for (const auto& [name, rest] : cases) {
    const std::string one = fmt::format("{}=1 {}", name, rest);
    EXPECT_TRUE(areOneJob(one, one)) << one;
    EXPECT_FALSE(areOneJob(one, fmt::format("{}=2 {}", name, rest))) << one;
  }
  const std::string longName = kByHand + "WIGWAG_JOB_ID=" + std::string(2000, 'x');
  EXPECT_FALSE(areOneJob(longName + "1", longName + "2"));
  EXPECT_FALSE(areOneJob("TORCHELASTIC_RUN_ID=a" + kTorchrun, kTorchrun));
  EXPECT_FALSE(areOneJob(kSrun, kByHand));
  EXPECT_FALSE(areOneJob(kSrun, kOpenMpi + kSrun));
  EXPECT_FALSE(areOneJob(kByHand, kByHand + "WIGWAG_JOB_ID=1"));
}

TEST(Job, HasAnIdentityThatAllItsRanksShare) {
  const std::string batchScript = " ENVIRONMENT=BATCH SLURM_PROCID=0 SLURM_NTASKS=6 SLURM_JOB_ID=7";
  const std::string ranksByHand[] = {kByHand + kLoneTask + "SLURM_STEP_ID=1",
                                     kByHand + kLoneTask + "SLURM_STEP_ID=2",
                                     kByHand + kShellOfSrun,
                                     kByHand + batchScript,
                                     kByHand + kSrun,
                                     kByHand + "SLURM_JOB_ID=8 SLURM_JOB_ID_HET_GROUP_0=7",
                                     kByHand};  // started through ssh
  for (const std::string& one : ranksByHand) {
    for (const std::string& other : ranksByHand) EXPECT_TRUE(areOneJob(one, other)) << one << other;
  }
  // Only some ranks are below a daemon or an agent that srun started.
  for (const std::string& launcher : {kOpenMpi, kHydra + "MPI_LOCALNRANKS=1", kTorchrun}) {
    EXPECT_TRUE(areOneJob(launcher + batchScript, launcher + kSrun)) << launcher;
    EXPECT_TRUE(areOneJob("SLURM_STEP_ID=1" + launcher + kSrun, launcher + kSrun)) << launcher;
  }
  EXPECT_TRUE(areOneJob(kOpenMpi + "PMIX_SERVER_URI2=a", kOpenMpi + "PMIX_SERVER_URI2=b"));
  EXPECT_TRUE(areOneJob(kTorchrun + "TORCHELASTIC_RESTART_COUNT=0",
                        kTorchrun + "TORCHELASTIC_RESTART_COUNT=1"));
  for (const std::string& named :
       {"TORCHELASTIC_RUN_ID=a" + kTorchrun, "WIGWAG_JOB_ID=a" + kByHand}) {
    EXPECT_TRUE(areOneJob(named + "SLURM_JOB_ID=7", named + "SLURM_JOB_ID=8")) << named;
  }
}

TEST(Job, NamesTheVariableThatMakesNoSense) {
  const std::string two = "RANK=0 WORLD_SIZE=2 ";
  const std::pair<std::string, std::string> cases[] = {
      {"", "RANK=0 WORLD_SIZE=1"},
      {"RANK=0", "WORLD_SIZE is not set"},
      {"RANK= WORLD_SIZE=2", "RANK is not set"},
      {"RANK=2 WORLD_SIZE=2", "RANK is \"2\"; it takes a whole number from 0 to 1"},
      {"RANK=-1 WORLD_SIZE=2", "RANK is \"-1\""},
      {"RANK=1x WORLD_SIZE=2", "RANK is \"1x\""},
      {"RANK=0 WORLD_SIZE=0", "WORLD_SIZE is \"0\""},
      {"RANK=0 WORLD_SIZE=99999999999", "WORLD_SIZE is \"99999999999\""},
      {two + "MASTER_ADDR=node-a:80", "MASTER_ADDR is \"node-a:80\""},
      {two + "MASTER_ADDR=node[1-4]", "MASTER_ADDR is \"node[1-4]\""},
      {two + "MASTER_ADDR=a MASTER_PORT=0", "MASTER_PORT is \"0\""},
      {two + "MASTER_ADDR=a MASTER_PORT=65536", "MASTER_PORT is \"65536\""},
      {"SLURM_PROCID=0", "SLURM_NTASKS is not set"},
      {"OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE is not set"}};
  for (const auto& [variables, text] : cases) EXPECT_THAT(errorOf(variables), HasSubstr(text));
}

}  // namespace
}  // namespace wigwag::detail::rendezvous
