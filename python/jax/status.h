#pragma once

// Turns exceptions into the status codes of a C interface.

#include <exception>
#include <string>

// On what XLA or Python looks up by name.
#define WIGWAG_JAX_EXPORT extern "C" [[gnu::visibility("default")]]

namespace wigwag::jax {

inline constexpr int kSuccess = 0;
inline constexpr int kFailure = 1;

// The message of this thread's last failure. XLA asks for it right after the call, on that thread.
std::string& lastError();

template <class Function>
int statusOf(const Function& function) noexcept {
  try {
    function();
    return kSuccess;
  } catch (const std::exception& error) {
    lastError() = error.what();
    return kFailure;
  }
}

}  // namespace wigwag::jax
