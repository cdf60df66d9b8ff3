#include "core/escape.h"

#include <fmt/core.h>

#include <array>
#include <bit>

namespace wigwag::detail {
namespace {

struct Character {
  char32_t code;
  std::string_view bytes;
};

// Removes the first character of `text`.
Character takeCharacter(std::string_view& text) {
  constexpr std::array<char32_t, 5> kLeastOfLength{0, 0x110000, 0x80, 0x800, 0x10000};
  const auto lead = static_cast<unsigned char>(text[0]);
  const auto ones = static_cast<std::size_t>(std::countl_one(lead));
  const std::string_view bytes = text.substr(0, std::max<std::size_t>(ones, 1));
  bool isValid = ones < kLeastOfLength.size() && ones <= bytes.size();
  char32_t code = lead & (0xffU >> ones);
  for (const char next : bytes.substr(1)) {
    isValid = isValid && (next & 0xc0) == 0x80;
    code = code << 6 | (next & 0x3fU);
  }
  isValid =
      isValid && code >= kLeastOfLength[ones] && code < 0x110000 && code >> 11 != 0xd800 >> 11;
  text.remove_prefix(isValid ? bytes.size() : 1);
  return isValid ? Character{code, bytes} : Character{0xfffd, "\xef\xbf\xbd"};
}

bool isControlCharacter(char32_t code) {
  return code < 0x20 || (code >= 0x7f && code < 0xa0) || (code >= 0x2028 && code <= 0x202e) ||
         (code >= 0x2066 && code <= 0x2069);
}

std::string escapeText(std::string_view text, std::string_view afterBackslash, bool keepsNewlines) {
  std::string escaped;
  while (!text.empty()) {
    const auto [code, bytes] = takeCharacter(text);
    if (isControlCharacter(code) && !(keepsNewlines && code == '\n')) {
      escaped += fmt::format("\\u{:04x}", static_cast<unsigned>(code));
    } else {
      escaped.append(afterBackslash.find(bytes) != std::string_view::npos ? "\\" : "")
          .append(bytes);
    }
  }
  return escaped;
}

}  // namespace

std::string escapeForTerminal(std::string_view text, bool keepsNewlines) {
  return escapeText(text, "", keepsNewlines);
}

std::string quoteForJson(std::string_view text) {
  return fmt::format("\"{}\"", escapeText(text, "\\\"", /*keepsNewlines=*/false));
}

// Its format cannot spell most control characters, so they stand as they do on a terminal.
std::string quoteForPrometheus(std::string_view text) {
  return quoteForJson(escapeForTerminal(text));
}

}  // namespace wigwag::detail
