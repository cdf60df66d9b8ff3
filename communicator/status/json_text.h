#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <vector>

#include "core/escape.h"
#include "core/names.h"

namespace wigwag::detail::status {

// A JSON object, written as its members are added.
class JsonObject {
 public:
  JsonObject& add(std::string_view key, std::string_view text) {
    return addJson(key, quoteForJson(text));
  }
  template <class Number>
    requires std::is_arithmetic_v<Number>
  JsonObject& add(std::string_view key, Number number) {
    return addJson(key, fmt::format("{}", number));
  }
  JsonObject& add(std::string_view key, const JsonObject& object) {
    return addJson(key, object.text());
  }
  JsonObject& add(std::string_view key, const std::vector<int>& numbers) {
    return addJson(key, fmt::format("[{}]", joinNumbers(numbers, ",")));
  }
  JsonObject& add(std::string_view key, const std::vector<JsonObject>& objects) {
    std::string list;
    for (const JsonObject& object : objects)
      list.append(list.empty() ? "" : ",").append(object.text());
    return addJson(key, fmt::format("[{}]", list));
  }

  std::string text() const { return fmt::format("{{{}}}", members_); }

 private:
  JsonObject& addJson(std::string_view key, std::string_view json) {
    members_ += fmt::format("{}\"{}\":{}", members_.empty() ? "" : ",", key, json);
    return *this;
  }

  std::string members_;
};

}  // namespace wigwag::detail::status
