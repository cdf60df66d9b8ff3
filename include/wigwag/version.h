#pragma once

/* The version of these headers, for C and C++. The build reads its own version from here. */

#define WIGWAG_VERSION_MAJOR 0
#define WIGWAG_VERSION_MINOR 1
#define WIGWAG_VERSION_PATCH 0
#define WIGWAG_VERSION "0.1.0"

/* For tests in the preprocessor: `#if WIGWAG_VERSION_CODE >= WIGWAG_MAKE_VERSION(0, 1, 0)`. */
#define WIGWAG_MAKE_VERSION(major, minor, patch) ((major) * 10000 + (minor) * 100 + (patch))
#define WIGWAG_VERSION_CODE \
  WIGWAG_MAKE_VERSION(WIGWAG_VERSION_MAJOR, WIGWAG_VERSION_MINOR, WIGWAG_VERSION_PATCH)
