#include "python/library/text.h"

#include "core/escape.h"
#include "core/log.h"

namespace wigwag::python {

void logWarning(std::string_view message) noexcept { detail::writeLog(LogLevel::kWarn, message); }

std::string escaped(std::string_view text) { return detail::escapeForTerminal(text); }

}  // namespace wigwag::python
