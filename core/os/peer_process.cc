#include "core/os/peer_process.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>
#include <wigwag/error.h>

#include <filesystem>
#include <system_error>

namespace wigwag::detail::os {
namespace {

bool leadsTo(const std::string& path, const SharedFile& file) {
  std::error_code ignored;
  return std::filesystem::read_symlink(path, ignored).native().find(SharedFile::nameOf(file.id)) !=
         std::string::npos;
}

std::string pathOf(int pid, const SharedFile& file) {
  return fmt::format("/proc/{}/fd/{}", pid, file.descriptor);
}

FileDescriptor openPath(const std::string& path, int flags) {
  return FileDescriptor::open(path, [&] { return open(path.c_str(), flags | O_CLOEXEC); });
}

}  // namespace

std::string SharedFile::nameOf(std::uint64_t id) { return fmt::format("wigwag-{:016x}", id); }

PeerProcess PeerProcess::self() noexcept {
  PeerProcess process;
  struct stat status{};
  if (stat("/proc/self/ns/pid", &status) == 0) process.pidNamespace_ = status.st_ino;
  process.pid_ = getpid();
  return process;
}

bool PeerProcess::read(std::byte* target, std::uintptr_t source, std::size_t bytes) const noexcept {
  const iovec local{target, bytes};
  const iovec remote{reinterpret_cast<void*>(source), bytes};  // NOLINT(performance-no-int-to-ptr)
  return process_vm_readv(pid_, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(bytes);
}

// The descriptor may be another file's by now, such as a device's, so only its path is opened
// before its name is known.
SharedMemory PeerProcess::map(const SharedFile& file) const try {
  const FileDescriptor handle = openPath(pathOf(pid_, file), O_PATH);
  const std::string path = fmt::format("/proc/self/fd/{}", handle.get());
  if (!leadsTo(path, file)) return {};
  return SharedMemory(openPath(path, O_RDONLY), SharedMemory::Access::kRead);
} catch (const Error&) {
  return {};
}

bool PeerProcess::hasOpen(const SharedFile& file) const {
  return leadsTo(pathOf(pid_, file), file);
}

void touchPages(std::span<const std::byte> memory) noexcept {
  constexpr std::size_t kLeastPageBytes = 4096;
  const volatile std::byte* const start = memory.data();
  for (std::size_t offset = 0; offset < memory.size(); offset += kLeastPageBytes)
    static_cast<void>(start[offset]);
  if (!memory.empty()) static_cast<void>(start[memory.size() - 1]);
}

}  // namespace wigwag::detail::os
