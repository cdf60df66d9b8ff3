#pragma once

// core/os/ wraps what the library needs from Linux. `FileDescriptor`, `SharedMemory` and
// `DynamicLibrary` own their resources, and socket.h has non-blocking sockets over `SocketAddress`.
// No thread runs here, but the library's threads are started by `startThread`.

#include <cstdint>
#include <functional>
#include <thread>

namespace wigwag::detail::os {

// From the kernel's generator, so forked ranks never repeat each other. Never 0.
std::uint64_t randomId();

// Starts a named thread that takes no asynchronous signals. Throws ResourceError.
std::thread startThread(const char* name, std::function<void()> body);

// Tells the processor that this thread is spinning.
inline void cpuRelax() noexcept {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");  // `yield` takes no time on a core with one thread, as Arm's servers have
#endif
}

}  // namespace wigwag::detail::os
