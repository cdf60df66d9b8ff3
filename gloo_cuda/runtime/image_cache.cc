#include "gloo_cuda/runtime/image_cache.h"

#include <fmt/core.h>

#include <filesystem>
#include <fstream>
#include <utility>

namespace wigwag::detail::gpu {

const Image& ImageCache::get(const CudaSource& source, int architecture) {
  std::tuple key(architecture, source.language, source.text, source.options);
  const std::lock_guard lock(mutex_);
  if (const auto found = images_.find(key); found != images_.end()) return found->second;
  Image image = compileImage(source, architecture);
  if (!dumpDirectory_.empty()) dump(image, architecture);
  return images_.emplace(std::move(key), std::move(image)).first->second;
}

void ImageCache::setDumpDirectory(const std::string& directory) {
  std::error_code error;
  if (!directory.empty()) std::filesystem::create_directories(directory, error);
  if (error) {
    throw ArgumentError(fmt::format("cannot dump binaries to {}: {}", directory, error.message()));
  }
  const std::lock_guard lock(mutex_);
  dumpDirectory_ = directory;
}

void ImageCache::dump(const Image& image, int architecture) const {
  const std::string path =
      fmt::format("{}/{:016x}.sm_{}.{}", dumpDirectory_, std::hash<std::string>()(image.bytes),
                  architecture, image.isPtx ? "ptx" : "cubin");
  std::ofstream file(path, std::ios::binary);
  if (!(file << image.bytes).flush()) throw ResourceError(fmt::format("cannot write {}", path));
}

}  // namespace wigwag::detail::gpu
