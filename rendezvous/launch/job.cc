#include "rendezvous/launch/job.h"

#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>
#include <wigwag/error.h>

#include <algorithm>
#include <fstream>
#include <initializer_list>
#include <optional>
#include <string_view>
#include <vector>

#include "core/os/socket_address.h"
#include "core/text.h"

namespace wigwag::detail::launch {
namespace {

using Names = std::initializer_list<const char*>;

constexpr int kMaxRanks = 1 << 20;
constexpr int kMaxPort = 65535;
constexpr int kDefaultPort = 29500;  // torchrun's too
constexpr std::int64_t kMaxSlurmStep = 0xfffffff0;

bool isSet(const char* name) { return !environmentValue(name).empty(); }

// The first of `names` that is set, or else the last, so that an error can name it.
const char* firstSet(Names names) { return *std::find_if(names.begin(), names.end() - 1, isSet); }

int numberIn(const char* name, int least, int most, std::string_view note = {}) {
  const std::string_view text = environmentValue(name);
  if (const auto number = parseNumber<int>(text); number && *number >= least && *number <= most)
    return *number;
  throw SetupError(fmt::format("{} is {}; it takes a whole number from {} to {}{}", name,
                               text.empty() ? "not set" : fmt::format("\"{}\"", text), least, most,
                               note));
}

// Adds variables to the job's identity. The launcher must give them one value on all ranks.
void addToIdentity(LaunchInfo& job, Names variables) {
  for (const char* variable : variables) job.identity.add(variable, environmentValue(variable));
}

// The batch system's job, which all steps and all processes in an allocation share. The parts of a
// heterogeneous Slurm job have a number each, and are known by that of the first. The jobs of an
// LSF array share one number, and differ in their index.
void addAllocationToIdentity(LaunchInfo& job) {
  job.identity.add(
      "SLURM_JOB_ID",
      environmentValue(firstSet({"SLURM_JOB_ID_HET_GROUP_0", "SLURM_JOB_ID", "SLURM_JOBID"})));
  addToIdentity(job, {"PBS_JOBID", "LSB_JOBID", "LSB_JOBINDEX"});
}

LaunchInfo readRankAndSize(const char* launcher, const char* rankName, const char* sizeName) {
  LaunchInfo job;
  job.size = numberIn(sizeName, 1, kMaxRanks);
  job.rank =
      numberIn(rankName, 0, job.size - 1, fmt::format(", since {} is {}", sizeName, job.size));
  job.identity = JobIdentity(launcher);
  return job;
}

// The strings in a process's "environ" or "cmdline". None if the file cannot be read.
std::vector<std::string> stringsOf(pid_t process, const char* file) {
  std::vector<std::string> strings;
  std::ifstream stream(fmt::format("/proc/{}/{}", process, file));
  for (std::string text; std::getline(stream, text, '\0');) strings.push_back(text);
  return strings;
}

// 0 if it has none, or if that cannot be told.
pid_t parentOf(pid_t process) {
  std::ifstream status(fmt::format("/proc/{}/status", process));
  for (std::string word; status >> word && word != "PPid:";) status.ignore(4096, '\n');
  return status >> process ? process : 0;
}

// The nearest ancestor that was not itself started with `variable`: the launcher, even where it ran
// this program through a script.
std::optional<pid_t> launcherThatSet(const char* variable) {
  const std::string wanted = fmt::format("{}=", variable);
  const auto isWanted = [&](const std::string& entry) { return entry.starts_with(wanted); };
  for (pid_t process = getppid(); process > 0; process = parentOf(process)) {
    if (std::ranges::none_of(stringsOf(process, "environ"), isWanted)) return process;
  }
  return std::nullopt;
}

// MPICH's Hydra puts no job id into the environment. But it starts the ranks of each host through
// a proxy, and tells every proxy the same address of mpiexec. Empty if the proxy cannot be seen.
std::string hydraControlPort() {
  for (pid_t process = getppid(); process > 0; process = parentOf(process)) {
    const std::vector<std::string> words = stringsOf(process, "cmdline");
    if (words.empty() || !words[0].ends_with("hydra_pmi_proxy")) continue;
    const auto option = std::find(words.begin(), words.end() - 1, "--control-port");
    return option + 1 == words.end() ? "" : option[1];
  }
  return {};
}

// False if that cannot be told.
bool hasAnotherNetwork(pid_t process) {
  struct stat own{};
  struct stat other{};
  return stat("/proc/self/ns/net", &own) == 0 &&
         stat(fmt::format("/proc/{}/ns/net", process).c_str(), &other) == 0 &&
         own.st_ino != other.st_ino;
}

// Names a job on one host by the launcher's `identifiers`, or else by the launcher's process. Empty
// if neither is known, or if the ranks are in containers, which share no Unix socket.
std::string localNameOf(const char* rankName, Names identifiers) {
  const std::optional<pid_t> launcher = launcherThatSet(rankName);
  if (launcher && isSet("MASTER_ADDR") && hasAnotherNetwork(*launcher)) return {};
  std::string name;
  for (const char* identifier : identifiers) {
    if (isSet(identifier)) name += fmt::format("{}={}\n", identifier, environmentValue(identifier));
  }
  if (name.empty()) {
    if (!launcher) return {};
    name = fmt::format("{} from {}\n", rankName, *launcher);
  }
  return name.append(environmentValue("MASTER_PORT"));
}

// Sets `spread` and `localName`. All ranks are on one host if the variable `count` is `expected`.
void findHosts(LaunchInfo& job, const char* count, int expected, const char* rankName,
               Names identifiers) {
  if (!isSet(count)) return;
  if (numberIn(count, 1, kMaxRanks) != expected) {
    job.spread = LaunchInfo::Spread::kSeveralHosts;
    return;
  }
  job.isLaunchedOnOneHost = true;
  job.localName = localNameOf(rankName, identifiers);
  if (!job.localName.empty()) job.spread = LaunchInfo::Spread::kOneHost;
}

std::optional<LaunchInfo> fromOpenMpi() {
  if (!isSet("OMPI_COMM_WORLD_RANK")) return std::nullopt;
  LaunchInfo job = readRankAndSize("Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE");
  // Before version 5 the namespace has only 16 bits that vary, so mpirun's address is added.
  addToIdentity(job, {"PMIX_NAMESPACE", "OMPI_MCA_orte_hnp_uri"});
  findHosts(job, "OMPI_COMM_WORLD_LOCAL_SIZE", job.size, "OMPI_COMM_WORLD_RANK",
            {"PMIX_NAMESPACE", "PMIX_SERVER_URI2"});
  return job;
}

// Hydra, unlike srun's PMI, counts the ranks of this host.
std::optional<LaunchInfo> fromHydra() {
  if (!isSet("PMI_RANK") || !isSet("MPI_LOCALNRANKS")) return std::nullopt;
  LaunchInfo job = readRankAndSize("Hydra", "PMI_RANK", "PMI_SIZE");
  job.identity.add("control port", hydraControlPort());
  addToIdentity(job, {"I_MPI_HYDRA_UUID"});
  addAllocationToIdentity(job);
  findHosts(job, "MPI_LOCALNRANKS", job.size, "MPI_LOCALNRANKS", {});
  return job;
}

std::optional<LaunchInfo> fromPmi() {
  if (!isSet("PMI_RANK")) return std::nullopt;
  LaunchInfo job = readRankAndSize("PMI", "PMI_RANK", "PMI_SIZE");
  addToIdentity(job, {"PMI_JOBID", "PMIX_NAMESPACE", "FLUX_JOB_ID", "PALS_APID"});
  addAllocationToIdentity(job);
  return job;
}

const char* slurmStepName() { return firstSet({"SLURM_STEP_ID", "SLURM_STEPID"}); }

// A batch script and the shell of salloc have SLURM_PROCID and SLURM_NTASKS too, but no other task
// is running. Slurm numbers such steps above 0xfffffff0, and writes that with or without a sign.
bool isInStepOfSrun() {
  if (!isSet("SLURM_PROCID")) return false;
  const std::string_view step = environmentValue(slurmStepName());
  if (step.empty()) return environmentValue("ENVIRONMENT") != "BATCH";
  const std::int64_t number = parseNumber<std::int64_t>(step).value_or(0);
  return number >= 0 && number <= kMaxSlurmStep;
}

// "r1n08" for "r[1-2]n[08-11,15],login". Slurm gives task 0 to the first node of a step, unless the
// tasks are placed by hand or the step has several parts.
std::string firstHostOfSlurmStep() {
  if (environmentValue("SLURM_DISTRIBUTION").starts_with("arbitrary") ||
      isSet("SLURM_JOB_ID_HET_GROUP_0"))
    return {};
  std::string host;
  bool isInBrackets = false;
  bool isPastFirst = false;
  for (const char c : environmentValue("SLURM_STEP_NODELIST")) {
    if (c == '[' || c == ']') {
      isInBrackets = c == '[';
      isPastFirst = false;
    } else if (isInBrackets && (c == '-' || c == ',')) {
      isPastFirst = true;
    } else if (c == ',') {
      break;
    } else if (!isPastFirst) {
      host += c;
    }
  }
  return isHostName(host) ? host : "";
}

// Nothing if this process only descends from the lone task of a step.
std::optional<LaunchInfo> fromSlurmStep() {
  LaunchInfo job =
      readRankAndSize("srun", "SLURM_PROCID", firstSet({"SLURM_STEP_NUM_TASKS", "SLURM_NTASKS"}));
  // srun's own PMI has the step's size, so one of another size was started inside the step.
  if (isSet("PMI_RANK") && isSet("PMI_SIZE")) {
    const int size = numberIn("PMI_SIZE", 1, kMaxRanks);
    if (size != 1 && size != job.size) return fromPmi();
  }
  // All that a lone task starts inherits its variables, the ranks of an unknown launcher too.
  if (job.size == 1 && isSet("SLURM_TASK_PID") &&
      environmentValue("SLURM_TASK_PID") != std::to_string(getpid())) {
    return std::nullopt;
  }
  addAllocationToIdentity(job);
  job.identity.add("SLURM_STEP_ID", environmentValue(slurmStepName()));
  findHosts(job, firstSet({"SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES"}), 1,
            "SLURM_PROCID", {"SLURM_JOB_ID", "SLURM_JOBID", slurmStepName()});
  job.firstHost = firstHostOfSlurmStep();
  return job;
}

// Slurm comes after the MPIs, whose daemons it may have started: its numbers are then the daemons'.
std::optional<LaunchInfo> fromMpirunOrSrun() {
  std::optional<LaunchInfo> openMpi = fromOpenMpi();
  if (openMpi && openMpi->size > 1) return openMpi;
  if (std::optional<LaunchInfo> hydra = fromHydra()) return hydra;
  if (openMpi) return openMpi;
  return isInStepOfSrun() ? fromSlurmStep() : fromPmi();
}

// Each agent counts restarts by itself, so that count tells jobs apart only on one host.
LaunchInfo fromTorchrun() {
  // A job with an id and one without have no field in common, so the launcher's name tells them
  // apart.
  const bool hasId = environmentValue("TORCHELASTIC_RUN_ID") != "none";  // the default of --rdzv-id
  LaunchInfo job = readRankAndSize(hasId ? "torchrun --rdzv-id" : "torchrun", "RANK", "WORLD_SIZE");
  if (hasId) {
    addToIdentity(job, {"TORCHELASTIC_RUN_ID"});
  } else {
    addAllocationToIdentity(job);
  }
  findHosts(job, "LOCAL_WORLD_SIZE", job.size, "RANK",
            {"TORCHELASTIC_RUN_ID", "TORCHELASTIC_RESTART_COUNT"});
  return job;
}

[[noreturn]] void throwNoRank() {
  throw SetupError(fmt::format(
      "this process has no rank{}. Start it with mpirun, srun or torchrun, or set RANK, "
      "WORLD_SIZE, MASTER_ADDR and MASTER_PORT. To run it alone, set RANK=0 WORLD_SIZE=1.",
      isSet("SLURM_PROCID")
          ? ": it has the variables of a Slurm step with one task, but srun did not start it"
          : ""));
}

bool isSetOtherThan(const char* name, std::string_view value) {
  return isSet(name) && environmentValue(name) != value;
}

LaunchInfo fromAnyLauncher() {
  if (isSet("TORCHELASTIC_RUN_ID")) return fromTorchrun();

  std::optional<LaunchInfo> launched = fromMpirunOrSrun();
  // Either variable then shows that this process is one of several.
  if (launched && launched->size == 1 &&
      (isSetOtherThan("RANK", "0") || isSetOtherThan("WORLD_SIZE", "1"))) {
    launched.reset();
  }
  if (launched && !(isSet("RANK") && isSet("WORLD_SIZE"))) return *launched;
  // A world of one would let a job whose launcher is not understood run as unconnected copies.
  if (!hasRank()) throwNoRank();

  LaunchInfo job = readRankAndSize("RANK and WORLD_SIZE", "RANK", "WORLD_SIZE");
  // Some containers set WORLD_SIZE=1 for everything in them.
  if (launched && job.size == 1) return *launched;
  // Ranks that were started by hand need have no step or parent in common.
  addAllocationToIdentity(job);
  if (launched && job.size == launched->size) {
    job.identity.addFieldsOf(launched->identity);
    job.spread = launched->spread;
    job.isLaunchedOnOneHost = launched->isLaunchedOnOneHost;
    if (!isSet("MASTER_ADDR")) job.localName = launched->localName;
  } else if (job.size > 1) {
    findHosts(job, "LOCAL_WORLD_SIZE", job.size, "RANK", {});
    job.localName.clear();
  }
  return job;
}

std::string masterHost(const LaunchInfo& job) {
  std::string host(isSet("MASTER_ADDR") ? environmentValue("MASTER_ADDR") : job.firstHost);
  if (host.empty()) {
    throw SetupError(fmt::format(
        "MASTER_ADDR is not set, and the {} ranks may be on several hosts. On every rank, set it "
        "to the name or address of the host of rank 0 (127.0.0.1 if all share one), or pass an "
        "MPI_Comm to wigwag::fromMpi.",
        job.size));
  }
  if (!isHostName(host) && !os::SocketAddress::parse(host, 0)) {
    throw SetupError(fmt::format(
        "MASTER_ADDR is \"{}\"; it takes one host name or IP address, with no port", host));
  }
  return host;
}

std::uint16_t masterPort() {
  const int port = isSet("MASTER_PORT") ? numberIn("MASTER_PORT", 1, kMaxPort) : kDefaultPort;
  // torchrun's agent then has a store of its own on that port.
  if (environmentValue("TORCHELASTIC_USE_AGENT_STORE") != "True") return port;
  return port == kMaxPort ? port - 1 : port + 1;
}

LaunchInfo identifiedJob() {
  LaunchInfo job = fromAnyLauncher();
  if (isSet("WIGWAG_JOB_ID")) {
    job.identity = JobIdentity("named");
    addToIdentity(job, {"WIGWAG_JOB_ID"});
  }
  return job;
}

}  // namespace

bool hasRank() { return isSet("RANK") || isSet("WORLD_SIZE") || fromMpirunOrSrun(); }

GroupOrigin originOfGroup(int rank, int size) try {
  const LaunchInfo job = identifiedJob();
  return {job.rank == rank && job.size == size ? job.identity : JobIdentity(),
          job.isLaunchedOnOneHost && size <= job.size};
} catch (const SetupError&) {
  return {};  // no launcher has numbered this process
}

LaunchInfo jobFromEnvironment() {
  LaunchInfo job = identifiedJob();
  if (job.size > 1 && job.localName.empty()) {
    job.host = masterHost(job);
    job.port = masterPort();
  }
  return job;
}

}  // namespace wigwag::detail::launch
