#pragma once

#include <wigwag/export.h>
#include <wigwag/options.h>

#include <functional>
#include <string_view>

namespace wigwag {

/// Takes one message of the library's, which has no prefix and no final newline.
using LogSink = std::function<void(LogLevel level, std::string_view message)>;

/// Sends this process's messages to `sink` in place of standard error, or there again if it is
/// empty. `Options::log` still says which there are.
///
/// Any of the library's threads may call the sink, several at once and with locks held. So it must
/// return soon, and must not call Wigwag. A message that is on its way may still reach an earlier
/// sink. If a sink throws, that message goes to standard error.
WIGWAG_API void setLogSink(LogSink sink);

}  // namespace wigwag
