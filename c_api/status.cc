#include "c_api/status.h"

#include <array>
#include <cstdio>
#include <new>

#if WIGWAG_HAS_CUDA
#include <wigwag/cuda/runtime.h>
#endif

namespace wigwag::detail::c {
namespace {

struct CallSite {
  std::array<char, 512> file;
  int line;
};

thread_local CallSite callSite;
thread_local std::string lastMessage;
thread_local const char* lastError = "";

template <class Kind>
bool isA(const std::exception& error) {
  return dynamic_cast<const Kind*>(&error) != nullptr;
}

WigwagStatus statusOf(const std::exception& error) noexcept {
  if (isA<ArgumentError>(error)) return kWigwagArgumentError;
  if (isA<SetupError>(error)) return kWigwagSetupError;
  if (isA<PeerError>(error)) return kWigwagPeerError;
  if (isA<TimeoutError>(error)) return kWigwagTimeoutError;
  if (isA<MismatchError>(error)) return kWigwagMismatchError;
  if (isA<AbortError>(error)) return kWigwagAbortError;
  if (isA<ResourceError>(error) || isA<std::bad_alloc>(error)) return kWigwagResourceError;
#if WIGWAG_HAS_CUDA
  if (isA<CudaError>(error)) return kWigwagCudaError;
#endif
  return isA<NoCudaError>(error) ? kWigwagCudaError : kWigwagOtherError;
}

void setLastError(const char* message) noexcept {
  try {
    lastMessage = callSite.file.data();
    if (!lastMessage.empty()) lastMessage += ':' + std::to_string(callSite.line) + ": ";
    lastMessage += message;
    lastError = lastMessage.c_str();
  } catch (const std::bad_alloc&) {
    lastError = "a call failed, and there was no memory for its message";
  }
}

}  // namespace

WigwagStatus recordFailure() noexcept {
  try {
    throw;
  } catch (const std::exception& error) {
    setLastError(error.what());
    return statusOf(error);
  } catch (...) {
    setLastError("an exception of an unknown kind");
    return kWigwagOtherError;
  }
}

void clearCallSite() noexcept { callSite.file[0] = '\0'; }

}  // namespace wigwag::detail::c

const char* wigwagLastError() { return wigwag::detail::c::lastError; }

void wigwagSetCallSite(const char* file, int line) {
  auto& site = wigwag::detail::c::callSite;
  std::snprintf(site.file.data(), site.file.size(), "%s", file != nullptr ? file : "");
  site.line = line;
}
