#pragma once

// What the package needs of a group's failure handling, beyond the public API.

#include <wigwag/communicator.h>
#include <wigwag/export.h>

#include <chrono>
#include <string_view>

namespace wigwag::python {

// Fails the group on every rank with a MismatchError, and throws the group's error as that of
// `call`. The cause is this rank's name, and then `what`.
WIGWAG_API void failWithMismatch(Communicator& group, std::string_view call, std::string_view what);

// The timeout for the group's calls at the end of the program. Where that is shorter than the
// group's, errors say from now on where it comes from.
WIGWAG_API std::chrono::milliseconds beginExitTimeout(Communicator& group);

}  // namespace wigwag::python
