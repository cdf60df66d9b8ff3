#pragma once

#include <wigwag/error.h>

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace wigwag::detail {

// Builds a message from plain values and strings. All ranks of a job have the same byte order.
class WireWriter {
 public:
  template <class T>
    requires std::is_trivially_copyable_v<T>
  WireWriter& put(const T& value) {
    bytes_.append(reinterpret_cast<const char*>(&value), sizeof(T));
    return *this;
  }

  WireWriter& putString(std::string_view text) {
    put(static_cast<std::uint32_t>(text.size()));
    bytes_.append(text);
    return *this;
  }

  template <class T>
    requires std::is_trivially_copyable_v<T>
  WireWriter& putList(const std::vector<T>& values) {
    return putString({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)});
  }

  const std::string& bytes() const { return bytes_; }

 private:
  std::string bytes_;
};

// Reads what a WireWriter built. Throws Error rather than read past the end.
class WireReader {
 public:
  explicit WireReader(std::string_view bytes) : rest_(bytes) {}

  template <class T>
    requires std::is_trivially_copyable_v<T>
  T get() {
    T value;
    std::memcpy(static_cast<void*>(&value), take(sizeof(T)).data(), sizeof(T));
    return value;
  }

  std::string getString() { return std::string(take(get<std::uint32_t>())); }

  template <class T>
  std::vector<T> getList() {
    std::vector<T> values;
    for (WireReader list(take(get<std::uint32_t>())); !list.atEnd();)
      values.push_back(list.get<T>());
    return values;
  }

  bool atEnd() const { return rest_.empty(); }

 private:
  std::string_view take(std::size_t length) {
    if (length > rest_.size()) throw Error("a message from another rank is cut short");
    return std::exchange(rest_, rest_.substr(length)).substr(0, length);
  }

  std::string_view rest_;
};

}  // namespace wigwag::detail
