#pragma once

// Parts of core/ that need linking, which the package's copy of the library exports to its modules.

#include <wigwag/export.h>

#include <string>
#include <string_view>

namespace wigwag::python {

// Writes to the library's log, whatever its level.
WIGWAG_API void logWarning(std::string_view message) noexcept;

// Spells out the control characters of a user's text.
WIGWAG_API std::string escaped(std::string_view text);

}  // namespace wigwag::python
