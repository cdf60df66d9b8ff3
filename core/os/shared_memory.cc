#include "core/os/shared_memory.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <utility>

namespace wigwag::detail::os {
namespace {

std::string cannotReserve(std::size_t bytes) {
  return fmt::format("cannot reserve {} bytes of shared memory", bytes);
}

}  // namespace

FileDescriptor SharedMemory::createFile(std::size_t bytes) {
  FileDescriptor file = createSparseFile(bytes);
  reserve(file, 0, bytes);
  return file;
}

FileDescriptor SharedMemory::createSparseFile(std::size_t bytes) {
  const std::string what = cannotReserve(bytes);
  if (!fitsFileSizeLimit(bytes)) throwSystemError(what);
  auto file = FileDescriptor::open(
      what, [] { return memfd_create("wigwag", MFD_CLOEXEC | MFD_ALLOW_SEALING); });
  if (ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) throwSystemError(what);
  fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW);
  return file;
}

void SharedMemory::reserve(const FileDescriptor& file, std::size_t offset, std::size_t bytes) {
  const std::string what = cannotReserve(bytes);
  do {
    errno = posix_fallocate(file.get(), static_cast<off_t>(offset), static_cast<off_t>(bytes));
  } while (errno == EINTR);
  if (errno != 0) throwSystemError(what);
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
