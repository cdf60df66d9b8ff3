#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>
#include <wigwag/error.h>
#include <wigwag/options.h>

#include <cstdlib>
#include <numeric>
#include <utility>

#include "core/names.h"
#include "core/options_check.h"

namespace wigwag::detail {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

// The options when only these variables ("NAME=value") are set.
Options optionsWith(std::vector<std::string> variables) {
  std::vector<char*> entries;
  for (std::string& variable : variables) entries.push_back(variable.data());
  entries.push_back(nullptr);
  struct Restore {
    char** original;
    ~Restore() { environ = original; }
  } const restore{std::exchange(environ, entries.data())};
  Options options = Options::fromEnvironment();
  EXPECT_NO_THROW(checkOptions(options));
  return options;
}

Options optionsWith(const char* variable, const std::string& value) {
  return optionsWith({variable + ("=" + value)});
}

TEST(Options, IgnoreCaseAndSurroundingSpaces) {
  EXPECT_EQ(optionsWith("WIGWAG_TRANSPORT", " TCP\n").transport, Transport::kTcp);
  EXPECT_EQ(optionsWith("WIGWAG_CUDA_PATH", "\tHost ").cudaPath, CudaPath::kHost);
  EXPECT_EQ(optionsWith("WIGWAG_ALGORITHM", "Halving-Doubling").algorithm,
            Algorithm::kHalvingDoubling);
  EXPECT_EQ(optionsWith("WIGWAG_LOG", " DEBUG").log, LogLevel::kDebug);
  EXPECT_EQ(optionsWith("WIGWAG_LINK_TIMEOUT", "2.5").linkTimeout.count(), 2500);
  EXPECT_EQ(optionsWith("WIGWAG_STALL_WARNING", "0.5").stallWarning.count(), 500);
  EXPECT_EQ(optionsWith("WIGWAG_STALL_WARNING", "0").stallWarning.count(), 0);
  EXPECT_EQ(optionsWith("WIGWAG_LOG", "1").log, LogLevel::kInfo);
  EXPECT_TRUE(optionsWith("WIGWAG_REPRODUCIBLE", " True ").reproducible);
  EXPECT_FALSE(optionsWith("WIGWAG_REPRODUCIBLE", "OFF").reproducible);
  EXPECT_EQ(optionsWith("WIGWAG_HOST_ID", " Rack-1 ").hostId, "rack-1");
  EXPECT_EQ(optionsWith("WIGWAG_INTERFACE", " enP1s0 , ib0").networkInterface, "enP1s0,ib0");
  EXPECT_EQ(optionsWith("WIGWAG_RDMA_DEVICES", "mlx5_0:1, rxe0 ").rdmaDevices, "mlx5_0:1,rxe0");
  EXPECT_EQ(optionsWith("WIGWAG_RDMA_TRAFFIC_CLASS", " 255").rdmaTrafficClass, 255);
  EXPECT_EQ(optionsWith("WIGWAG_RDMA_SERVICE_LEVEL", "15 ").rdmaServiceLevel, 15);
  EXPECT_EQ(optionsWith("WIGWAG_RDMA_PKEY_INDEX", "1").rdmaPkeyIndex, 1);
  EXPECT_EQ(optionsWith("WIGWAG_SECRET", " Open Sesame\n").secret, "Open Sesame");
  EXPECT_EQ(optionsWith("WIGWAG_TLS_CERTIFICATE", " Rank.pem ").tlsCertificate, "Rank.pem");
  EXPECT_EQ(optionsWith("WIGWAG_TLS_KEY", "Rank.key").tlsKey, "Rank.key");
  EXPECT_EQ(optionsWith("WIGWAG_TLS_AUTHORITY", "CA.pem").tlsAuthority, "CA.pem");
}

TEST(Options, TakeTheInterfacesOfGlooAndNccl) {
  EXPECT_EQ(optionsWith("GLOO_SOCKET_IFNAME", "eth0, eth1,").networkInterface, "eth0,eth1");
  for (const auto& [value, names] : {std::pair{"eth,ib0:1", "eth*,ib0*"},
                                     {"=eth0,eth1", "eth0,eth1"},
                                     {"^docker,lo", "^docker*,lo*"},
                                     {"^=lo", "^lo"},
                                     {"lo,eth", "lo*,eth*"},
                                     {"lo", ""},
                                     {"=lo", ""},
                                     {"^", ""}}) {
    EXPECT_EQ(optionsWith("NCCL_SOCKET_IFNAME", value).networkInterface, names) << value;
  }
  EXPECT_THAT([] { optionsWith("NCCL_SOCKET_IFNAME", "eth0 eth1"); },
              ThrowsMessage<ArgumentError>(HasSubstr("NCCL_SOCKET_IFNAME is \"eth0 eth1\"")));
}

TEST(Options, PreferTheirOwnInterfacesAndThenGloosUnlessThoseAreLoopback) {
  const auto chosen = [](const std::string& own, const std::string& gloo) {
    return optionsWith(
               {"WIGWAG_INTERFACE=" + own, "GLOO_SOCKET_IFNAME=" + gloo, "NCCL_SOCKET_IFNAME==ib0"})
        .networkInterface;
  };
  EXPECT_EQ(chosen("lo", "eth0"), "lo");
  EXPECT_EQ(chosen("", "eth0"), "eth0");
  EXPECT_EQ(chosen("", "lo"), "ib0");
}

TEST(Options, TakeAnEmptyVariableAsUnset) {
  EXPECT_EQ(optionsWith("WIGWAG_TIMEOUT", "").timeout, Options{}.timeout);
  EXPECT_EQ(optionsWith("WIGWAG_TRANSPORT", "  ").transport, Transport::kAuto);
}

TEST(Options, ReadTimesSizesPortsAndAddresses) {
  EXPECT_EQ(optionsWith("WIGWAG_TIMEOUT", "600").timeout, 10min);
  EXPECT_EQ(optionsWith("WIGWAG_TIMEOUT", " 1.1 ").timeout, 1100ms);
  EXPECT_EQ(optionsWith("WIGWAG_TIMEOUT", "1e-9").timeout, 1ms);
  EXPECT_GT(std::chrono::nanoseconds(optionsWith("WIGWAG_TIMEOUT", "1E300").timeout), 24h * 3650);
  EXPECT_EQ(optionsWith("WIGWAG_MEMORY_LIMIT", "2097152").memoryLimit, 2U << 20);
  EXPECT_EQ(optionsWith("WIGWAG_MEMORY_LIMIT", "128m").memoryLimit, 128U << 20);
  EXPECT_EQ(optionsWith("WIGWAG_MEMORY_LIMIT", "1.5 GiB").memoryLimit, 1536U << 20);
  EXPECT_EQ(optionsWith("WIGWAG_PORTS", "50000 - 50007").ports, (PortRange{50000, 50007}));
  EXPECT_EQ(optionsWith("WIGWAG_PORTS", "65535").ports, (PortRange{65535, 65535}));
  for (const char* address :
       {"node-a", "10.0.0.2:50000", "fd00::2", "[fd00::2]", "[fe80::2%eth0]:7"}) {
    EXPECT_EQ(optionsWith("WIGWAG_ADVERTISE", address).advertise, address);
  }
}

TEST(Options, ReadEveryChoiceByTheNameThatMessagesUse) {
  for (int i = 0; i <= static_cast<int>(Algorithm::kHierarchical); ++i) {
    const auto algorithm = static_cast<Algorithm>(i);
    EXPECT_EQ(optionsWith("WIGWAG_ALGORITHM", std::string(nameOf(algorithm))).algorithm, algorithm);
  }
  EXPECT_EQ(nameOf(Algorithm::kHierarchical), "hierarchical");
  EXPECT_EQ(nameOf(Transport::kVerbs), "verbs");
  EXPECT_EQ(nameOf(CudaPath::kNccl), "nccl");
}

TEST(Options, RefuseNonsenseAndSayWhatTheVariableTakes) {
  const struct {
    const char* variable;
    const char* takes;
    std::vector<std::string> values;
  } cases[] = {
      {"WIGWAG_TRANSPORT", "auto, shm, tcp or verbs", {"udp", "tcp,shm", "1"}},
      {"WIGWAG_CUDA_PATH", "auto, direct, nccl or host", {"fused"}},
      {"WIGWAG_ALGORITHM", "ring, recursive_doubling", {"rin"}},
      {"WIGWAG_LOG", "off, warn, error, info or debug", {"loud", "9"}},
      {"WIGWAG_LINK_TIMEOUT", "a number of seconds above 0", {"0", "soon"}},
      {"WIGWAG_STALL_WARNING", "0 for never", {"-1", "soon"}},
      {"WIGWAG_PROCESS_VM_READV", "0", {"2", "maybe"}},
      {"WIGWAG_REPRODUCIBLE", "true", {"2", "maybe"}},
      {"WIGWAG_TIMEOUT", "seconds", {"0", "-1", "nan", "inf", "5s", "1,5", "1e999", "soon"}},
      {"WIGWAG_MEMORY_LIMIT", "64M", {"64", "-1M", "M", "1X", "1..5G", "99999999999T"}},
      {"WIGWAG_PORTS", "50000-50007", {"0", "9-8", "65536", "1-", "-5", "1-2-3", "http"}},
      {"WIGWAG_INTERFACE", "eth0,eth1", {",", "eth0,", "eth0 eth1"}},
      {"WIGWAG_RDMA_TRAFFIC_CLASS", "from 0 to 255", {"256", "-1", "1.5", "af41"}},
      {"WIGWAG_RDMA_SERVICE_LEVEL", "from 0 to 15", {"16"}},
      {"WIGWAG_RDMA_PKEY_INDEX", "from 0 to 65535", {"65536"}},
      {"WIGWAG_ADVERTISE",
       "host name",
       {":5", "a:", "a:0", "a:70000", "a b", "[a]", "[::1", "a:1:2", "tcp://a"}},
  };
  for (const auto& bad : cases) {
    for (const std::string& value : bad.values) {
      EXPECT_THAT([&] { optionsWith(bad.variable, value); },
                  ThrowsMessage<ArgumentError>(
                      AllOf(HasSubstr(bad.variable), HasSubstr(value), HasSubstr(bad.takes))));
    }
  }
}

TEST(Options, RefuseFieldsThatMakeNoSense) {
  const std::pair<const char*, void (*)(Options&)> cases[] = {
      {"transport (WIGWAG_TRANSPORT)", [](Options& o) { o.transport = static_cast<Transport>(4); }},
      {"cudaPath (WIGWAG_CUDA_PATH)", [](Options& o) { o.cudaPath = static_cast<CudaPath>(4); }},
      {"algorithm (WIGWAG_ALGORITHM)",
       [](Options& o) { o.algorithm = static_cast<Algorithm>(99); }},
      {"log (WIGWAG_LOG)", [](Options& o) { o.log = static_cast<LogLevel>(5); }},
      {"linkTimeout (WIGWAG_LINK_TIMEOUT)", [](Options& o) { o.linkTimeout = {}; }},
      {"stallWarning (WIGWAG_STALL_WARNING)", [](Options& o) { o.stallWarning = -1ms; }},
      {"timeout (WIGWAG_TIMEOUT)", [](Options& o) { o.timeout = 0ms; }},
      {"memoryLimit (WIGWAG_MEMORY_LIMIT)", [](Options& o) { o.memoryLimit = 64; }},
      {"ports (WIGWAG_PORTS)", [](Options& o) { o.ports = {9, 8}; }},
      {"ports (WIGWAG_PORTS)", [](Options& o) { o.ports = {0, 8}; }},
      {"networkInterface (WIGWAG_INTERFACE)", [](Options& o) { o.networkInterface = ","; }},
      {"rdmaServiceLevel (WIGWAG_RDMA_SERVICE_LEVEL)", [](Options& o) { o.rdmaServiceLevel = 16; }},
      {"advertise (WIGWAG_ADVERTISE)", [](Options& o) { o.advertise = "a:b"; }},
  };
  for (const auto& [field, invalidate] : cases) {
    Options options;
    invalidate(options);
    EXPECT_THAT([&] { checkOptions(options); }, ThrowsMessage<ArgumentError>(HasSubstr(field)));
  }
}

TEST(Names, SpellTypesAndOperationsAndSurviveValuesOutOfRange) {
  EXPECT_EQ(nameOf(DataType::kFloat32), "float32");
  EXPECT_EQ(nameOf(DataType::kBFloat16), "bfloat16");
  EXPECT_EQ(nameOf(ReduceOp::kBitXor), "bit_xor");
  EXPECT_EQ(nameOf(static_cast<DataType>(200)), "unknown");
  EXPECT_EQ(nameOf(static_cast<ReduceOp>(200)), "unknown");
}

TEST(Names, ListRanksAndCutALongListShort) {
  EXPECT_EQ(describeRanks({}), "no rank");
  EXPECT_EQ(describeRanks(std::vector{2}), "rank 2");
  EXPECT_EQ(describeRanks(std::vector{1, 3}), "ranks 1 and 3");
  EXPECT_EQ(describeRanks(std::vector{1, 3, 4}), "ranks 1, 3 and 4");
  std::vector<int> many(100);
  std::iota(many.begin(), many.end(), 0);
  EXPECT_EQ(describeRanks(many), "ranks 0, 1, 2, 3, 4, 5, 6, 7, ... (100 in all)");
}

}  // namespace
}  // namespace wigwag::detail
