#pragma once

// c_api/ implements <wigwag/c_api.h> on the public C++ API. A `WigwagComm` holds a host or a GPU
// communicator, and `guarded` turns an exception into a status and this thread's last error. Every
// function runs on its caller's thread.

#include <wigwag/c_api.h>
#include <wigwag/communicator.h>

#include <atomic>
#include <optional>
#include <string>

#include "c_api/status.h"
#include "core/data_type.h"

#if WIGWAG_HAS_CUDA
#include <wigwag/cuda/communicator.h>
#endif

// Holds one of the two communicators.
struct WigwagComm {
  // Calls `visit(communicator)`, or `visit(communicator, stream)` for the GPU's. Their calls differ
  // only in that argument.
  template <class Visit>
  auto visit(Visit visit) {
#if WIGWAG_HAS_CUDA
    if (gpu) return visit(*gpu, stream.load());
#endif
    return visit(*host);
  }

  std::optional<wigwag::Communicator> host;
#if WIGWAG_HAS_CUDA
  std::optional<wigwag::CudaCommunicator> gpu;
#endif
  std::atomic<WigwagStream> stream = nullptr;
};

namespace wigwag::detail::c {

// The body of a C function on a communicator. See WigwagComm::visit.
template <class Visit>
WigwagStatus withCommunicator(const WigwagComm* comm, Visit visit) noexcept {
  return guarded([&] { required(const_cast<WigwagComm*>(comm), "communicator").visit(visit); });
}

// The C constants are converted by a cast, so each must have the number of its C++ enumerator.
#define WIGWAG_SAME(name) (kWigwag##name == static_cast<int>(DataType::k##name))
static_assert(WIGWAG_SAME(Bool) && WIGWAG_SAME(Int8) && WIGWAG_SAME(UInt8) && WIGWAG_SAME(Int16) &&
              WIGWAG_SAME(UInt16) && WIGWAG_SAME(Int32) && WIGWAG_SAME(UInt32) &&
              WIGWAG_SAME(Int64) && WIGWAG_SAME(UInt64) && WIGWAG_SAME(Float8E4M3) &&
              WIGWAG_SAME(Float8E5M2) && WIGWAG_SAME(Float16) && WIGWAG_SAME(BFloat16) &&
              WIGWAG_SAME(Float32) && WIGWAG_SAME(Float64) && WIGWAG_SAME(Complex64) &&
              WIGWAG_SAME(Complex128) && WIGWAG_SAME(Opaque));
#undef WIGWAG_SAME
#define WIGWAG_SAME(name) (kWigwag##name == static_cast<int>(ReduceOp::k##name))
static_assert(WIGWAG_SAME(Sum) && WIGWAG_SAME(Average) && WIGWAG_SAME(Product) &&
              WIGWAG_SAME(Min) && WIGWAG_SAME(Max) && WIGWAG_SAME(BitAnd) && WIGWAG_SAME(BitOr) &&
              WIGWAG_SAME(BitXor));
#undef WIGWAG_SAME
static_assert(kWigwagAnySource == kAnySource && kWigwagNoColour == kNoColour &&
              kWigwagMaxDimensions == kMaxDimensions);

inline DataType typeOf(WigwagType type) {
  static_assert(!isValid(static_cast<DataType>(kWigwagOpaque + 1)), "a DataType has no C name");
  if (type >= 0 && type <= kWigwagOpaque) return static_cast<DataType>(type);
  throw ArgumentError(std::to_string(type) + " is not a WigwagType");
}

// C has no reductions that take a factor or a function.
inline Reduction reductionOf(WigwagOp op) {
  static_assert(static_cast<ReduceOp>(kWigwagBitXor + 1) == ReduceOp::kPremultipliedSum,
                "a ReduceOp has no C name");
  if (op >= 0 && op <= kWigwagBitXor) return static_cast<ReduceOp>(op);
  throw ArgumentError(std::to_string(op) + " is not a WigwagOp");
}

// The last argument of a send or a receive: the tag on the host, and the stream on a GPU.
inline std::int64_t tagOrStream(std::int64_t tag) { return tag; }

inline WigwagStream tagOrStream(std::int64_t tag, WigwagStream stream) {
  if (tag != 0) throw ArgumentError("a message between GPUs has no tag: pass 0");
  return stream;
}

// Calls `receive` and reports what arrived. A GPU's returns nothing: it gets just what was `asked`.
template <class Receive>
void reportReceive(Receive receive, Received asked, WigwagReceived* report) {
  if constexpr (std::is_void_v<decltype(receive())>) {
    receive();
  } else {
    asked = receive();
  }
  if (report != nullptr) *report = {asked.source, asked.count};
}

}  // namespace wigwag::detail::c
