#include "core/log.h"

#include <wigwag/log.h>

#include <cstdio>
#include <memory>

#include "core/escape.h"
#include "core/os/file_descriptor.h"

namespace wigwag {
namespace {

// Never destroyed, since the library logs while the process exits. The fork mutex guards it.
std::shared_ptr<const LogSink>& logSink() {
  static auto* const sink = new std::shared_ptr<const LogSink>;
  return *sink;
}

}  // namespace

void setLogSink(LogSink sink) {
  auto next = sink ? std::make_shared<const LogSink>(std::move(sink)) : nullptr;
  const detail::MutexLock lock(detail::os::forkMutex());
  logSink().swap(next);
}

void detail::writeLog(LogLevel level, std::string_view message) noexcept {
  std::string safe;
  try {
    message = safe = escapeForTerminal(message, /*keepsNewlines=*/true);
    MutexLock lock(os::forkMutex());
    const std::shared_ptr<const LogSink> sink = logSink();
    lock.unlock();
    if (sink) return (*sink)(level, message);
  } catch (...) {  // out of memory, or the sink's own
  }
  std::fprintf(stderr, "wigwag: %.*s\n", static_cast<int>(message.size()), message.data());
}

}  // namespace wigwag
