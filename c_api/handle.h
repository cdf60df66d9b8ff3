#pragma once

#include <wigwag/c_api.h>
#include <wigwag/communicator.h>

#include <atomic>
#include <optional>
#include <string>

#include "c_api/status.h"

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
WigwagStatus on(const WigwagComm* comm, Visit visit) noexcept {
  return guarded([&] { required(const_cast<WigwagComm*>(comm), "communicator").visit(visit); });
}

static_assert(kWigwagOpaque == static_cast<int>(DataType::kOpaque) &&
              kWigwagBitXor == static_cast<int>(ReduceOp::kBitXor) &&
              kWigwagAnySource == kAnySource && kWigwagNoColour == kNoColour &&
              kWigwagMaxDimensions == kMaxDimensions);

inline DataType typeOf(WigwagType type) {
  if (type >= 0 && type <= kWigwagOpaque) return static_cast<DataType>(type);
  throw ArgumentError(std::to_string(type) + " is not a WigwagType");
}

inline Reduction reductionOf(WigwagOp op) {
  if (op >= 0 && op <= kWigwagBitXor) return static_cast<ReduceOp>(op);
  throw ArgumentError(std::to_string(op) + " is not a WigwagOp");
}

// What takes the tag's place in a message's call: the tag, or on a GPU the stream.
inline std::int64_t tagOrStream(std::int64_t tag) { return tag; }

inline WigwagStream tagOrStream(std::int64_t tag, WigwagStream stream) {
  if (tag != 0) throw ArgumentError("a message between GPUs has no tag: pass 0");
  return stream;
}

// `receive` tells what it took in, unless it is the GPU's, which takes exactly what was `asked`.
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
