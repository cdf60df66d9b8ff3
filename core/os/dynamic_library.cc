#include "core/os/dynamic_library.h"

#include <dlfcn.h>

namespace wigwag::detail::os {

DynamicLibrary::DynamicLibrary(const std::vector<std::string>& files) {
  for (const std::string& file : files) {
    handle_ = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) {
      file_ = file;
      error_.clear();
      return;
    }
    if (error_.empty()) error_ = dlerror();
  }
}

void* DynamicLibrary::findSymbol(const char* name) const noexcept {
  return handle_ != nullptr ? dlsym(handle_, name) : nullptr;
}

}  // namespace wigwag::detail::os
