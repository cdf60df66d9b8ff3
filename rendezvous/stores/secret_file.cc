#include "rendezvous/stores/secret_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <pwd.h>
#include <sys/stat.h>
#include <unistd.h>
#include <wigwag/error.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <optional>
#include <system_error>
#include <vector>

#include "core/os/file_descriptor.h"
#include "core/os/socket_address.h"
#include "core/os/system.h"
#include "core/text.h"
#include "rendezvous/stores/private_file.h"

namespace wigwag::detail::stores {
namespace {

constexpr const char* kSecretFileName = "secret";
constexpr std::size_t kMaxSecretBytes = 1024;

std::string homeFolder() {
  if (const std::string_view home = environmentValue("HOME"); !home.empty())
    return std::string(home);
  std::vector<char> strings(16384);
  passwd entry{};
  passwd* found = nullptr;
  getpwuid_r(geteuid(), &entry, strings.data(), strings.size(), &found);
  if (found == nullptr) throw SetupError("there is no home folder for the secret file");
  return found->pw_dir;
}

class SecretFile {
 public:
  // Nothing if there is no such file.
  std::optional<std::string> read() const {
    const auto file = os::FileDescriptor::tryOpen(
        [&] { return open(path_.c_str(), O_RDONLY | O_NONBLOCK | O_CLOEXEC); });
    if (!file && errno == ENOENT) return std::nullopt;
    struct stat status{};
    if (!file || fstat(file.get(), &status) != 0) fail("cannot be read");
    if (!isOfThisUser(status)) refuse("belongs to another user");
    if ((status.st_mode & (S_IRWXG | S_IRWXO)) != 0)
      refuse("is open to other users (chmod 600 it)");

    std::array<char, kMaxSecretBytes + 1> bytes{};
    const ssize_t size = ::read(file.get(), bytes.data(), bytes.size());
    if (size < 0) fail("cannot be read");
    if (size == std::ssize(bytes)) refuse(fmt::format("has over {} bytes", kMaxSecretBytes));
    const std::string_view secret = trimSpaces({bytes.data(), static_cast<std::size_t>(size)});
    if (secret.empty()) refuse("is empty");
    return std::string(secret);
  }

  // The file is written under a temporary name and then linked, which is atomic on NFS too and
  // never replaces a file. So the first maker wins, and no reader sees half a secret.
  std::string make() const {
    for (const std::string& folder : {home_ + "/.config", folder_}) {
      if (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) fail("cannot be made");
    }
    const auto folder = os::FileDescriptor::tryOpen(
        [&] { return open(folder_.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC); });
    if (!folder) fail("cannot be made");

    std::string text;
    for (int part = 0; part < 4; ++part) text += fmt::format("{:016x}", os::randomId());
    const std::string temporary = fmt::format("temp-{:016x}", os::randomId());
    const int at = folder.get();
    const bool isWritten = writePrivateFile(folder, temporary, text + "\n", Flush::kToDisk);
    if (isWritten && linkat(at, temporary.c_str(), at, kSecretFileName, 0) != 0 && errno == EPERM) {
      // This file system has no hard links.
      renameat2(at, temporary.c_str(), at, kSecretFileName, RENAME_NOREPLACE);
    }
    const int error = errno;
    unlinkat(at, temporary.c_str(), 0);

    // NFS may report an error for a link that it made, so only the file itself counts.
    if (std::optional<std::string> secret = read()) return *secret;
    errno = error;
    fail("cannot be made");
  }

 private:
  // A container's root user may have been given somebody's home folder.
  bool isOfThisUser(const struct stat& file) const {
    struct stat home{};
    return file.st_uid == geteuid() ||
           (stat(home_.c_str(), &home) == 0 && file.st_uid == home.st_uid);
  }

  [[noreturn]] void refuse(std::string_view why) const {
    throw SetupError(fmt::format("the secret file {} on {} {}", path_, os::hostName(), why));
  }

  [[noreturn]] void fail(std::string_view what) const {
    refuse(fmt::format("{} ({})", what, std::generic_category().message(errno)));
  }

  const std::string home_ = homeFolder();
  const std::string folder_ = home_ + "/.config/wigwag";
  const std::string path_ = folder_ + "/" + kSecretFileName;
};

}  // namespace

std::string readSecretFile() {
  const SecretFile file;
  const std::optional<std::string> secret = file.read();
  return secret ? *secret : file.make();
}

}  // namespace wigwag::detail::stores
