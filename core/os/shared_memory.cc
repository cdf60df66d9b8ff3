#include "core/os/shared_memory.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cerrno>
#include <utility>

namespace wigwag::detail::os {

FileDescriptor SharedMemory::createFile(std::size_t bytes) {
  const std::string what = fmt::format("cannot reserve {} bytes of shared memory", bytes);
  if (!fitsFileSizeLimit(bytes)) throwSystemError(what);
  auto file = FileDescriptor::open(
      what, [] { return memfd_create("wigwag", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  do {
    errno = posix_fallocate(file.get(), 0, static_cast<off_t>(bytes));
  } while (errno == EINTR);
  if (errno != 0) throwSystemError(what);
  fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW);
  return file;
}

SharedMemory::SharedMemory(const FileDescriptor& file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) throwSystemError("cannot size shared memory");
  const auto bytes = static_cast<std::size_t>(status.st_size);
  void* mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (mapped == MAP_FAILED)
    throwSystemError(fmt::format("cannot map {} bytes of shared memory", bytes));
  madvise(mapped, bytes, MADV_DONTFORK);
  data_ = static_cast<std::byte*>(mapped);
  size_ = bytes;
}

SharedMemory::SharedMemory(SharedMemory&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}

SharedMemory& SharedMemory::operator=(SharedMemory&& other) noexcept {
  SharedMemory taken(std::move(other));
  std::swap(data_, taken.data_);
  std::swap(size_, taken.size_);
  return *this;
}

SharedMemory::~SharedMemory() {
  if (data_ != nullptr) munmap(data_, size_);
}

}  // namespace wigwag::detail::os
