#include "rendezvous/launch/job_identity.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>

#include "core/crypto/hmac.h"

namespace wigwag::detail::launch {
namespace {

// So that the most fields that any launcher gives still fit.
constexpr std::size_t kLongestFieldValue = 80;

bool isPrintable(char c) { return c >= ' ' && c <= '~'; }

std::string_view firstLineOf(std::string_view text) { return text.substr(0, text.find('\n')); }

std::map<std::string_view, std::string_view> fieldsIn(std::string_view text) {
  std::map<std::string_view, std::string_view> fields;
  for (auto end = text.find('\n'); end != text.npos; end = text.find('\n', end + 1)) {
    const std::string_view line = firstLineOf(text.substr(end + 1));
    if (const auto sign = line.find('='); sign != line.npos) {
      fields.emplace(line.substr(0, sign), line.substr(sign + 1));
    }
  }
  return fields;
}

}  // namespace

JobIdentity::JobIdentity(std::string_view launcher) { append(launcher); }

void JobIdentity::add(std::string_view name, std::string_view value) {
  if (value.empty() || fieldsIn(text()).contains(name)) return;
  const bool isPlain =
      value.size() <= kLongestFieldValue && std::ranges::all_of(value, isPrintable);
  append(fmt::format("\n{}={}", name, isPlain ? std::string(value) : crypto::hexDigest(value)));
}

void JobIdentity::addFieldsOf(const JobIdentity& other) {
  for (const auto& [name, value] : fieldsIn(other.text())) add(name, value);
}

bool JobIdentity::hasFields() const { return !fieldsIn(text()).empty(); }

bool JobIdentity::differsFrom(const JobIdentity& other) const {
  if (firstLineOf(text()) != firstLineOf(other.text())) return true;
  const auto others = fieldsIn(other.text());
  return std::ranges::any_of(fieldsIn(text()), [&](const auto& field) {
    const auto found = others.find(field.first);
    return found != others.end() && found->second != field.second;
  });
}

std::string JobIdentity::describe() const {
  if (text().empty()) return "a TcpStore";
  std::string description;
  for (const char c : text()) {
    description += c == '\n' ? ", " : std::string(1, isPrintable(c) ? c : '?');
  }
  return description;
}

std::string_view JobIdentity::text() const {
  const std::string_view whole(text_.data(), text_.size());
  return whole.substr(0, whole.find('\0'));
}

void JobIdentity::append(std::string_view more) {
  const std::size_t used = text().size();
  if (more.size() <= text_.size() - used) more.copy(text_.data() + used, more.size());
}

}  // namespace wigwag::detail::launch
