#pragma once

#include <string>
#include <vector>

namespace wigwag::detail::os {

// An optional library, loaded at run time so that one binary runs with and without it. It is never
// unloaded, since drivers and their threads stay in use until the process ends. A process that has
// loaded the library already, as torch loads NCCL, shares that copy.
class DynamicLibrary {
 public:
  // Loads the first of `files` that it can.
  explicit DynamicLibrary(const std::vector<std::string>& files);

  bool isLoaded() const noexcept { return handle_ != nullptr; }

  // Why the library, or the first function that `require` missed, is not there. Else empty.
  const std::string& error() const noexcept { return error_; }

  // Null if the library or the function is missing.
  template <class Function>
  Function* find(const char* name) const noexcept {
    return reinterpret_cast<Function*>(findSymbol(name));
  }

  // The same, but a missing function is kept in `error`, to be checked after a whole table of them.
  template <class Function>
  Function* require(const char* name) {
    Function* const function = find<Function>(name);
    if (function == nullptr && error_.empty()) error_ = file_ + " is too old: it has no " + name;
    return function;
  }

 private:
  void* findSymbol(const char* name) const noexcept;

  void* handle_ = nullptr;
  std::string file_;
  std::string error_;
};

}  // namespace wigwag::detail::os

// Declares a member that points to the function `name` of `library`, with the header's signature.
#define WIGWAG_DYNAMIC_FUNCTION(library, name) \
  decltype(&::name) const name = (library).require<decltype(::name)>(#name)
