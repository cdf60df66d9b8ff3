#include "core/escape.h"

#include <gtest/gtest.h>

namespace wigwag::detail {
namespace {

TEST(Escaping, LeavesOrdinaryTextAlone) {
  const std::string text = "node-b \xc3\xa9\xe6\x97\xa5\xf0\x9f\x98\x80 \\ \"";
  EXPECT_EQ(escapeForTerminal(text), text);
}

TEST(Escaping, SpellsOutWhatATerminalWouldActOn) {
  EXPECT_EQ(escapeForTerminal(std::string("\x1b[2J\r\n\0\x7f", 8)),
            R"(\u001b[2J\u000d\u000a\u0000\u007f)");
  EXPECT_EQ(escapeForTerminal("\xc2\x9b\xe2\x80\xa8"), R"(\u009b\u2028)");
  EXPECT_EQ(escapeForTerminal("a\n\r", /*keepsNewlines=*/true), "a\n\\u000d");
}

TEST(Escaping, ReplacesEachByteThatIsNotUtf8) {
  // Stray, cut short, overlong, a surrogate, and beyond the last character.
  for (const std::string bad :
       {"\x9b", "\xff", "\xe6\x97", "\xc0\x9b", "\xed\xa0\x80", "\xf4\x90\x80\x80"}) {
    std::string replaced;
    for (std::size_t i = 0; i < bad.size(); ++i) replaced += "\xef\xbf\xbd";
    EXPECT_EQ(escapeForTerminal(bad), replaced);
    EXPECT_EQ(escapeForTerminal(bad + "x"), replaced + "x");
  }
}

TEST(Escaping, KeepsTextWithinItsQuotes) {
  EXPECT_EQ(quoteForJson("a\"\\\n"), R"("a\"\\\u000a")");
  EXPECT_EQ(quoteForPrometheus("a\"\\\n"), R"("a\"\\\\u000a")");
}

}  // namespace
}  // namespace wigwag::detail
