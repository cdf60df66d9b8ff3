#include "transport/verbs/library.h"

#include <fmt/core.h>

#include <cerrno>

#include "core/os/file_descriptor.h"

namespace wigwag::detail::verbs {
namespace {

ForkProtection protectAgainstFork(const Library& verbs) {
  constexpr int kForkUnneeded = 2;  // IBV_FORK_UNNEEDED, which older headers lack
  const auto forkStatus = verbs.file.find<int()>("ibv_is_fork_initialized");
  if (forkStatus != nullptr && forkStatus() == kForkUnneeded) return ForkProtection::kByKernel;
  return verbs.ibv_fork_init() == 0 ? ForkProtection::kHiddenPages : ForkProtection::kNone;
}

Library load() {
  Library loaded;
  if (!loaded.file.error().empty()) {
    throw SetupError(fmt::format("cannot load libibverbs 32 or later: {}", loaded.file.error()));
  }
  protectAgainstFork(loaded);  // before any device is opened
  return loaded;
}

}  // namespace

const Library& library() {
  static const Library loaded = load();
  return loaded;
}

ForkProtection forkProtection() { return protectAgainstFork(library()); }

void throwVerbsError(std::string_view what) {
  if (errno != ENOMEM) os::throwSystemError(what);
  throw ResourceError(
      fmt::format("{}: out of memory. The limit on locked memory is the usual cause; raise it with "
                  "ulimit -l.",
                  what));
}

}  // namespace wigwag::detail::verbs
