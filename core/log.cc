#include "core/log.h"

#include <cstdio>

namespace wigwag::detail {

void writeLog(std::string_view line) noexcept {
  std::fprintf(stderr, "wigwag: %.*s\n", static_cast<int>(line.size()), line.data());
}

}  // namespace wigwag::detail
