#pragma once

// Text from a user or a peer may hold any bytes. These make valid UTF-8 of it that cannot act as
// anything but text. A byte that is not UTF-8 becomes U+FFFD.

#include <string>
#include <string_view>

namespace wigwag::detail {

// Control characters, and those that change the direction of writing, are spelled as "\u001b".
std::string escapeForTerminal(std::string_view text, bool keepsNewlines = false);

// These two add the quotes.
std::string quoteForJson(std::string_view text);
std::string quoteForPrometheus(std::string_view text);

}  // namespace wigwag::detail
