#pragma once

#include <cstdint>

namespace wigwag::detail {

// Counts the errors of calls that were never reported, in the groups that this thread has closed.
inline thread_local std::uint64_t lostCallErrors = 0;

}  // namespace wigwag::detail
