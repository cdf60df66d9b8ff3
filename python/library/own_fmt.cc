// Defines the one function that the library takes from fmt's shared library. The package's copy of
// the library then never binds to libtorch's fmt, and runs where fmt is not installed.

#include <fmt/format.h>

#include <string>

[[gnu::used]] static std::string (*const kVformat)(fmt::string_view,
                                                   fmt::format_args) = fmt::vformat;
