#pragma once

#include <map>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "core/mutex.h"
#include "gloo_cuda/runtime/compilers.h"

namespace wigwag::detail::gpu::runtime {

// Compiles each source once for each architecture. Thread-safe: a thread waits only for the
// compilation of its own source.
class ImageCache {
 public:
  // The result lives as long as the cache.
  const Image& get(const CudaSource& source, int architecture);

  // Makes the directory. Throws ArgumentError if it cannot.
  void setDumpDirectory(const std::string& directory);

 private:
  struct Entry {
    Mutex compiling;
    std::optional<Image> image WIGWAG_GUARDED_BY(compiling);  // empty after a failure
  };

  Mutex mutex_;
  std::map<std::tuple<int, CudaLanguage, std::string, std::vector<std::string>>, Entry> entries_
      WIGWAG_GUARDED_BY(mutex_);
  std::string dumpDirectory_ WIGWAG_GUARDED_BY(mutex_);
};

}  // namespace wigwag::detail::gpu::runtime
