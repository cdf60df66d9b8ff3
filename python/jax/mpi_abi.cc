// The 15 MPI functions that XLA's CPU collectives call, and the constants that they pass.
//
// jaxlib contains MPItrampoline, which looks each MPI name up in this library with the prefix
// MPIABI_. Every handle is a pointer-sized integer, and this library chooses the constants' values.
// The functions serve XLA's use of them and no other: there are no wildcards, statuses or derived
// types. XLA makes one collective at a time on each device, in program order, from any of its
// threads.

#include <wigwag/collective_op.h>
#include <wigwag/error.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "python/jax/job.h"
#include "python/jax/status.h"
#include "python/library/text.h"

namespace wigwag::jax {
namespace {

using Handle = std::uintptr_t;

// What a communicator's handle points to.
struct Group {
  std::shared_ptr<Job> job;
  std::shared_ptr<Communicator> communicator;
  int rank = 0;
  int size = 1;
  // Whether its first call was the one that Python makes for a group that it has announced. If not,
  // a computation that was queued earlier has taken an announcement that was meant for another.
  bool isConfirmed = false;
  // Why there is no communicator. XLA ignores the status of a split, so every call reports this.
  std::exception_ptr error;
};

// XLA starts the messages of a permutation, and then waits for each on the same thread.
struct PendingMessages {
  Handle group = 0;
  std::vector<Request> requests;  // a request's handle is its index plus one
  std::size_t finished = 0;
};

thread_local PendingMessages pending;

constexpr Handle kWorld = 1;
constexpr int kThreadMultiple = 3;
constexpr std::size_t kMaxErrorString = 1024;  // the size of the caller's buffer

// The first call on a group is an allgather of this value and a device's id.
constexpr std::int32_t kConfirmation = 0x57696777;

// 0 is left to the constants that XLA does not use.
template <class Enum>
constexpr Handle handleOf(Enum value) {
  return static_cast<Handle>(value) + 1;
}

template <class Enum>
Enum valueOf(Handle handle) {
  if (handle == 0) throw ArgumentError("XLA used an MPI type or operation that Wigwag lacks");
  return static_cast<Enum>(handle - 1);
}

Group& groupOf(Handle handle) { return *reinterpret_cast<Group*>(handle); }

template <class Void>
BasicBuffer<Void> bufferOf(Void* data, int count, Handle type, int parts = 1) {
  if (count < 0) {
    throw ArgumentError(
        "XLA's MPI interface cannot count 2^31 elements or more, or so many bytes in a permutation "
        "or an all-to-all. Split the array");
  }
  return {data, static_cast<std::size_t>(count) * parts, valueOf<DataType>(type)};
}

// XLA frees its buffers as soon as a call fails, even if messages are pending. So a failure first
// ends them all.
template <class Function>
int callOn(Handle handle, const Function& function) noexcept {
  const int status = statusOf([&] {
    if (handle <= kWorld) throw ArgumentError("XLA made a call on a group that it had not split");
    const Group& group = groupOf(handle);
    if (group.error) std::rethrow_exception(group.error);
    if (!group.isConfirmed) throw unknownGroup();
    function(*group.communicator);
  });
  if (status != kSuccess) {
    if (handle > kWorld && groupOf(handle).job) groupOf(handle).job->abort(lastError());
    pending = {};
  }
  return status;
}

Handle addPending(Handle group, Request request) {
  pending.group = group;
  pending.requests.push_back(std::move(request));
  return pending.requests.size();
}

}  // namespace

// The version of the interface, and of this implementation of it.
WIGWAG_JAX_EXPORT const int mpiabi_version_major = 2;
WIGWAG_JAX_EXPORT const int mpiabi_version_minor = 10;
WIGWAG_JAX_EXPORT const int mpiabi_version_patch = 0;
WIGWAG_JAX_EXPORT const int mpiwrapper_version_major = 0;
WIGWAG_JAX_EXPORT const int mpiwrapper_version_minor = 0;
WIGWAG_JAX_EXPORT const int mpiwrapper_version_patch = 0;

// MPItrampoline calls the function once it has accepted this library. Python reads the variable.
extern "C" {
[[gnu::visibility("default")]] bool wigwag_jax_is_attached = false;
}
WIGWAG_JAX_EXPORT void mpiwrapper_export_fortran_constants_() { wigwag_jax_is_attached = true; }

WIGWAG_JAX_EXPORT const std::int32_t wigwag_jax_confirmation = kConfirmation;

WIGWAG_JAX_EXPORT const int MPIABI_SUCCESS = kSuccess;
WIGWAG_JAX_EXPORT const int MPIABI_UNDEFINED = kNoColour;
WIGWAG_JAX_EXPORT const int MPIABI_THREAD_FUNNELED = 1;
WIGWAG_JAX_EXPORT const Handle MPIABI_COMM_WORLD = kWorld;
WIGWAG_JAX_EXPORT const Handle MPIABI_STATUS_IGNORE = 0;

WIGWAG_JAX_EXPORT const Handle MPIABI_BYTE = handleOf(DataType::kUInt8);
WIGWAG_JAX_EXPORT const Handle MPIABI_INT8_T = handleOf(DataType::kInt8);
WIGWAG_JAX_EXPORT const Handle MPIABI_INT16_T = handleOf(DataType::kInt16);
WIGWAG_JAX_EXPORT const Handle MPIABI_INT32_T = handleOf(DataType::kInt32);
WIGWAG_JAX_EXPORT const Handle MPIABI_INT64_T = handleOf(DataType::kInt64);
WIGWAG_JAX_EXPORT const Handle MPIABI_UINT8_T = handleOf(DataType::kUInt8);
WIGWAG_JAX_EXPORT const Handle MPIABI_UINT16_T = handleOf(DataType::kUInt16);
WIGWAG_JAX_EXPORT const Handle MPIABI_UINT32_T = handleOf(DataType::kUInt32);
WIGWAG_JAX_EXPORT const Handle MPIABI_UINT64_T = handleOf(DataType::kUInt64);
WIGWAG_JAX_EXPORT const Handle MPIABI_FLOAT = handleOf(DataType::kFloat32);
WIGWAG_JAX_EXPORT const Handle MPIABI_DOUBLE = handleOf(DataType::kFloat64);
WIGWAG_JAX_EXPORT const Handle MPIABI_C_COMPLEX = handleOf(DataType::kComplex64);
WIGWAG_JAX_EXPORT const Handle MPIABI_C_DOUBLE_COMPLEX = handleOf(DataType::kComplex128);

WIGWAG_JAX_EXPORT const Handle MPIABI_SUM = handleOf(ReduceOp::kSum);
WIGWAG_JAX_EXPORT const Handle MPIABI_PROD = handleOf(ReduceOp::kProduct);
WIGWAG_JAX_EXPORT const Handle MPIABI_MIN = handleOf(ReduceOp::kMin);
WIGWAG_JAX_EXPORT const Handle MPIABI_MAX = handleOf(ReduceOp::kMax);

// Python has connected the ranks already, because XLA ignores this status.
WIGWAG_JAX_EXPORT int MPIABI_Init_thread(int* /*argc*/, char*** /*argv*/, int /*required*/,
                                         int* provided) {
  *provided = kThreadMultiple;
  return statusOf(Job::current);
}

// JAX calls this at exit, while computations may still be queued. So the job stays connected until
// its last group is freed and the process ends.
WIGWAG_JAX_EXPORT int MPIABI_Finalize() { return kSuccess; }

// XLA makes groups only on a thread of which this is true, and it uses those of its pool.
WIGWAG_JAX_EXPORT int MPIABI_Is_thread_main(int* flag) {
  *flag = 1;
  return kSuccess;
}

WIGWAG_JAX_EXPORT int MPIABI_Error_string(int /*status*/, char* text, int* length) {
  const int whole = std::snprintf(text, kMaxErrorString, "wigwag: %s", lastError().c_str());
  *length = std::min(whole, static_cast<int>(kMaxErrorString) - 1);
  return kSuccess;
}

// Only the ranks of the new group call this, so `colour` cannot tell who they are.
WIGWAG_JAX_EXPORT int MPIABI_Comm_split(Handle /*world*/, int /*colour*/, int key, Handle* result) {
  auto* const group = new Group;
  *result = reinterpret_cast<Handle>(group);
  group->rank = key;
  try {
    group->job = Job::current();
    group->communicator = group->job->takeGroup(key);
    group->size = group->communicator->size();
    return kSuccess;
  } catch (const std::exception& error) {
    // XLA's all-to-all fails on the group's size before it makes a call that could report this.
    wigwag::python::logWarning(std::string("cannot make a group for JAX: ") + error.what());
    group->error = std::current_exception();
    return kFailure;
  }
}

WIGWAG_JAX_EXPORT int MPIABI_Comm_free(Handle* group) {
  if (*group > kWorld) delete &groupOf(*group);
  *group = 0;
  return kSuccess;
}

WIGWAG_JAX_EXPORT int MPIABI_Comm_rank(Handle group, int* rank) {
  return statusOf(
      [&] { *rank = group == kWorld ? Job::current()->world().rank() : groupOf(group).rank; });
}

WIGWAG_JAX_EXPORT int MPIABI_Comm_size(Handle group, int* size) {
  return statusOf(
      [&] { *size = group == kWorld ? Job::current()->world().size() : groupOf(group).size; });
}

WIGWAG_JAX_EXPORT int MPIABI_Allreduce(const void* input, void* output, int count, Handle type,
                                       Handle op, Handle group) {
  return callOn(group, [&](Communicator& ranks) {
    ranks.allreduce(bufferOf(input, count, type), bufferOf(output, count, type),
                    valueOf<ReduceOp>(op));
  });
}

WIGWAG_JAX_EXPORT int MPIABI_Allgather(const void* input, int inputCount, Handle inputType,
                                       void* output, int partCount, Handle outputType,
                                       Handle group) {
  const bool confirms = group > kWorld && !groupOf(group).isConfirmed && inputCount == 2 &&
                        inputType == MPIABI_INT32_T &&
                        *static_cast<const std::int32_t*>(input) == kConfirmation;
  if (confirms) groupOf(group).isConfirmed = true;
  return callOn(group, [&](Communicator& ranks) {
    const CollectiveOp op{.collective = Collective::kAllgather,
                          .input = bufferOf(input, inputCount, inputType),
                          .output = bufferOf(output, partCount, outputType, ranks.size())};
    confirms ? ranks.runForSetUp(op) : ranks.run(op);
  });
}

WIGWAG_JAX_EXPORT int MPIABI_Reduce_scatter(const void* input, void* output, const int* counts,
                                            Handle type, Handle op, Handle group) {
  return callOn(group, [&](Communicator& ranks) {
    if (std::count(counts, counts + ranks.size(), counts[0]) != ranks.size())
      throw ArgumentError("XLA asked for a reduce-scatter with uneven parts, which Wigwag lacks");
    ranks.reduceScatter(bufferOf(input, counts[0], type, ranks.size()),
                        bufferOf(output, counts[0], type), valueOf<ReduceOp>(op));
  });
}

// One step of an all-to-all.
WIGWAG_JAX_EXPORT int MPIABI_Sendrecv(const void* input, int inputCount, Handle inputType,
                                      int destination, int sendTag, void* output, int outputCount,
                                      Handle outputType, int source, int receiveTag, Handle group,
                                      void* /*status*/) {
  return callOn(group, [&](Communicator& ranks) {
    addPending(group,
               ranks.sendAsync(bufferOf(input, inputCount, inputType), destination, sendTag));
    ranks.receive(bufferOf(output, outputCount, outputType), source, receiveTag);
    pending.requests.back().wait();
    pending.requests.pop_back();
  });
}

WIGWAG_JAX_EXPORT int MPIABI_Isend(const void* data, int count, Handle type, int destination,
                                   int tag, Handle group, Handle* request) {
  return callOn(group, [&](Communicator& ranks) {
    *request = addPending(group, ranks.sendAsync(bufferOf(data, count, type), destination, tag));
  });
}

WIGWAG_JAX_EXPORT int MPIABI_Irecv(void* data, int count, Handle type, int source, int tag,
                                   Handle group, Handle* request) {
  return callOn(group, [&](Communicator& ranks) {
    *request = addPending(group, ranks.receiveAsync(bufferOf(data, count, type), source, tag));
  });
}

WIGWAG_JAX_EXPORT int MPIABI_Wait(Handle* request, void* /*status*/) {
  return callOn(pending.group, [&](Communicator& /*ranks*/) {
    pending.requests.at(std::exchange(*request, 0) - 1).wait();
    if (++pending.finished == pending.requests.size()) pending = {};
  });
}

}  // namespace wigwag::jax
