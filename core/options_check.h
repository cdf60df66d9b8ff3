#pragma once

#include <wigwag/options.h>

namespace wigwag::detail {

// Throws ArgumentError, naming the field and its variable, if a value makes no sense.
void checkOptions(const Options& options);

}  // namespace wigwag::detail
