#pragma once

#include <cstddef>
#include <functional>
#include <string_view>

#include "core/mutex.h"

namespace wigwag::detail::os {

// The one owner of a descriptor. In a forked child they all point to /dev/null, so that a worker
// process never keeps its parent's connections open after the parent has died.
class FileDescriptor {
 public:
  FileDescriptor() = default;

  // Takes the descriptor that `open` returns, with no fork in between. `open` must not block, and
  // must ask for close-on-exec. If it gives -1 the result is empty, and errno is kept.
  static FileDescriptor tryOpen(const std::function<int()>& open);

  // The same, but -1 is thrown as by throwSystemError(what).
  static FileDescriptor open(std::string_view what, const std::function<int()>& open);

  FileDescriptor(FileDescriptor&& other) noexcept;
  FileDescriptor& operator=(FileDescriptor&& other) noexcept;
  ~FileDescriptor();

  // Closes it now. False, with errno set, if the system reports an error, such as a late write's.
  bool close() noexcept;

  int get() const noexcept { return descriptor_; }
  explicit operator bool() const noexcept { return descriptor_ >= 0; }

 private:
  int descriptor_ = -1;
};

// Raises this process's soft limit on descriptors to its hard limit, as far as the system lets it.
void raiseDescriptorLimit() noexcept;

// Throws errno as "<what>: <reason>": a ResourceError that names the limit if one was hit.
[[noreturn]] void throwSystemError(std::string_view what);

// False, with errno set, if a file of this size would break the limit and so raise SIGXFSZ.
bool fitsFileSizeLimit(std::size_t bytes);

// fork() takes this mutex, so no fork happens while it is held. Take no other lock under it.
Mutex& forkMutex();

// Grows in a forked child. An object made under another value is the parent's: its threads and
// mappings are not here, so it must refuse calls and must not be torn down. Costs one load.
unsigned forkGeneration() noexcept;

}  // namespace wigwag::detail::os
