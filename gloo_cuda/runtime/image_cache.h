#pragma once

#include <map>
#include <mutex>
#include <string>
#include <tuple>
#include <vector>

#include "gloo_cuda/runtime/compilers.h"

namespace wigwag::detail::gpu {

// Compiles each source once for each architecture. Thread-safe.
class ImageCache {
 public:
  // The result lives as long as the cache.
  const Image& get(const CudaSource& source, int architecture);

  // Makes the directory. Throws ArgumentError if it cannot.
  void setDumpDirectory(const std::string& directory);

 private:
  void dump(const Image& image, int architecture) const;

  std::mutex mutex_;
  std::map<std::tuple<int, CudaLanguage, std::string, std::vector<std::string>>, Image> images_;
  std::string dumpDirectory_;
};

}  // namespace wigwag::detail::gpu
