#pragma once

#include <c10/util/StringUtil.h>
#include <wigwag/error.h>

// Refuses a call as the library would. The parts of the message are evaluated only then.
#define WIGWAG_REQUIRE(condition, ...) \
  ((condition) ? void() : throw ::wigwag::ArgumentError(::c10::str(__VA_ARGS__)))
