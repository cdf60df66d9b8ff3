#pragma once

// Wigwag for C11, and for any language that can call C.
//
// Each call does what the C++ call of that name does. Counts are elements. No exception comes out:
// a call returns a status, and wigwagLastError has the message.

#include <stddef.h>
#include <stdint.h>
#include <wigwag/export.h>
#include <wigwag/version.h>

#ifdef __cplusplus
extern "C" {
#endif

// The three kinds of constant are plain ints, so that any other value can be passed and refused.

/// Success, or the class of the error. The communicator stays usable after kWigwagArgumentError.
typedef int WigwagStatus;
enum {
  kWigwagSuccess = 0,
  kWigwagArgumentError = 1,
  kWigwagSetupError = 2,
  kWigwagPeerError = 3,
  kWigwagTimeoutError = 4,
  kWigwagMismatchError = 5,
  kWigwagAbortError = 6,
  kWigwagResourceError = 7,
  kWigwagCudaError = 8,
  kWigwagOtherError = 9,
};

typedef int WigwagType;
enum {
  kWigwagBool = 0,
  kWigwagInt8 = 1,
  kWigwagUInt8 = 2,
  kWigwagInt16 = 3,
  kWigwagUInt16 = 4,
  kWigwagInt32 = 5,
  kWigwagUInt32 = 6,
  kWigwagInt64 = 7,
  kWigwagUInt64 = 8,
  kWigwagFloat8E4M3 = 9,
  kWigwagFloat8E5M2 = 10,
  kWigwagFloat16 = 11,
  kWigwagBFloat16 = 12,
  kWigwagFloat32 = 13,
  kWigwagFloat64 = 14,
  kWigwagComplex64 = 15,
  kWigwagComplex128 = 16,
  kWigwagOpaque = 17,  ///< any other type in an array; elsewhere, bytes that cannot be reduced
};

typedef int WigwagOp;
enum {
  kWigwagSum = 0,
  kWigwagAverage = 1,
  kWigwagProduct = 2,
  kWigwagMin = 3,
  kWigwagMax = 4,
  kWigwagBitAnd = 5,
  kWigwagBitOr = 6,
  kWigwagBitXor = 7,
};

enum { kWigwagAnySource = -1, kWigwagNoColour = -1, kWigwagMaxDimensions = 15 };

/// One rank's handle on a group of ranks, for host buffers or for GPU buffers.
typedef struct WigwagComm WigwagComm;

/// A `cudaStream_t`.
typedef struct CUstream_st* WigwagStream;

// Errors.

/// The message of this thread's last call that failed, or "". It lasts until another one fails.
WIGWAG_API const char* wigwagLastError(void);

/// If this thread's next call fails, its message begins with "file:line: ". `file` is copied.
WIGWAG_API void wigwagSetCallSite(const char* file, int line);

/// Makes `call` with its call site set, and evaluates to its status.
#define WIGWAG_CALL(call) (wigwagSetCallSite(__FILE__, __LINE__), (call))

// Communicators. The options come from the WIGWAG_* variables. On failure `*result` is null.

/// Under mpirun or srun, or from RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
WIGWAG_API WigwagStatus wigwagCommFromEnvironment(WigwagComm** result);

/// Finds the other ranks through files in a directory that they all see.
WIGWAG_API WigwagStatus wigwagCommFromDirectory(const char* directory, int rank, int size,
                                                WigwagComm** result);

/// A collective that makes a communicator for buffers on the current GPU. Its calls only enqueue
/// their work, on `stream`. `world` need not outlive it.
WIGWAG_API WigwagStatus wigwagCommOnDevice(WigwagComm* world, WigwagStream stream,
                                           WigwagComm** result);

/// Split and shrink take a communicator for host buffers. kWigwagNoColour gives a null result.
WIGWAG_API WigwagStatus wigwagCommSplit(WigwagComm* comm, int colour, int key, WigwagComm** result);
WIGWAG_API WigwagStatus wigwagCommShrink(WigwagComm* comm, WigwagComm** result);

/// A collective that admits `count` processes which call wigwagCommJoin with the same directory.
/// They take the highest ranks. On success the result replaces `comm`, which must still be
/// destroyed. If a newcomer dies or does not come, `comm` stays usable.
WIGWAG_API WigwagStatus wigwagCommGrow(WigwagComm* comm, const char* directory, int count,
                                       WigwagComm** result);
WIGWAG_API WigwagStatus wigwagCommJoin(const char* directory, WigwagComm** result);

/// How many collectives have succeeded on this rank, in a communicator for host buffers.
WIGWAG_API WigwagStatus wigwagCommFinishedCalls(WigwagComm* comm, uint64_t* calls);
/// Of the result of a shrink: how many had succeeded on every survivor, in the old communicator.
WIGWAG_API WigwagStatus wigwagCommFinishedBeforeShrink(WigwagComm* comm, uint64_t* calls);

/// Waits for the calls in flight. `comm` may be null.
WIGWAG_API void wigwagCommDestroy(WigwagComm* comm);

WIGWAG_API WigwagStatus wigwagCommRank(const WigwagComm* comm, int* rank);
WIGWAG_API WigwagStatus wigwagCommSize(const WigwagComm* comm, int* size);
WIGWAG_API WigwagStatus wigwagCommSetTimeout(WigwagComm* comm, int64_t milliseconds);
WIGWAG_API WigwagStatus wigwagCommAbort(WigwagComm* comm, const char* reason);

/// Changes the stream of a GPU communicator's later calls.
WIGWAG_API WigwagStatus wigwagCommSetStream(WigwagComm* comm, WigwagStream stream);

/// The communicator's error, if it has failed. On a GPU, call it after waiting for the stream.
WIGWAG_API WigwagStatus wigwagCommCheck(const WigwagComm* comm);

// Memory.

/// Zeros that the other ranks of this host can map, as in a wigwag::SharedBuffer. 0 bytes give
/// null.
WIGWAG_API WigwagStatus wigwagSharedAlloc(size_t bytes, void** result);
/// Takes null too.
WIGWAG_API WigwagStatus wigwagSharedFree(void* memory);

// Collectives. `count` is the length of one rank's part, and `counts` has one for each rank. A
// buffer that only the root uses may be null elsewhere. A reduction is in place if input is output.

WIGWAG_API WigwagStatus wigwagAllreduce(WigwagComm* comm, const void* input, void* output,
                                        size_t count, WigwagType type, WigwagOp op);
WIGWAG_API WigwagStatus wigwagReduce(WigwagComm* comm, const void* input, void* output,
                                     size_t count, WigwagType type, WigwagOp op, int root);
WIGWAG_API WigwagStatus wigwagReduceScatter(WigwagComm* comm, const void* input, void* output,
                                            size_t count, WigwagType type, WigwagOp op);
WIGWAG_API WigwagStatus wigwagReduceScatterv(WigwagComm* comm, const void* input, void* output,
                                             const size_t* counts, WigwagType type, WigwagOp op);
WIGWAG_API WigwagStatus wigwagBroadcast(WigwagComm* comm, void* data, size_t count, WigwagType type,
                                        int root);
WIGWAG_API WigwagStatus wigwagAllgather(WigwagComm* comm, const void* input, void* output,
                                        size_t count, WigwagType type);
WIGWAG_API WigwagStatus wigwagAllgatherv(WigwagComm* comm, const void* input, void* output,
                                         const size_t* counts, WigwagType type);
WIGWAG_API WigwagStatus wigwagGather(WigwagComm* comm, const void* input, void* output,
                                     size_t count, WigwagType type, int root);
WIGWAG_API WigwagStatus wigwagGatherv(WigwagComm* comm, const void* input, void* output,
                                      const size_t* counts, WigwagType type, int root);
WIGWAG_API WigwagStatus wigwagScatter(WigwagComm* comm, const void* input, void* output,
                                      size_t count, WigwagType type, int root);
WIGWAG_API WigwagStatus wigwagScatterv(WigwagComm* comm, const void* input, void* output,
                                       const size_t* counts, WigwagType type, int root);
WIGWAG_API WigwagStatus wigwagAlltoall(WigwagComm* comm, const void* input, void* output,
                                       size_t count, WigwagType type);
WIGWAG_API WigwagStatus wigwagAlltoallv(WigwagComm* comm, const void* input, void* output,
                                        const size_t* inputCounts, const size_t* outputCounts,
                                        WigwagType type);
WIGWAG_API WigwagStatus wigwagBarrier(WigwagComm* comm);

// Messages. On a GPU the tag is 0, the source is a rank, and both sides have the same length.

typedef struct WigwagReceived {
  int source;
  size_t count;
} WigwagReceived;

WIGWAG_API WigwagStatus wigwagSend(WigwagComm* comm, const void* data, size_t count,
                                   WigwagType type, int destination, int64_t tag);
/// `received` may be null.
WIGWAG_API WigwagStatus wigwagReceive(WigwagComm* comm, void* data, size_t count, WigwagType type,
                                      int source, int64_t tag, WigwagReceived* received);

// Strided arrays.

typedef struct WigwagDimension {
  size_t extent;
  ptrdiff_t stride;  ///< in bytes; may be negative
} WigwagDimension;

/// A view of an array, whose last dimension runs fastest. <wigwag/fortran.h> makes one too.
typedef struct WigwagArray {
  void* base;  ///< the element whose indices are all 0
  size_t elementSize;
  WigwagType type;
  int dimensionCount;
  WigwagDimension dimensions[kWigwagMaxDimensions];
} WigwagArray;

/// Fills `array`. Null `strides` mean a dense one. `elementSize` may be 0 unless the type is
/// opaque.
WIGWAG_API WigwagStatus wigwagArrayDescribe(WigwagArray* array, void* base, WigwagType type,
                                            size_t elementSize, int dimensionCount,
                                            const ptrdiff_t* extents, const ptrdiff_t* strides);

WIGWAG_API WigwagStatus wigwagAllreduceArray(WigwagComm* comm, const WigwagArray* data,
                                             WigwagOp op);
WIGWAG_API WigwagStatus wigwagBroadcastArray(WigwagComm* comm, const WigwagArray* data, int root);
WIGWAG_API WigwagStatus wigwagSendArray(WigwagComm* comm, const WigwagArray* data, int destination,
                                        int64_t tag);
WIGWAG_API WigwagStatus wigwagReceiveArray(WigwagComm* comm, const WigwagArray* data, int source,
                                           int64_t tag, WigwagReceived* received);

/// A zeroed descriptor in managed memory, for the host and for kernels.
WIGWAG_API WigwagStatus wigwagArrayAllocateManaged(WigwagArray** result);
/// `array` is from wigwagArrayAllocateManaged, or null.
WIGWAG_API WigwagStatus wigwagArrayFreeManaged(WigwagArray* array);
/// Takes the value of `host` now, and writes it to `deviceCopy` in the order of `stream`.
WIGWAG_API WigwagStatus wigwagArraySync(WigwagArray* deviceCopy, const WigwagArray* host,
                                        WigwagStream stream);

#ifdef __cplusplus
}
#endif
