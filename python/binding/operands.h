#pragma once

#include <cstdint>
#include <forward_list>
#include <optional>
#include <span>
#include <vector>

#include "python/binding/array.h"

namespace wigwag::binding {

// Of a rank in its group, and in the whole job.
struct Place {
  int rank;
  int size;
  int globalRank;
};

// Owns what the description of one call borrows. Each method throws ArgumentError.
class Operands {
 public:
  // `user` need only live while arrays are being borrowed.
  Operands(const char* call, Place place, OpenCommunicator& user)
      : call_(call), place_(place), user_(&user) {}

  bool areOnGpu() const { return first_ && first_->isOnGpu(); }

  Argument argument(const char* name) const { return {call_, place_.globalRank, name}; }

  const Array& borrow(nb::handle object, Access access, const char* name) {
    if (!first_) return first_.emplace(object, access, argument(name), user_);
    const Array& array = others_.emplace_front(object, access, argument(name), user_);
    if (array.isOnGpu() != areOnGpu()) {
      argument(name).refuse(array.isOnGpu() ? "is on a GPU, but the call also has a host array"
                                            : "is on the host, but the call also has a GPU array");
    }
    return array;
  }

  // None stands for a buffer that only the root needs.
  ConstBuffer input(nb::handle object) {
    return object.is_none() ? Buffer() : borrow(object, Access::kRead, "input").buffer();
  }
  Buffer output(nb::handle object) {
    return object.is_none() ? Buffer() : borrow(object, Access::kWrite, "output").buffer();
  }

  std::span<const Buffer> writableList(const std::vector<nb::object>& objects, const char* name) {
    for (const nb::object& object : objects)
      list_.push_back(borrow(object, Access::kWrite, name).buffer());
    return list_;
  }

  Buffer ownPartOf(Buffer whole, const char* name) const {
    const std::size_t count = whole.count() / place_.size;
    if (count * place_.size != whole.count()) {
      argument(name).refuse("has " + std::to_string(whole.count()) +
                            " elements, which do not divide among " + std::to_string(place_.size) +
                            " ranks");
    }
    return whole.slice(count * place_.rank, count);
  }

  Counts counts(const std::vector<std::int64_t>& given, const char* name) {
    for (const std::int64_t count : given) {
      if (count < 0) argument(name).refuse("has the negative count " + std::to_string(count));
    }
    return counts_.emplace_front(given.begin(), given.end());
  }

 private:
  const char* call_;
  Place place_;
  OpenCommunicator* user_;
  std::optional<Array> first_;  // so that a call in place allocates nothing
  std::forward_list<Array> others_;
  std::vector<Buffer> list_;
  std::forward_list<std::vector<std::size_t>> counts_;
};

}  // namespace wigwag::binding
