#pragma once

#include <fmt/core.h>
#include <wigwag/error.h>

#include <cstddef>
#include <string_view>

namespace wigwag::detail::stores {

inline constexpr std::size_t kMaxKeyBytes = 1024;
inline constexpr std::size_t kMaxValueBytes = std::size_t{8} << 20;
// The limits on the on-disconnect keys of one client of the built-in store.
inline constexpr std::size_t kMaxOnDisconnectKeys = 64;
inline constexpr std::size_t kMaxOnDisconnectValueBytes = 1024;

inline constexpr const char* kStoreIsFull = "the store is full: it holds at most 1 GiB";

inline void checkStoreLimits(std::string_view key, std::string_view value = {}) {
  if (key.size() > kMaxKeyBytes) {
    throw ArgumentError(
        fmt::format("a store's key may have {} bytes, not {}", kMaxKeyBytes, key.size()));
  }
  if (value.size() > kMaxValueBytes) {
    throw ArgumentError(
        fmt::format("a store's value may have {} bytes, not {}", kMaxValueBytes, value.size()));
  }
}

}  // namespace wigwag::detail::stores
