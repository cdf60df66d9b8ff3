#include "core/os/shared_memory.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>
#include <wigwag/error.h>

#include <cerrno>
#include <string>
#include <utility>

namespace wigwag::detail::os {
namespace {

std::string cannotReserve(std::size_t bytes) {
  return fmt::format("cannot reserve {} bytes of shared memory", bytes);
}

}  // namespace

FileDescriptor SharedMemory::createFile(std::size_t bytes, const std::string& name) {
  // The kernel would try all the same, and end this process or another when memory runs out.
  if (bytes / static_cast<std::size_t>(getpagesize()) >= static_cast<std::size_t>(get_phys_pages()))
    throw ResourceError(cannotReserve(bytes) + ": this machine has less");
  FileDescriptor file = createSparseFile(bytes, name);
  reserve(file, 0, bytes);
  return file;
}

FileDescriptor SharedMemory::createSparseFile(std::size_t bytes, const std::string& name) {
  const std::string what = cannotReserve(bytes);
  if (!fitsFileSizeLimit(bytes)) throwSystemError(what);
  auto file = FileDescriptor::open(
      what, [&] { return memfd_create(name.c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING); });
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

void SharedMemory::discard(const FileDescriptor& file, std::size_t bytes) noexcept {
  // The last page too, which a hole that ends within it would leave.
  fallocate(file.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
            static_cast<off_t>(bytes) + getpagesize());
}

SharedMemory::SharedMemory(const FileDescriptor& file, Access access) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) throwSystemError("cannot size shared memory");
  const auto bytes = static_cast<std::size_t>(status.st_size);
  const int protection = access == Access::kWrite ? PROT_READ | PROT_WRITE : PROT_READ;
  void* mapped = mmap(nullptr, bytes, protection, MAP_SHARED, file.get(), 0);
  if (mapped == MAP_FAILED)
    throwSystemError(fmt::format("cannot map {} bytes of shared memory", bytes));
  madvise(mapped, bytes, MADV_DONTFORK);
  data_ = static_cast<std::byte*>(mapped);
  size_ = bytes;
}

SharedMemory::SharedMemory(SharedMemory&& other) noexcept
    : data_(std::exchange(other.data_, nullptr)),
      size_(std::exchange(other.size_, 0)),
      generation_(other.generation_) {}

SharedMemory& SharedMemory::operator=(SharedMemory&& other) noexcept {
  SharedMemory taken(std::move(other));
  std::swap(data_, taken.data_);
  std::swap(size_, taken.size_);
  std::swap(generation_, taken.generation_);
  return *this;
}

SharedMemory::~SharedMemory() {
  if (data_ != nullptr && !isInherited()) munmap(data_, size_);
}

}  // namespace wigwag::detail::os
