#pragma once

/// Marks a name that the shared library exports. Everything else in it is hidden.
#define WIGWAG_API __attribute__((visibility("default")))
