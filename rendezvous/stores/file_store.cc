#include <fcntl.h>
#include <fmt/core.h>
#include <sys/stat.h>
#include <unistd.h>
#include <wigwag/error.h>
#include <wigwag/store.h>

#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <system_error>

#include "core/crypto/hmac.h"
#include "core/os/file_descriptor.h"
#include "core/os/system.h"
#include "rendezvous/stores/private_file.h"
#include "rendezvous/stores/store_limits.h"

namespace wigwag {
namespace {

using detail::os::FileDescriptor;
using detail::stores::writePrivateFile;

// Readable where it can be, and distinct even on a file system that ignores case.
std::string fileNameOf(const std::string& key) {
  constexpr std::size_t kLongestName = 128;
  std::string name = "key-";
  for (const char byte : key) {
    if ((byte >= 'a' && byte <= 'z') || (byte >= '0' && byte <= '9') || byte == '-') {
      name += byte;
    } else if (byte == '/') {
      name += '.';
    } else {
      name += fmt::format("%{:02x}", static_cast<unsigned char>(byte));
    }
  }
  return name.size() <= kLongestName ? name : "hash-" + detail::crypto::hexDigest(key);
}

[[noreturn]] void fail(std::string_view action, const std::string& directory) {
  const int error = errno;
  const std::string what = fmt::format("cannot {} the file store {}", action, directory);
  errno = error;
  try {
    detail::os::throwSystemError(what);
  } catch (const ResourceError&) {
    throw;
  } catch (const Error& cause) {
    throw SetupError(cause.what());
  }
}

// Opening it anew for each call makes an NFS client check the names that it has cached.
FileDescriptor openDirectory(const std::string& directory) {
  auto opened = FileDescriptor::tryOpen(
      [&] { return open(directory.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); });
  if (!opened) fail("open", directory);
  return opened;
}

}  // namespace

FileStore::FileStore(const std::string& directory) {
  if (directory.empty()) throw ArgumentError("FileStore: the directory's name is empty");
  std::error_code error;
  // Absolute, since the program may change its working directory.
  std::filesystem::path path = std::filesystem::absolute(directory, error);
  if (!path.has_filename()) path = path.parent_path();
  directory_ = path;
  std::filesystem::create_directories(path.parent_path(), error);  // mkdir reports what matters
  if (mkdir(directory_.c_str(), 0700) != 0 && errno != EEXIST) fail("make", directory);
  openDirectory(directory_);
}

// The file is written under a temporary name and then renamed, so a reader never sees half a value.
void FileStore::set(const std::string& key, const std::string& value) {
  detail::stores::checkStoreLimits(key, value);
  const FileDescriptor directory = openDirectory(directory_);
  const std::string temporary = fmt::format("temp-{:016x}", detail::os::randomId());
  if (!writePrivateFile(directory, temporary, value, detail::stores::Flush::kToServer) ||
      renameat(directory.get(), temporary.c_str(), directory.get(), fileNameOf(key).c_str()) != 0) {
    const int error = errno;
    unlinkat(directory.get(), temporary.c_str(), 0);
    errno = error;
    fail("write to", directory_);
  }
}

std::optional<std::string> FileStore::get(const std::string& key) {
  detail::stores::checkStoreLimits(key);
  const std::string name = fileNameOf(key);
  // On NFS a file goes stale under its reader when another host replaces it.
  for (int attempt = 0; attempt < 10; ++attempt) {
    const FileDescriptor directory = openDirectory(directory_);
    const auto file = FileDescriptor::tryOpen([&] {
      return openat(directory.get(), name.c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    });
    if (!file && errno == ENOENT) return std::nullopt;

    std::string value;
    char block[16384];
    ssize_t got = -1;
    while (file && (got = read(file.get(), block, sizeof block)) > 0) {
      value.append(block, got);
      if (value.size() > detail::stores::kMaxValueBytes) {
        throw SetupError(fmt::format("{}/{} is too long to be a store's value", directory_, name));
      }
    }
    if (got == 0) return value;
    if (errno != ESTALE && errno != EINTR) break;
  }
  fail("read from", directory_);
}

}  // namespace wigwag
