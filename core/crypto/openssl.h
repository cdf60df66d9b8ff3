#pragma once

#include <openssl/crypto.h>

#include "core/mutex.h"
#include "core/os/file_descriptor.h"

namespace wigwag::detail::crypto {

// Call this before each use of OpenSSL, and hold the mutex throughout: OpenSSL takes locks of its
// own, which a forked child must not inherit from another thread.
//
// Ranks still connect while the process exits, so OpenSSL is asked not to shut down then. If
// another library has initialised it first, it shuts down all the same, and a later use would
// crash. So this returns false once the shutdown has begun, and makes the shutdown wait for a use
// that has begun.
inline bool initOpenSsl() WIGWAG_REQUIRES(os::forkMutex()) {
  if (OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr) != 1) return false;
#if OPENSSL_VERSION_NUMBER < 0x40000000  // later versions register no handler with atexit
  [[maybe_unused]] static const int registered =
      OPENSSL_atexit([] { const MutexLock lock(os::forkMutex()); });
#endif
  return true;
}

}  // namespace wigwag::detail::crypto
