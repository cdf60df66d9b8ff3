#pragma once

#include <wigwag/options.h>

#include <chrono>

#include "python/binding/gil.h"

namespace wigwag::binding {

// From seconds or a timedelta, rounded up. Throws ArgumentError, which names `name`.
std::chrono::milliseconds durationOf(nb::handle time, const char* name);

// The environment's options, changed by `given`, which is None or a `wigwag.Options`. Ctrl-C ends
// the waits of whatever takes them. Throws ArgumentError.
Options optionsOf(nb::handle given);

}  // namespace wigwag::binding
