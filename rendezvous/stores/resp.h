#pragma once

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

namespace wigwag::detail::stores {

// Redis's protocol, through hiredis, which is loaded at the first call so that programs also run
// where it is absent. hiredis does no I/O here: its own would raise SIGPIPE, and could not be
// interrupted.

// Throws SetupError, saying what to install, if the functions below cannot work.
void requireHiredis();

struct RedisReply {
  enum class Kind : std::uint8_t { kText, kNil, kError };
  Kind kind = Kind::kNil;
  std::string text;
};

std::string formatRedisCommand(std::initializer_list<std::string_view> words);

// Calls `moreBytes`, which returns at least one, until a reply is whole. Throws StoreUnreachable if
// it is malformed, too long, or of a kind that no command of ours gets.
RedisReply readRedisReply(const std::function<std::string()>& moreBytes);

}  // namespace wigwag::detail::stores
