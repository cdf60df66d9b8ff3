#pragma once

#include <wigwag/c_api.h>
#include <wigwag/error.h>

#include <string>

namespace wigwag::detail::c {

// Makes the exception that is being handled this thread's last error.
WigwagStatus recordFailure() noexcept;

// What wigwagSetCallSite set applies to one call only.
void clearCallSite() noexcept;

// The body of every C function that has a status.
template <class Body>
WigwagStatus guarded(Body body) noexcept {
  WigwagStatus status = kWigwagSuccess;
  try {
    body();
  } catch (...) {
    status = recordFailure();
  }
  clearCallSite();
  return status;
}

template <class T>
T& required(T* pointer, const char* role) {
  if (pointer == nullptr) throw ArgumentError(std::string("the ") + role + " is a null pointer");
  return *pointer;
}

// What a build without CUDA throws where the GPU is asked for.
class NoCudaError : public Error {
 public:
  NoCudaError() : Error("this build of Wigwag has no CUDA part") {}
};

}  // namespace wigwag::detail::c
