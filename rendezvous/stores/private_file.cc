#include "rendezvous/stores/private_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>

namespace wigwag::detail::stores {

bool writePrivateFile(const os::FileDescriptor& folder, const std::string& name,
                      std::string_view bytes, Flush flush) {
  if (!os::fitsFileSizeLimit(bytes.size())) return false;
  auto file = os::FileDescriptor::tryOpen([&] {
    return openat(folder.get(), name.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600);
  });
  if (!file) return false;
  while (!bytes.empty()) {
    const ssize_t written = write(file.get(), bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes.remove_prefix(written);
  }
  if (flush == Flush::kToDisk && fsync(file.get()) != 0) return false;
  return file.close();  // where NFS reports a full disk or quota
}

}  // namespace wigwag::detail::stores
