#include "core/os/file_descriptor.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <pthread.h>
#include <sys/resource.h>
#include <unistd.h>
#include <wigwag/error.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <system_error>
#include <unordered_set>
#include <utility>

namespace wigwag::detail::os {
namespace {

// Some containers have a hard limit of a billion. Child processes inherit the soft limit, and there
// are programs that begin by closing every number below it.
constexpr rlim_t kMostDescriptorsWanted = 1 << 20;

std::atomic<unsigned> generation{0};

// Never destroyed: descriptors are still closed while the process exits.
std::unordered_set<int>* openDescriptors WIGWAG_GUARDED_BY(forkMutex()) = nullptr;

void beforeFork() WIGWAG_ACQUIRES(forkMutex()) { forkMutex().lock(); }
void afterForkInParent() WIGWAG_RELEASES(forkMutex()) { forkMutex().unlock(); }

// The numbers stay taken, by /dev/null, so an owner that the child still destroys closes nothing
// else.
void afterForkInChild() WIGWAG_RELEASES(forkMutex()) {
  generation.fetch_add(1, std::memory_order_relaxed);
  if (openDescriptors != nullptr) {
    int null = -1;
    for (const int descriptor : *openDescriptors) {
      if (null < 0) {
        ::close(descriptor);  // first, in case the table is full
        null = ::open("/dev/null", O_RDWR | O_CLOEXEC);
      }
      if (null != descriptor) dup3(null, descriptor, O_CLOEXEC);
    }
    if (null >= 0 && !openDescriptors->contains(null)) ::close(null);
  }
  forkMutex().unlock();
}

[[maybe_unused]] const int forkHandlers =
    pthread_atfork(beforeFork, afterForkInParent, afterForkInChild);

}  // namespace

Mutex& forkMutex() {
  static Mutex mutex;
  return mutex;
}

FileDescriptor FileDescriptor::tryOpen(const std::function<int()>& open) {
  FileDescriptor result;
  int error = 0;
  {
    const MutexLock lock(forkMutex());
    result.descriptor_ = open();
    error = errno;
    if (openDescriptors == nullptr) openDescriptors = new std::unordered_set<int>;
    if (result) openDescriptors->insert(result.descriptor_);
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

FileDescriptor::~FileDescriptor() { close(); }

bool FileDescriptor::close() noexcept {
  if (descriptor_ < 0) return true;
  const MutexLock lock(forkMutex());
  openDescriptors->erase(descriptor_);
  return ::close(std::exchange(descriptor_, -1)) == 0;
}

void raiseDescriptorLimit() noexcept {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return;
  const rlim_t wanted = std::min(limit.rlim_max, kMostDescriptorsWanted);
  if (limit.rlim_cur >= wanted) return;
  limit.rlim_cur = wanted;
  setrlimit(RLIMIT_NOFILE, &limit);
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

bool fitsFileSizeLimit(std::size_t bytes) {
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) != 0 || bytes <= limit.rlim_cur) return true;
  errno = EFBIG;
  return false;
}

unsigned forkGeneration() noexcept { return generation.load(std::memory_order_relaxed); }

}  // namespace wigwag::detail::os
