#pragma once
#include <cstdlib>
namespace wigwag::detail::gpu {
inline std::size_t knob(const char* name, std::size_t usual) {
  const char* v = getenv(name);
  return v ? strtoull(v, nullptr, 0) : usual;
}
}  // namespace wigwag::detail::gpu
