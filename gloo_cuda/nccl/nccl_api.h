#pragma once

// The part of NCCL's binary interface that Wigwag uses, so that the build needs no nccl.h.

#include <array>
#include <cstddef>
#include <limits>

#include "gloo_cuda/devices/device.h"

namespace wigwag::detail::gpu::nccl {

// NOLINTBEGIN(performance-enum-size): they are C's enums

enum class Result : int { kSuccess = 0, kInvalidUsage = 5, kRemoteError = 6, kInProgress = 7 };

enum class Type : int {
  kInt8,
  kUInt8,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kFloat16,
  kFloat32,
  kFloat64,
  kBFloat16
};

// A premultiplied sum gets a value of its own when it is made.
enum class Operation : int { kSum, kProduct, kMax, kMin, kAverage };

enum class ScalarPlace : int { kHost = 1 };

// NOLINTEND(performance-enum-size)

struct Comm;

struct UniqueId {
  std::array<char, 128> bytes{};
};

// As it was in NCCL 2.18. Later versions take their defaults for the fields that they have added.
struct Config {
  static constexpr int kDefault = std::numeric_limits<int>::min();

  std::size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21800;
  int blocking = kDefault;
  int cgaClusterSize = kDefault;
  int minCtas = kDefault;
  int maxCtas = kDefault;
  const char* netName = nullptr;
  int splitShare = kDefault;
  int trafficClass = kDefault;  // padding in 2.18
};

// Each member is NCCL's function of that name.
struct NcclApi {
  // Takes the copy that the process has loaded, such as torch's, before it looks for another.
  // Throws SetupError if there is none, or it is older than 2.18.
  static const NcclApi& load();

  Result (*getUniqueId)(UniqueId* id);
  Result (*commInitRankConfig)(Comm** comm, int size, UniqueId id, int rank, Config* config);
  Result (*commGetAsyncError)(Comm* comm, Result* state);
  Result (*commSplit)(Comm* comm, int colour, int key, Comm** part, Config* config);
  Result (*commAbort)(Comm* comm);
  Result (*commDestroy)(Comm* comm);
  const char* (*getErrorString)(Result result);
  const char* (*getLastError)(Comm* comm);

  Result (*groupStart)();
  Result (*groupEnd)();
  Result (*redOpCreatePreMulSum)(Operation* op, void* factor, Type type, ScalarPlace place,
                                 Comm* comm);
  Result (*redOpDestroy)(Operation op, Comm* comm);

  using Stream = devices::Stream;
  Result (*allReduce)(const void* input, void* output, std::size_t count, Type type, Operation op,
                      Comm* comm, Stream stream);
  Result (*reduce)(const void* input, void* output, std::size_t count, Type type, Operation op,
                   int root, Comm* comm, Stream stream);
  Result (*reduceScatter)(const void* input, void* output, std::size_t count, Type type,
                          Operation op, Comm* comm, Stream stream);
  Result (*broadcast)(const void* input, void* output, std::size_t count, Type type, int root,
                      Comm* comm, Stream stream);
  Result (*allGather)(const void* input, void* output, std::size_t count, Type type, Comm* comm,
                      Stream stream);
  Result (*send)(const void* data, std::size_t count, Type type, int peer, Comm* comm,
                 Stream stream);
  Result (*recv)(void* data, std::size_t count, Type type, int peer, Comm* comm, Stream stream);
};

}  // namespace wigwag::detail::gpu::nccl
