#pragma once

// A program in which a call has failed, and nothing has raised its error, does not end with status
// 0.

#include <wigwag/communicator.h>
#include <wigwag/export.h>

#include <optional>

namespace wigwag::python {

// Turns an exit status of 0 into 1.
WIGWAG_API void failAtExit() noexcept;

// Whether this process has called that. `os._exit` ignores it.
WIGWAG_API bool failsAtExit() noexcept;

// Destroys the communicator, and calls `failAtExit` if the error of one of its calls is lost with
// it.
WIGWAG_API void closeCommunicator(std::optional<Communicator>& communicator) noexcept;

}  // namespace wigwag::python
