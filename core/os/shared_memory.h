#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include "core/os/file_descriptor.h"

namespace wigwag::detail::os {

// A mapping of a memfd. It has no path, so nothing outlives the last rank, and a forked child does
// not inherit it. It keeps no descriptor open.
class SharedMemory {
 public:
  // A sealed memfd of zeros, with its pages reserved: a shortage is a ResourceError, not a SIGBUS.
  static FileDescriptor createFile(std::size_t bytes, const std::string& name = "wigwag");
  // The same in two steps, for a file of which only parts are used. The rest takes no memory.
  static FileDescriptor createSparseFile(std::size_t bytes, const std::string& name = "wigwag");
  static void reserve(const FileDescriptor& file, std::size_t offset, std::size_t bytes);
  // Frees the pages, whoever has them mapped. They read as zeros again.
  static void discard(const FileDescriptor& file, std::size_t bytes) noexcept;

  enum class Access : std::uint8_t { kRead, kWrite };

  SharedMemory() = default;
  // Maps all of `file`, at a page boundary.
  explicit SharedMemory(const FileDescriptor& file, Access access = Access::kWrite);
  SharedMemory(SharedMemory&& other) noexcept;
  SharedMemory& operator=(SharedMemory&& other) noexcept;
  ~SharedMemory();

  std::byte* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }
  // It is a parent's, and this process may have something else at its addresses.
  bool isInherited() const noexcept { return generation_ != forkGeneration(); }

 private:
  std::byte* data_ = nullptr;
  std::size_t size_ = 0;
  unsigned generation_ = forkGeneration();
};

}  // namespace wigwag::detail::os
