#include "core/file_descriptor.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>
#include <wigwag/error.h>

#include <atomic>
#include <cerrno>
#include <mutex>
#include <system_error>
#include <unordered_set>
#include <utility>

namespace wigwag::detail {
namespace {

std::atomic<unsigned> generation{0};

struct Registry {
  std::mutex mutex;
  std::unordered_set<int> descriptors;
};

Registry& registry();

// The numbers stay taken, by /dev/null, so an owner that the child still destroys closes nothing
// else.
void disownInChild() {
  generation.fetch_add(1, std::memory_order_relaxed);
  int deadEnd = -1;
  for (const int descriptor : registry().descriptors) {
    if (deadEnd < 0) {
      ::close(descriptor);  // first, in case the table is full
      deadEnd = ::open("/dev/null", O_RDWR | O_CLOEXEC);
    }
    if (deadEnd != descriptor) dup3(deadEnd, descriptor, O_CLOEXEC);
  }
  if (deadEnd >= 0 && !registry().descriptors.contains(deadEnd)) ::close(deadEnd);
  registry().mutex.unlock();
}

// Never destroyed: descriptors are still closed while the process exits.
Registry& registry() {
  static Registry& instance = *[] {
    auto* made = new Registry;
    pthread_atfork([] { registry().mutex.lock(); }, [] { registry().mutex.unlock(); },
                   disownInChild);
    return made;
  }();
  return instance;
}

}  // namespace

FileDescriptor FileDescriptor::tryOpen(const std::function<int()>& open) {
  FileDescriptor result;
  int error = 0;
  {
    const std::lock_guard lock(registry().mutex);
    result.descriptor_ = open();
    error = errno;
    if (result) registry().descriptors.insert(result.descriptor_);
  }
  errno = error;
  return result;
}

FileDescriptor FileDescriptor::open(std::string_view what, const std::function<int()>& open) {
  FileDescriptor result = tryOpen(open);
  if (!result) throwSystemError(what);
  return result;
}

FileDescriptor::FileDescriptor(FileDescriptor&& other) noexcept
    : descriptor_(std::exchange(other.descriptor_, -1)) {}

FileDescriptor& FileDescriptor::operator=(FileDescriptor&& other) noexcept {
  FileDescriptor taken(std::move(other));
  std::swap(descriptor_, taken.descriptor_);
  return *this;
}

FileDescriptor::~FileDescriptor() {
  if (descriptor_ < 0) return;
  const std::lock_guard lock(registry().mutex);
  registry().descriptors.erase(descriptor_);
  ::close(descriptor_);
}

void throwSystemError(std::string_view what) {
  const int error = errno;
  const std::string message = fmt::format("{}: {}", what, std::generic_category().message(error));
  switch (error) {
    case EMFILE:
    case ETOOMANYREFS: {
      rlimit limit{};
      getrlimit(RLIMIT_NOFILE, &limit);
      throw ResourceError(fmt::format("{}. The limit on open files is {}; raise it with ulimit -n.",
                                      message, limit.rlim_cur));
    }
    case ENFILE:
      throw ResourceError(message + ". The host's limit on open files is the sysctl fs.file-max.");
    case EFBIG:
      throw ResourceError(message + ". Raise the limit on file size with ulimit -f.");
    case ENOMEM:
    case ENOBUFS:
    case ENOSPC:
      throw ResourceError(message +
                          ". Check ulimit -v, the container's memory limit and free space.");
    default:
      throw Error(message);
  }
}

unsigned forkGeneration() noexcept { return generation.load(std::memory_order_relaxed); }

}  // namespace wigwag::detail
