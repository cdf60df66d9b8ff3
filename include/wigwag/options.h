#pragma once

#include <wigwag/export.h>

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

namespace wigwag {

/// What carries bytes between ranks. A forced choice that cannot be had is an error.
enum class Transport : std::uint8_t { kAuto, kShm, kTcp, kVerbs };

/// How GPU buffers travel. A forced choice that cannot be had is an error.
enum class CudaPath : std::uint8_t { kAuto, kDirect, kNccl, kHost };

/// A family of algorithms. For a collective that the family lacks, the cheapest one is chosen.
enum class Algorithm : std::uint8_t {
  kAuto,  ///< a shared-memory buffer on one host, otherwise the cheapest algorithm
  kRing,
  kRecursiveDoubling,
  kHalvingDoubling,
  kBcube,
  kBinomialTree,
  kPipelinedTree,
  kBruck,
  kPairwise,
  kDissemination,
  kDirect,
  kHierarchical,
};

/// What the library logs. Each level includes those before it.
enum class LogLevel : std::uint8_t {
  kOff,
  kWarn,   ///< faults that no exception tells of, such as a link that broke and was mended
  kError,  ///< a communicator's first failure, which its caller also gets as an exception
  kInfo,
  kDebug,
};

/// TCP ports from `first` to `last`. The default lets the system choose.
struct PortRange {
  std::uint16_t first = 0;
  std::uint16_t last = 0;

  friend bool operator==(PortRange, PortRange) = default;
};

/// The settings of one communicator. Start from `fromEnvironment()` to honour the variables.
struct WIGWAG_API Options {
  /// The defaults, changed by whichever WIGWAG_* variables are set. Without WIGWAG_INTERFACE, it
  /// reads GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME. Throws `ArgumentError`.
  static Options fromEnvironment();

  Transport transport = Transport::kAuto;  ///< WIGWAG_TRANSPORT
  CudaPath cudaPath = CudaPath::kAuto;     ///< WIGWAG_CUDA_PATH
  Algorithm algorithm = Algorithm::kAuto;  ///< WIGWAG_ALGORITHM

  /// WIGWAG_REPRODUCIBLE: reduce in rank order, whatever the size, transport or placement.
  bool reproducible = false;

  /// WIGWAG_TIMEOUT, in seconds: how long set-up may take, and a call may wait with nothing moving.
  std::chrono::milliseconds timeout = std::chrono::minutes(30);

  /// WIGWAG_MEMORY_LIMIT: the bytes of scratch, shared and pinned memory that a rank may hold over
  /// all its groups.
  std::size_t memoryLimit = std::size_t{64} << 20;

  LogLevel log = LogLevel::kWarn;  ///< WIGWAG_LOG

  std::string networkInterface;  ///< WIGWAG_INTERFACE: such as eth0,ib* or ^docker*
  std::string rdmaDevices;       ///< WIGWAG_RDMA_DEVICES: name or name:port, separated by commas
  PortRange ports;               ///< WIGWAG_PORTS: where to listen
  std::string advertise;         ///< WIGWAG_ADVERTISE: the host or host:port that peers should dial
  std::string hostId;            ///< WIGWAG_HOST_ID: ranks that differ in it share no memory
  std::string secret;            ///< WIGWAG_SECRET: replaces ~/.config/wigwag/secret

  // TLS between ranks. Each is the path of a PEM file.
  std::string tlsCertificate;  ///< WIGWAG_TLS_CERTIFICATE: this rank's chain; it turns TLS on
  std::string tlsKey;          ///< WIGWAG_TLS_KEY: its private key, if not in the same file
  std::string tlsAuthority;    ///< WIGWAG_TLS_AUTHORITY: what a peer's chain must descend from

  /// Called about ten times a second on a thread that is blocked in a call. If it throws, the
  /// communicator is aborted and the call ends with that exception. Python's Ctrl-C comes this way.
  std::function<void()> interruptCheck;

  /// Makes a message that is shorter than its receive on this rank a `MismatchError`, as one that
  /// is longer always is. It has no variable.
  bool exactReceives = false;

  /// WIGWAG_PROCESS_VM_READV: whether this rank may have the kernel read other ranks' buffers.
  bool processVmReadv = true;

  /// WIGWAG_LINK_TIMEOUT, in seconds: how long a broken or silent connection is dialled again.
  std::chrono::milliseconds linkTimeout = std::chrono::minutes(2);

  /// WIGWAG_STALL_WARNING, in seconds: after this long a wait, the job logs for whom. 0 for never.
  std::chrono::milliseconds stallWarning = std::chrono::minutes(1);

  // What RDMA packets carry, for a fabric that tells traffic apart by it.
  int rdmaTrafficClass = 0;  ///< WIGWAG_RDMA_TRAFFIC_CLASS: up to 255
  int rdmaServiceLevel = 0;  ///< WIGWAG_RDMA_SERVICE_LEVEL: up to 15
  int rdmaPkeyIndex = 0;     ///< WIGWAG_RDMA_PKEY_INDEX: the partition key's place in its table

  // For a framework that makes its groups itself. Neither has a variable.

  /// For a group that is only part of a job: each member's rank in the whole job. Messages then
  /// give those. The groups of `split` and `subgroup` have them anyway.
  std::vector<int> globalRanks;
  /// What errors call a timeout that is not the one of WIGWAG_TIMEOUT.
  std::string timeoutName = "Options::timeout";
};

}  // namespace wigwag
